"""The processes that compile, with small scripts in the compilers' place; and counting cores."""

import math
import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nabla.backends.max import compiler, target
from nabla.errors import BackendError


def compile_with(code, seconds=math.inf):
    command = [sys.executable, "-c", "import os, time; " + code]
    return compiler.run([command], {"a/source": "text"}, "product", os.environ, 0, seconds)


def test_the_product_comes_back_and_the_folder_goes():
    folder = compile_with("open('product', 'w').write(os.getcwd() + open('a/source').read())")
    assert folder.endswith(b"text") and not os.path.exists(folder[:-4])


@pytest.mark.parametrize(
    ("code", "seconds", "message"),
    [
        ("os.kill(os.getpid(), 9)", 60, "signal 9, which may mean that memory ran out"),
        ("raise MemoryError", 60, "(?s)its compiler said.*MemoryError"),
        ("pass", 60, "could not compile in a temporary folder"),
        ("time.sleep(100)", 0.3, "stopped after 0.3 s"),
    ],
)
def test_a_broken_compiler_is_an_error_that_says_how(code, seconds, message):
    with pytest.raises(BackendError, match=message):
        compile_with(code, seconds)


def test_those_who_share_a_cache_compile_once(monkeypatch, tmp_path):
    monkeypatch.setenv("NABLA_CACHE_DIR", str(tmp_path))
    builds = []
    make = lambda: (builds.append(1), time.sleep(0.1), b"code")[2]
    with ThreadPoolExecutor(3) as ranks:
        assert [*ranks.map(compiler.obtain, ["key"] * 3, [make] * 3)] == [b"code"] * 3
    assert builds == [1]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_nothing_outlives_a_script_with_no_main_guard(tmp_path, ending):
    (temporary := tmp_path / "tmp").mkdir()
    report = tmp_path / "pids"
    code = (
        "import os, pathlib, subprocess, time; child = subprocess.Popen(['sleep', '100']); "
        f"pathlib.Path({str(report)!r})"
        ".write_text(f'{os.getppid()} {os.getpid()} {child.pid} {os.nice(0)}'); time.sleep(100)"
    )
    script = f"""
        import os, sys, nabla as nb
        from nabla.backends.max import compiler
        print("started", flush=True)
        run = compiler.run
        compiler.run = lambda _, *rest: run([[sys.executable, "-c", {code!r}]], *rest)
        f = nb.compile(nb.sin, backend="auto")
        f(nb.ones(3))
        while not (os.path.exists({str(report)!r}) and os.path.getsize({str(report)!r})):
            f.wait(0.02)
        {ending}
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    settings = {"TMPDIR": str(temporary), "NABLA_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.stdout, done.stderr) == ("started\n", "")
    *pids, niceness = map(int, report.read_text().split())
    assert niceness == min(os.nice(0) + 10, 19)
    deadline = time.monotonic() + 20
    while any(map(is_running, pids)) or os.listdir(temporary):
        assert time.monotonic() < deadline
        time.sleep(0.01)


V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/", {"cpu.max": "200000 100000\n"}, [2]),
        ("0::/", {"cpu.max": "max 100000\n"}, []),
        ("0::/a:b/c", {"a:b/c/cpu.max": "max 100000", "a:b/cpu.max": "50000 100000"}, [0.5]),
        ("2:cpu,cpuacct:/docker/1", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "250000\n"}, [2.5]),
        ("2:cpu,cpuacct:/\n1:cpuset:/", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, []),
    ],
)
def test_a_containers_quota_is_found(tmp_path, membership, files, limits):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(target.quotas(tmp_path)) == limits


@pytest.mark.parametrize(("limits", "threads"), [([], 16), ([2.0, 8.0], 2), ([0.5], 1)])
def test_threads_keep_within_the_quota(monkeypatch, limits, threads):
    monkeypatch.delenv("NABLA_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(target, "quotas", lambda root: limits)
    monkeypatch.setattr(target, "cores", target.cores.__wrapped__)
    assert target.threads() == threads
