"""`./run`, in a folder of its own, with stand-ins for the interpreters and the installer."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LINUX = "Linux x86_64 glibc-2.36"
# It answers the script's questions as the Python described would, and makes a .venv of links.
STAND_IN = """#!/bin/sh
case "$1 $2" in
  "-I -c") [ "$(cat .venv/installed_from)" = "$PWD" ] ;;
  "-c "*) echo "{description} {path}" ;;
  "-m venv") mkdir -p .venv/bin && ln -s "{path}" .venv/bin/python && [ "$BREAK" != venv ] ;;
  "-m pip") ln -s "{path}" .venv/bin/uv ;;
  "pip install") echo install >> log && [ "$BREAK" != uv ] && echo "$PWD" > .venv/installed_from ;;
  *) echo "{description}" ;;
esac
"""


class Clone:
    def __init__(self, folder):
        self.root, self.bin = folder / "a clone", folder / "the tools"
        self.root.mkdir(), self.bin.mkdir()
        shutil.copy(ROOT / "run", self.root)
        (self.root / "requirements.lock").write_text("numpy")
        for tool in "bash cat cmp cp dirname ln mkdir rm".split():
            (self.bin / tool).symlink_to(shutil.which(tool))

    def add(self, name, version, system=LINUX):
        path = self.bin / name
        path.write_text(STAND_IN.format(description=f"{version} {system}", path=path))
        path.chmod(0o755)

    def run(self, **settings):
        environment = {"PATH": str(self.bin), **settings}
        command = [self.root / "run", "python", "--version"]
        options = {"capture_output": True, "text": True, "timeout": 60}
        return subprocess.run(command, cwd=self.bin, env=environment, **options)

    def version(self, **settings):
        done = self.run(**settings)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()[1]

    def installs(self):
        return len((self.root / "log").read_text().split())


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


@pytest.mark.parametrize(
    ("version", "system", "reason"),
    [
        ("CPython 3.9", LINUX, "is CPython 3.9"),
        ("CPython 3.15", LINUX, "is CPython 3.15"),
        ("CPython 3.14t", LINUX, "is CPython 3.14t"),
        ("PyPy 3.11", LINUX, "is PyPy 3.11"),
        ("CPython 3.12", "Linux x86_64 glibc-2.31", "is on glibc 2.31"),
        ("CPython 3.12", "Linux aarch64 glibc-2.9", "is on glibc 2.9"),
        ("CPython 3.12", "Linux x86_64 -", "is on a Linux without glibc"),
        ("CPython 3.12", "Darwin x86_64 -", "is on Darwin x86_64"),
        ("CPython 3.12", "Windows AMD64 -", "is on Windows AMD64"),
    ],
)
def test_it_says_what_will_not_do_and_recovers(clone, version, system, reason):
    clone.add("python3", version, system)
    done = clone.run()
    assert done.returncode == 1 and f"  python3 {reason}\n" in done.stderr
    assert "3.10 to 3.14" in done.stderr and not (clone.root / ".venv").exists()
    clone.add("python3.10", "CPython 3.10")
    assert clone.version() == "3.10"


@pytest.mark.parametrize("system", ["Linux aarch64 glibc-2.34", "Darwin arm64 -"])
def test_it_installs_once_and_again_for_a_new_lock(clone, system):
    clone.add("python3", "CPython 3.14", system)
    assert (clone.version(), clone.version(), clone.installs()) == ("3.14", "3.14", 1)
    (clone.root / "requirements.lock").write_text("scipy")
    (own := clone.root / ".venv/a package of the user's").touch()
    assert (clone.version(), clone.installs(), own.exists()) == ("3.14", 2, True)


def test_a_named_python_replaces_the_venv_only_if_it_will_do(clone):
    for name, version in {"python3": "3.11", "new": "3.13", "old": "3.8"}.items():
        clone.add(name, f"CPython {version}")
    assert (clone.version(), clone.version(PYTHON="./new")) == ("3.11", "3.13")
    assert "old is CPython 3.8" in clone.run(PYTHON="old").stderr
    assert "absent does not run" in clone.run(PYTHON="absent").stderr
    assert (clone.version(), clone.version(PYTHON="new"), clone.installs()) == ("3.13", "3.13", 2)


@pytest.mark.parametrize(("step", "message"), [("venv", "python3-venv"), ("uv", "install failed")])
def test_a_half_made_venv_is_made_again(clone, step, message):
    clone.add("python3", "CPython 3.12")
    done = clone.run(BREAK=step)
    assert done.returncode == 1 and message in done.stderr
    assert clone.version() == "3.12"


def test_a_venv_is_made_again_if_the_clone_moves_or_its_python_goes(clone):
    clone.add("python3", "CPython 3.12"), clone.add("python3.11", "CPython 3.11")
    clone.version()
    clone.root = clone.root.rename(clone.root.with_name("moved"))
    assert (clone.version(), clone.installs()) == ("3.12", 2)
    (clone.bin / "python3").unlink()
    assert clone.version() == "3.11"


def test_this_python_is_accepted(clone):
    (clone.bin / "rm").unlink()  # so that it stops before it installs anything
    done = clone.run(PYTHON=sys.executable)
    assert f"Making .venv with {Path(sys.executable).resolve()} " in done.stderr
