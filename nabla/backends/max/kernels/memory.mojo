"""Vector loads and stores at byte addresses, of which only the first `n` lanes may exist."""

from std.math import iota
from std.memory import bitcast
from std.sys import llvm_intrinsic, size_of
from std.sys.intrinsics import gather, masked_load, masked_store

comptime Address[d: DType] = Pointer[Scalar[d], MutUntrackedOrigin]
comptime Words = Pointer[Int, MutUntrackedOrigin]
comptime Mask[w: SIMDLength] = SIMD[DType.bool, w]


@inline(.always)
def word(address: Int, i: Int = 0) -> Int:
    return Words(unsafe_from_address=address)[unsafe_offset=i]


@inline(.always)
def set_word(address: Int, i: Int, value: Int):
    Words(unsafe_from_address=address)[unsafe_offset=i] = value


@inline(.always)
def first[w: SIMDLength](n: Int) -> Mask[w]:
    """The first `n` lanes, for `n` at most `w`."""
    return iota[DType.int32, w]().lt(Int32(n))


@inline(.always)
def load[d: DType, w: SIMDLength](address: Int) -> SIMD[d, w]:
    return Address[d](unsafe_from_address=address).unsafe_load[width=w, alignment=1]()


@inline(.always)
def store[d: DType, w: SIMDLength](address: Int, x: SIMD[d, w]):
    Address[d](unsafe_from_address=address).unsafe_store[alignment=1](0, x)


@inline(.always)
def load_masked[d: DType, w: SIMDLength](address: Int, lanes: Mask[w]) -> SIMD[d, w]:
    return masked_load[w](Address[d](unsafe_from_address=address), lanes, SIMD[d, w](0))


@inline(.always)
def store_masked[d: DType, w: SIMDLength](address: Int, x: SIMD[d, w], lanes: Mask[w]):
    masked_store(x, Address[d](unsafe_from_address=address), lanes)


@inline(.always)
def prefetch[locality: Int = 3](address: Int):
    """Into the first level of the cache, or with 2 into the second."""
    llvm_intrinsic["llvm.prefetch", NoneType](
        Address[DType.uint8](unsafe_from_address=address), Int32(0), Int32(locality), Int32(1)
    )


@inline(.always)
def fetch_ahead[bytes: Int](address: Int):
    """The processor's own prefetcher stops at each page, and is slow to serve stores."""
    comptime for i in range(0, bytes, 64):
        prefetch(address + 2048 + i)


@inline(.always)
def load_first[d: DType, w: SIMDLength](address: Int, n: Int) -> SIMD[d, w]:
    if n >= w:
        return load[d, w](address)
    return load_masked[d](address, first[w](n))


@inline(.always)
def store_first[d: DType, w: SIMDLength](address: Int, x: SIMD[d, w], n: Int):
    if n >= w:
        store(address, x)
    else:
        store_masked(address, x, first[w](n))


@inline(.always)
def splat[d: DType, w: SIMDLength](address: Int) -> SIMD[d, w]:
    return SIMD[d, w](load[d, 1](address))


@inline(.always)
def load_strided[d: DType, w: SIMDLength](address: Int, step: Int, n: Int) -> SIMD[d, w]:
    comptime if size_of[d]() >= 4:
        var addresses = ramp[DType.int, w](address, step)
        return gather(addresses, first[w](n), SIMD[d, w](0))
    else:
        var x = SIMD[d, w](0)
        for lane in range(n):
            x[lane] = load[d, 1](address + lane * step)
        return x


@inline(.always)
def store_strided[d: DType, w: SIMDLength](address: Int, x: SIMD[d, w], step: Int, n: Int):
    for lane in range(n):
        store(address + lane * step, x[lane])


@inline(.always)
def ramp[d: DType, w: SIMDLength](start: Int, step: Int) -> SIMD[d, w]:
    return iota[d, w]() * Scalar[d](step) + Scalar[d](start)


@inline(.always)
def from_bits[d: DType, u: DType, w: SIMDLength](bits: Int) -> SIMD[d, w]:
    return SIMD[d, w](bitcast[d, 1](Scalar[u](bits)))
