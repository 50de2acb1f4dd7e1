"""The disk cache of compiled functions: one file for each, named by a hash of all it depends on.

Numba's own cache sees edits to a function's own file only, reads no folder that it cannot write,
tells processors apart by their names, and raises on a damaged file or a full disk.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, compiler, serialize
from numba.misc.appdirs import AppDirs

_BACKENDS_FOLDER = Path(__file__).parent
# What compiled code may use from outside its own folder.
_COMMON_SOURCES = ("jit.py", "contract.py", "dropout.py", "plan/layout.py")
_CHECKSUM_BYTES = hashlib.sha256().digest_size

# Features that LLVM uses only when asked by name, as no kernel does. Processors, and even virtual
# machines on one processor, differ in these.
_UNUSED_FEATURES = (
    *("aes", "amx", "cldemote", "clflush", "clwb", "clzero", "crc", "enqcmd", "fsgsbase", "hreset"),
    *("invpcid", "kl", "lwp", "movdir", "mwaitx", "pclmul", "pconfig", "pku", "ptwrite", "rd"),
    *("rtm", "serialize", "sgx", "shstk", "tsx", "uintr", "vaes", "vpclmul", "waitpkg", "wb"),
    *("widekl", "xsave"),
)

write_errors: list[OSError] = []  # one for each compiled function that no folder would take


def folders() -> list[Path]:
    """The places of the cache. A file is read from any of them, and written to the first it can."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "keyspan")]
    return [
        _BACKENDS_FOLDER / "__pycache__",
        Path(AppDirs("keyspan", appauthor=False).user_cache_dir),
    ]


def describe_folder() -> str:
    """Name the folder that holds kernels, or else the one that they would be written to."""
    for folder in folders():
        if any(folder.glob("*.kernel")):
            return str(folder)
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return str(folder)
    return "none is writable, so each process compiles: set NUMBA_CACHE_DIR"


@functools.cache
def _source_hash(folder: Path) -> str:
    """A hash of all source files that the compiled functions in `folder` may use."""
    files = [*sorted(folder.glob("*.py")), *(_BACKENDS_FOLDER / name for name in _COMMON_SOURCES)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _instructions(codegen: Any) -> tuple[str, ...]:
    """What a processor must share with this one to run its code."""
    system, processor, listed = codegen.magic_tuple()
    present = [feature[1:] for feature in listed.split(",") if feature.startswith("+")]
    features = sorted(name for name in present if not name.startswith(_UNUSED_FEATURES))
    return system, *(features or [processor])  # LLVM cannot list the features on every system


@functools.cache
def _announce_compiling() -> None:
    logging.getLogger("keyspan").warning(
        "keyspan is compiling kernels for this processor, which takes some seconds. They are kept "
        "on disk for later runs, and `keyspan warm` compiles them all ahead of time."
    )


def _write(path: Path, contents: bytes) -> None:
    """Write a file whole or not at all, with the permissions that the umask gives."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        unfinished.write_bytes(contents)
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


class DiskCache(caching.NullCache):
    """One function's cache, with the methods through which Numba uses one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _paths(self, signature: Any, codegen: Any) -> list[Path]:
        source = Path(self._function.__code__.co_filename)
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        key = repr((_source_hash(source.parent), versions, _instructions(codegen), str(signature)))
        digest = hashlib.sha256(key.encode()).hexdigest()[:20]
        name = f"{source.stem}.{self._function.__name__}.{digest}.kernel"
        return [folder / name for folder in folders()]

    def load_overload(self, signature: Any, context: Any) -> Any:
        """The compiled function, or None if no folder has a sound copy. Numba then compiles it."""
        context.refresh()
        for path in self._paths(signature, context.codegen()):
            try:
                contents = path.read_bytes()
            except OSError:
                continue
            checksum, payload = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
            if hashlib.sha256(payload).digest() == checksum:
                return compiler.CompileResult._rebuild(context, *pickle.loads(payload))
        _announce_compiling()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        payload = serialize.dumps(compiled._reduce())
        for path in self._paths(signature, compiled.codegen):
            try:
                return _write(path, hashlib.sha256(payload).digest() + payload)
            except OSError as error:
                refusal = error.with_traceback(None)
        write_errors.append(refusal)
