"""Runs a schedule of kernel calls and jumps, sharing the large calls among MAX's threads.

`cpu/encoding.py` writes the schedule and `cpu/runner.py` the frame, and they describe them.
"""

from max.gpu.host import DeviceContext
from std.atomic import Atomic
from std.ffi import external_call
from std.sys import CompilationTarget, llvm_intrinsic
from std.time import perf_counter_ns

from .catalogue import publish
from .interpreter import Kernel, kernel_address
from .memory import Address, load, set_word, word

comptime MOVE = -1
comptime LOAD = -2
comptime BRANCH = -3
comptime STOP = -4
comptime BIND = -5
comptime CLOCK = -6
comptime SPREAD = -7
comptime FINISHED = -1
comptime PAUSED = -2
comptime MISMATCH = -3
comptime WASTEFUL = -4

# A long call returns to Python this often, so that an interrupt is handled.
comptime PAUSE_NANOSECONDS = 100_000_000
comptime CYCLES_PER_LOOK = 1_000_000  # between looks at the clock
comptime REPORTED_WASTE = 20_000_000  # cycles lost to interpreting, after which Python is told

# The workspace starts with a block for each thread: its count of unclaimed tasks, then its scratch.
comptime BLOCK = 1 << 20
comptime SCRATCH = 1 << 16
# The first block also holds what the team shares, each counter on a cache line of its own.
comptime ARRIVALS = 128
comptime EPOCH = 256
comptime DONE = 384
comptime JOB = 512
comptime TIME = 768
comptime ARGUMENTS = 1024
comptime OWN_ARGUMENTS = 1 << 15  # in each block, for the calls that its thread makes alone


@inline(.always)
def read(address: Int) -> Int:
    return Int(Atomic[Int64].load(Address[DType.int64](unsafe_from_address=address)))


@inline(.always)
def write(address: Int, value: Int):
    Atomic[Int64].store(Address[DType.int64](unsafe_from_address=address), Int64(value))


@inline(.always)
def increase(address: Int, by: Int) -> Int:
    var counter = Address[DType.int64](unsafe_from_address=address)
    return Int(Atomic[Int64].fetch_add(counter, Int64(by)))


@inline(.always)
def wait(spins: Int):
    if spins > 20_000:
        _ = external_call["usleep", Int32](Int32(50))
    elif spins > 200:
        _ = external_call["sched_yield", Int32]()
    else:
        comptime if CompilationTarget.is_x86():
            llvm_intrinsic["llvm.x86.sse2.pause", NoneType]()


@inline(.always)
def dispatch(var kernel: Int, args: Int, low: Int, high: Int, scratch: Int):
    Pointer(to=kernel).unsafe_bitcast[Kernel]()[](args, low, high, scratch)


