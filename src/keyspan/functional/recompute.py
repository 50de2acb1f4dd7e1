"""Carrying a `with` block's setting into the recomputation of `torch.utils.checkpoint`.

A checkpoint runs its function again in the backward pass, usually after the block has ended, and
the two runs must be the same. PyTorch carries only its own settings across, such as autocast. So
while a block is open, keyspan wraps the function that each new checkpoint keeps.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from keyspan import torch_internals

Reopen = Callable[[], contextlib.AbstractContextManager[Any]]


class _OpenBlock(NamedTuple):
    reopen: Reopen
    backward_pass: int  # the one in which it was opened, or -1


class _ThreadState(threading.local):
    blocks: tuple[_OpenBlock, ...] = ()  # outermost first


_this_thread = _ThreadState()
_lock = threading.Lock()
_blocks_in_process = 0
_installed = contextlib.ExitStack()


@contextlib.contextmanager
def carried_into_checkpoints(reopen: Reopen) -> Iterator[None]:
    """Make each checkpoint that this thread starts in the block recompute inside `reopen()`."""
    if torch.compiler.is_dynamo_compiling():  # the compiler recomputes from its own graph
        yield
        return
    block = _OpenBlock(reopen, torch_internals.backward_pass_id())
    with _checkpoints_wrapped(), _thread_in((*_this_thread.blocks, block)):
        yield


@contextlib.contextmanager
def _checkpoints_wrapped() -> Iterator[None]:
    """Keep PyTorch's checkpoints wrapped for as long as any thread is in a block."""
    global _blocks_in_process
    with _lock:
        if not _blocks_in_process:
            _installed.enter_context(torch_internals.wrapping_checkpoints(_bind_to_open_blocks))
        _blocks_in_process += 1
    try:
        yield
    finally:
        with _lock:
            _blocks_in_process -= 1
            if not _blocks_in_process:
                _installed.close()


@contextlib.contextmanager
def _thread_in(blocks: tuple[_OpenBlock, ...]) -> Iterator[None]:
    before = _this_thread.blocks
    _this_thread.blocks = blocks
    try:
        yield
    finally:
        _this_thread.blocks = before


def _bind_to_open_blocks(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, made to run in the blocks that are open now whenever it is called."""
    # A block around `loss.backward()` says nothing of the forward pass that is being recomputed.
    backward_pass = torch_internals.backward_pass_id()
    blocks = [block for block in _this_thread.blocks if block.backward_pass == backward_pass]
    if not blocks:
        return function

    def bound(*args: Any, **kwargs: Any) -> Any:
        with _thread_in(()), contextlib.ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block.reopen())
            return function(*args, **kwargs)

    return bound
