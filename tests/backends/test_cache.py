"""The disk cache, on a function that compiles at once. Each `entry` is as in a new process."""

import errno
import os
import stat
from pathlib import Path

import numba
import pytest
from numba.core.codegen import JITCPUCodegen

from keyspan.backends import cache
from keyspan.backends.jit import entry


def double(x):
    return 2 * x


def compiles():
    function = entry(double)
    assert function(21) == 42
    return not function.stats.cache_hits


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "write_errors", [])
    return tmp_path / "keyspan"


def fail_writes(monkeypatch, number):
    def write_a_little(path, contents):
        path.write_text("a little")
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(Path, "write_bytes", write_a_little)


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: b"",
        lambda x: x[:10],
        lambda x: x[:-1],
        lambda x: x[:999] + bytes(64) + x[999 + 64 :],
    ],
)
def test_a_damaged_file_is_replaced(folder, damage):
    assert compiles()
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    fail_writes(monkeypatch, errno.ENOSPC)
    assert [compiles(), compiles()] == [True, True]
    assert not list(folder.iterdir())
    assert [error.errno for error in cache.write_errors] == [errno.ENOSPC] * 2


def test_a_folder_that_cannot_be_written_is_read(folder, monkeypatch):
    assert compiles()
    fail_writes(monkeypatch, errno.EROFS)  # permissions would not stop root
    assert not compiles()
    assert cache.describe_folder() == str(folder)


def test_the_next_folder_takes_what_the_first_refuses(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(cache, "folders", lambda: [tmp_path / "file" / "kernels", tmp_path / "own"])
    assert [compiles(), compiles()] == [True, False]
    assert cache.describe_folder() == str(tmp_path / "own")


def test_other_users_may_read_what_the_umask_lets_them(folder):
    before = os.umask(0o022)
    try:
        assert compiles()
    finally:
        os.umask(before)
    assert all(path.stat().st_mode & stat.S_IROTH for path in [folder, *folder.iterdir()])


def test_processors_differ_by_their_instructions_alone(folder, monkeypatch):
    def compiles_on(name, features):
        monkeypatch.setattr(JITCPUCodegen, "magic_tuple", lambda _: ("linux", name, features))
        return compiles()

    assert compiles_on("haswell", "+avx2,+fma,-avx512f,+rdrnd")
    assert not compiles_on("znver1", "+fma,+avx2,+clzero")
    assert compiles_on("haswell", "+avx2,+fma,+avx512f")
    assert [compiles_on(name, "") for name in ("apple-m1", "apple-m2")] == [True, True]


def test_compiling_is_logged_once_and_loading_never(folder, caplog):
    for messages in 1, 0:
        cache._announce_compiling.cache_clear()
        caplog.clear()
        function = entry(double)
        assert (function(1), function(1.5)) == (2, 3.0)
        assert [record.name for record in caplog.records] == ["keyspan"] * messages
