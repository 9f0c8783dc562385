"""Compiles a job in a process of its own.

A crash of MAX's compiler then costs an error, its gigabyte of memory is given back, and its own
cache, which never evicts, is a temporary folder.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from nabla.errors import BackendError

_SCRIPT = Path(__file__).with_name("compile_job.py")
_SHOWN_LINES = 30


def build(job: dict[str, Any]) -> bytes:
    """The artifact for a job, which `compile_job.py` describes."""
    try:
        with tempfile.TemporaryDirectory(prefix="nabla-") as name:
            return _build_in(Path(name), job)
    except OSError as error:
        raise BackendError(f"MAX could not compile in a temporary folder: {error}") from error


def _build_in(folder: Path, job: dict[str, Any]) -> bytes:
    (folder / "job.json").write_text(json.dumps(job))
    private = dict.fromkeys(("MODULAR_CACHE_DIR", "MODULAR_MAX_CACHE_DIR", "TMPDIR"), str(folder))
    environment = os.environ | private | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    # The script is run by `runpy`, since its own folder on the path would hide the `max` package.
    code = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-c", code, _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=folder,
            env=environment,
        )
    with process:
        try:
            status = process.wait()
        except BaseException:
            process.kill()
            raise
    if status == 0:
        return (folder / "artifact.mef").read_bytes()
    lines = (
        (folder / "log").read_text(errors="replace").replace(f"{folder}{os.sep}", "").split("\n")
    )
    shown = [line[:300] for line in lines if line.strip() and "Crashpad" not in line]
    reason = f"its compiler was ended by signal {-status}" if status < 0 else "its compiler said"
    raise BackendError("\n".join([f"MAX could not compile: {reason}", *shown[:_SHOWN_LINES]]))
