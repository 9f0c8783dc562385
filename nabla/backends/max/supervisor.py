"""The script that runs a compiler's commands, and ends them when their time or their reason does.

It runs in the private folder that they work in. If its parent ends, in whatever way, it removes
that too. It uses the standard library alone, so that it starts in milliseconds.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time


def run(command: list[str], parent: int, deadline: float) -> int | None:
    """The command's status, or None if it was stopped."""
    # A new session would get a share of the processor to itself, whatever its niceness.
    process = subprocess.Popen(command, preexec_fn=os.setpgrp)
    try:
        # A pipe would not tell of the parent's end: its forked children would hold it open.
        while os.getppid() == parent and time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(0.1)
        return None
    finally:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main(commands: list[list[str]], parent: int, niceness: int, timeout: float) -> None:
    os.setpgrp()
    os.nice(niceness)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # If memory runs out, Linux should take the compiler, and not the user's work.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")
    deadline, status = time.monotonic() + timeout, None
    try:
        for command in commands:
            if (status := run(command, parent, deadline)) != 0:
                break
        with open("status", "w") as file:
            json.dump(status, file)
    finally:
        if os.getppid() != parent:
            shutil.rmtree(os.getcwd(), ignore_errors=True)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