@inline(.never)
def work(team: Int, me: Int, threads: Int):
    """Runs this thread's share of the tasks, whose data its cache holds, then helps the others."""
    for turn in range(threads):
        var owner = (me + turn) % threads
        while read(team + owner * BLOCK) > 0:
            var left = increase(team + owner * BLOCK, -1)
            if left > 0:
                var (extent, tasks) = (word(team + JOB, 1), word(team + JOB, 2))
                var task = (owner + 1) * tasks // threads - left
                var (low, high) = (task * extent // tasks, (task + 1) * extent // tasks)
                var scratch = team + me * BLOCK + SCRATCH
                dispatch(word(team + JOB), team + ARGUMENTS, low, high, scratch)
                _ = increase(team + DONE, 1)


def share(team: Int, threads: Int, kernel: Int, extent: Int, tasks: Int):
    """Finishes a call even if no other thread turns up."""
    set_word(team + JOB, 0, kernel)
    set_word(team + JOB, 1, extent)
    set_word(team + JOB, 2, tasks)
    write(team + DONE, 0)
    for i in range(threads):
        write(team + i * BLOCK, (i + 1) * tasks // threads - i * tasks // threads)
    _ = increase(team + EPOCH, 1)
    work(team, 0, threads)
    var spins = 0
    while read(team + DONE) < tasks:
        wait(spins)
        spins += 1


def assist(team: Int, me: Int, threads: Int):
    var (seen, spins) = (0, 0)
    while seen >= 0:
        var epoch = read(team + EPOCH)
        if epoch == seen:
            wait(spins)
            spins += 1
        else:
            (seen, spins) = (epoch, 0)
            work(team, me, threads)


def bind(arrays: Int, registers: Int, at: Int) -> Bool:
    """Reads the data pointers of a tuple of NumPy arrays, if they are laid out as promised."""
    var (count, array_type, header) = (word(at, 1), word(at, 2), word(at, 3))
    var expected = at + 32
    for i in range(count):
        var array = word(arrays, i)
        if word(array + header, -1) != array_type:
            return False
        # The fields of NumPy's C struct: data, rank, shape, strides, base, dtype, flags.
        var fields = array + header
        var rank = Int(load[DType.int32, 1](fields + 8))
        comptime contiguous_and_aligned = 0x101
        if load[DType.int32, 1](fields + 48) & contiguous_and_aligned != contiguous_and_aligned:
            return False
        if word(fields, 5) != word(expected, 0) or rank != word(expected, 1):
            return False
        for axis in range(rank):
            if word(word(fields, 2), axis) != word(expected, 2 + axis):
                return False
        expected += 8 * (2 + rank)
        set_word(registers, 2 + i, word(fields))
    return True


def trips(args: Int, low: Int, high: Int, scratch: Int) abi("C"):
    """Runs some trips of a loop whose trips are independent, with this thread's own memory.

    That starts with a frame and a copy of the registers, in which each cursor is moved to the trip.
    """
    var (outer, at) = (word(args, 0), word(args, 1))
    var (theirs, block) = (word(outer, 3), scratch - SCRATCH)
    var (cursors, count) = (at + 80, word(at, 8))
    var frame = word(outer, 4) + word(at, 4) + (block - word(outer, 4)) // BLOCK * word(at, 5)
    var registers = frame + 64
    for i in range(word(at, 6)):
        set_word(registers, i, word(theirs, i))
    set_word(registers, word(at, 7), frame)
    set_word(frame, 3, registers)
    set_word(frame, 4, block)
    set_word(frame, 7, 0)
    for trip in range(low, high):
        for i in range(count):
            var register = word(cursors, 2 * i)
            set_word(registers, register, word(theirs, register) + trip * word(cursors, 2 * i + 1))
        set_word(frame, 0, cursors + 16 * count)
        while lead[True](frame, 1) == PAUSED:
            pass
    _ = increase(outer + 56, word(frame, 7))


@inline(.never)
def lead[is_trip: Bool = False](frame: Int, threads: Int) -> Int:
    """Follows the schedule from where the frame says, and returns why it stopped."""
    comptime arguments = OWN_ARGUMENTS if is_trip else ARGUMENTS
    var (at, registers, team) = (word(frame, 0), word(frame, 3), word(frame, 4))
    var (cycles, since) = (0, 0)
    while True:
        var (code, x, y, z) = (word(at, 0), word(at, 1), word(at, 2), word(at, 3))
        if code >= 0:
            var kernel = read(code)  # once, since a compiled loop may take its place at any time
            for i in range(z):
                var value = word(registers, word(at, 6 + 2 * i)) + word(at, 7 + 2 * i)
                set_word(team + arguments, i, value)
            if y > 1 and threads > 1:
                share(team, threads, kernel, x, y)
            elif x > 0:
                dispatch(kernel, team + arguments, 0, x, team + SCRATCH)
            if kernel == word(code, 2):
                set_word(code, 1, word(code, 1) + word(at, 5))
                set_word(frame, 7, word(frame, 7) + word(at, 5))
            cycles += word(at, 4)
            at += 16 + 16 * z
        elif code == MOVE:
            set_word(registers, x, word(registers, y) + z)
        elif code == LOAD:
            set_word(registers, x, word(word(registers, y) + z))
        elif code == BRANCH:
            if word(registers, x) != y:
                at += 8 * z
        elif code == CLOCK:
            var now = Int(perf_counter_ns())
            set_word(at, 1, x + now - word(team + TIME))
            set_word(at, 2, y + 1)
            set_word(team + TIME, 0, now)
        elif code == SPREAD:
            comptime if not is_trip:
                set_word(team + ARGUMENTS, 0, frame)
                set_word(team + ARGUMENTS, 1, at)
                if y > 1 and threads > 1:
                    share(team, threads, kernel_address(trips), x, y)
                else:
                    trips(team + ARGUMENTS, 0, x, team + SCRATCH)
            cycles += word(at, 9)
            at += 8 * z - 32
        elif code == BIND:
            if not bind(word(frame, 5), registers, word(frame, 6)):
                return MISMATCH
            set_word(registers, 1, team + x)
        at += 32
        cycles += 20
        if code == STOP:
            set_word(frame, 0, at)
            return WASTEFUL if x == FINISHED and word(frame, 7) > REPORTED_WASTE else x
        if cycles > CYCLES_PER_LOOK:
            var now = Int(perf_counter_ns())
            (cycles, since) = (0, since if since else now)
            if now - since > PAUSE_NANOSECONDS:
                set_word(frame, 0, at)
                return PAUSED


def alone(frame: Int) abi("C") -> Int:
    """The way in for a call that one thread will do, on the caller's own thread."""
    return lead(frame, 1)


def run(frame: Int, ctx: DeviceContext) raises:
    var (threads, team) = (word(frame, 2), word(frame, 4))
    if threads == 0:  # asks where everything is
        var entry: def(Int) thin abi("C") -> Int = alone
        set_word(frame, 1, Pointer(to=entry).unsafe_bitcast[Int]()[])
        publish(word(frame))
        return
    write(team + ARRIVALS, 0)
    write(team + EPOCH, 0)
    for i in range(threads):
        write(team + i * BLOCK, 0)

    def member(index: Int) {imm}:
        # The first to arrive leads, so that no order of starting can deadlock.
        var me = increase(team + ARRIVALS, 1)
        if me == 0:
            set_word(frame, 1, lead(frame, threads))
            write(team + EPOCH, -1)
        else:
            assist(team, me, threads)

    ctx.enqueue_cpu_range(member, threads)
    ctx.synchronize()
