"""Compiling with Numba: the shared options, and a disk cache that sees every source file."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

_BACKENDS = Path(__file__).parent
# What compiled code may use from outside its own folder.
_COMMON_SOURCES = ("jit.py", "contract.py", "dropout.py", "plan/layout.py")

# No fastmath: it would remove the handling of NaN and Inf that the promises rest on.
_OPTIONS: dict[str, Any] = {"error_model": "numpy"}

# For functions that only compiled code calls. They are compiled when that code is.
inner = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
inlined = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS)


@functools.cache
def _fingerprint(folder: Path) -> str:
    """A hash of all source files that the compiled functions in `folder` may use."""
    files = [*sorted(folder.glob("*.py")), *(_BACKENDS / name for name in _COMMON_SOURCES)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]


def _cached(compiler: Callable[..., Any], function: Callable[..., Any]) -> Any:
    # Numba notices edits to the function's own file only. Its cache files carry the name.
    folder = Path(function.__code__.co_filename).parent
    function.__qualname__ = f"{function.__name__}_{_fingerprint(folder)}"
    try:
        return compiler(cache=True, **_OPTIONS)(function)
    except (RuntimeError, OSError):  # there is no folder to write to
        return compiler(**_OPTIONS)(function)


def entry(function: Callable[..., Any]) -> Any:
    """A function that Python calls. Its first call compiles it, or loads it from disk.

    It must fill arrays that it is given, and return only numbers. To return an array Numba runs
    Python code, in which a Ctrl-C would turn into a SystemError.
    """
    return _cached(functools.partial(numba.njit, nogil=True, no_cfunc_wrapper=True), function)


def native(function: Callable[..., Any], signature: Any) -> Any:
    """`function` as a C function, compiled or loaded from disk now."""
    return _cached(functools.partial(numba.cfunc, signature), function)
