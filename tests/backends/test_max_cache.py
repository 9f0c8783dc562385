"""The disk cache, which needs no MAX."""

import fcntl
import hashlib
import json
import os
import random
import shutil
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from nabla.backends import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NABLA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("NABLA_CACHE_MB", raising=False)
    return tmp_path / "cache"


def test_artifacts_and_notes_come_back_and_are_private(folder):
    assert cache.read("a") is None and cache.entries() == [] and not folder.exists()
    assert cache.write("a", b"code") and cache.write_note("a", {"faster": True})
    assert (cache.read("a"), cache.read_note("a")) == (b"code", {"faster": True})
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert sorted(entry.kind for entry in cache.entries()) == ["artifact", "note"]


def test_the_first_version_of_the_format_is_read(folder):
    folder.mkdir()
    shutil.copy(Path(__file__).parents[1] / "data" / "cache-v1.note", folder)
    assert cache.read_note("cache-v1") == {"backend": "max"}


def test_damage_anywhere_is_a_miss(folder):
    cache.write("a", b"machine code")
    path = folder / "a.artifact"
    whole = path.read_bytes()
    for i in range(len(whole)):
        for damaged in (whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :]):
            path.write_bytes(damaged)
            assert cache.read("a") is None


def mutated(rng, data):
    at = rng.randrange(len(data))
    junk = rng.choice([rng.randbytes(3), b"", b"[" * 100_000, b"9" * 5000, b"7", b'"', b"\n"])
    return data[:at] + junk + data[at + rng.choice([0, 1, 5, len(data)]) :]


def test_a_fuzzed_note_is_read_as_it_stands_or_misses(folder):
    note = {"verdict": "max", "reason": "It was faster.", "time": 1.5}
    cache.write_note("a", note)
    rng, path, read = random.Random(0), folder / "a.note", 0
    whole = path.read_bytes()
    for _ in range(300):
        path.write_bytes(damaged := mutated(rng, whole))
        assert cache.read_note("a") == (note if damaged == whole else None)
        payload = mutated(rng, json.dumps(note).encode())  # this time under a correct checksum
        path.write_bytes(b"nabla cache 1\n" + hashlib.sha256(payload).digest() + payload)
        if (found := cache.read_note("a")) is not None:
            assert found == json.loads(payload)
            read += 1
    assert 0 < read < 300


def test_the_least_recently_used_goes_first(folder, monkeypatch):
    monkeypatch.setenv("NABLA_CACHE_MB", "1")
    for age, key in enumerate("abc"):
        cache.write(key, bytes(300_000))
        os.utime(folder / f"{key}.artifact", (age, age))
    cache.read("a")
    cache.write("d", bytes(300_000))
    assert not cache.write("huge", bytes(2_000_000))
    assert sorted(entry.key for entry in cache.entries()) == ["a", "c", "d"]


def test_clear_leaves_other_files(folder):
    cache.write("a", b"code")
    (folder / "thesis.txt").write_text("mine")
    assert cache.clear() == 1
    assert [path.name for path in folder.iterdir()] == ["thesis.txt"]


def test_an_unusable_disk_only_misses(folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        assert not cache.write("a", b"code")
    assert list(folder.iterdir()) == []
    folder.rmdir()
    folder.write_text("a file is in the way")
    with cache.lock("a"):
        assert not cache.write("a", b"code") and cache.read("a") is None


def test_a_folder_that_anyone_can_write_is_not_trusted(folder):
    cache.write("a", b"code")
    folder.chmod(0o777)
    assert cache.read("a") is None and not cache.write("b", b"code")


def test_only_one_holder_of_a_lock_compiles(folder):
    compiled = []

    def compile_once():
        with cache.lock("a"):
            if cache.read("a") is None:
                time.sleep(0.05)
                compiled.append(cache.write("a", b"code"))

    threads = [threading.Thread(target=compile_once) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert compiled == [True]
    assert [path.name for path in folder.iterdir()] == ["a.artifact"]


def test_a_key_cannot_be_a_path():
    with pytest.raises(ValueError, match="cache key"):
        cache.write("../a", b"code")


def test_a_lock_does_not_outlive_its_holder_in_a_forked_child(folder):
    code = """if True:
        import os, sys, threading
        from nabla.backends import cache
        locked = threading.Event()
        def hold():
            with cache.lock("a"):
                locked.set(), threading.Event().wait()
        threading.Thread(target=hold, daemon=True).start()
        locked.wait()
        if not os.fork():
            print(flush=True), sys.stdin.read()
        os._exit(0)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as parent:
        parent.stdout.readline(), parent.wait()
        with open(folder / "a.lock") as file:
            assert fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB) is None
