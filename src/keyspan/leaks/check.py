"""The leak check's public functions."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from keyspan.leaks.allowed import allowed_by
from keyspan.leaks.probe import LeakProbe, Progress
from keyspan.leaks.report import LeakReport
from keyspan.leaks.search import MAX_LEAKS, Search
from keyspan.mask.arguments import as_tensor, bool_mask, integer
from keyspan.mask.core import Mask, fits

_MAX_CHECKED_LENGTH = 2**15
_HIDES_NOTHING = "The mask hides nothing, so nothing was changed."


def check_leaks(
    fn: Callable[[Tensor], Any], inputs: Any, mask: Mask | Tensor, *, depth: int = 1
) -> LeakReport:
    """Find outputs of `fn` that depend on inputs which `mask` hides, by changing those inputs.

    `fn` runs in its current mode. Its weights, buffers and gradients, the inputs and the random
    generators are left as they were. A pass is evidence for these inputs, and no proof.

    Args:
        fn: Any module or callable from `(batch, length, ...)` to `(batch, length, ...)`.
        inputs: Token ids, of which at least two differ, or floats.
        mask: What each position may see. A slot that no row sees may also read itself. A row that
            sees nothing is not checked.
        depth: How many times the mask applies: a window widens with each layer.

    >>> import keyspan as ks
    >>> report = check_leaks(lambda x: x + x.roll(-1, 1), torch.ones(1, 3), ks.causal(3))
    >>> report.ok, report.patterns
    (False, ['one step ahead'])
    >>> report.leaks
    [Leak(batch=0, query=0, key=1), Leak(batch=0, query=1, key=2)]
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}. Pass a module or a function.")
    inputs = _read_inputs(inputs)
    depth = integer("depth", depth, 1)
    allowed = allowed_by(_read_square_mask(mask, inputs), depth)
    if not allowed.checked.any():
        raise ValueError(
            "mask hides every key from every row, so no output would be checked. "
            "Pass a mask in which True means may attend."
        )
    with contextlib.closing(Progress()) as progress:
        probe = LeakProbe(fn, inputs, allowed.checked, progress)
        search = Search(probe, allowed)
        search.run()
    return LeakReport(
        leaks=sorted(search.leaks),
        across=sorted(search.across),
        strengths=dict([*search.leaks.items(), *search.across.items()]),
        passes=progress.passes,
        notes=_notes(probe, search),
        _allowed=allowed,
        _batch=len(inputs),
    )


def assert_no_leaks(
    fn: Callable[[Tensor], Any], inputs: Any, mask: Mask | Tensor, *, depth: int = 1
) -> None:
    """Run `check_leaks` in a test, and on a leak raise an `AssertionError` with the report.

    A mask that hides nothing is a `ValueError` here, since such a test could never fail.

    >>> import keyspan as ks
    >>> assert_no_leaks(lambda x: x.cumsum(1), torch.ones(2, 3), ks.causal(3))
    """
    __tracebackhide__ = True
    report = check_leaks(fn, inputs, mask, depth=depth)
    if not report.ok:
        raise AssertionError(str(report))
    if _HIDES_NOTHING in report.notes:
        raise ValueError(
            f"mask hides nothing at depth {depth}, so nothing could be checked. "
            "Pass an input with padding, one that is longer, or more than one sequence."
        )


def _notes(probe: LeakProbe, search: Search) -> list[str]:
    if search.hides_nothing:
        return [_HIDES_NOTHING]
    if not search.found:
        return []
    notes = []
    if search.filled:
        notes.append(
            f"Weights that are still zero, such as {search.filled[0]}, were given random values. "
            "The leak may open only once they are trained."
        )
    if probe.sandbox.seed is not None:
        notes.append("The leak shows under some random seeds only, as with stochastic depth.")
    if len(search.leaks) >= MAX_LEAKS:
        notes.append(f"The search stopped at {len(search.leaks)} cases.")
    if search.leaks and search.across:
        notes.append("Sequences read each other, so keys were traced in the first leaky one only.")
    if probe.replay_error:
        notes.append(f"Rounding is not ruled out, as the float64 run failed: {probe.replay_error}")
    return notes


def _read_inputs(value: Any) -> Tensor:
    inputs = as_tensor("inputs", value).detach()
    if not hasattr(value, "dtype") and inputs.is_floating_point():  # as torch.tensor reads a list
        inputs = inputs.to(torch.get_default_dtype())
    if inputs.is_complex():
        raise TypeError(f"inputs is {inputs.dtype}. Pass token ids or floats: see view_as_real.")
    if inputs.ndim < 2 or not inputs.numel():
        raise ValueError(
            f"inputs has shape {tuple(inputs.shape)}. Pass (batch, length, ...), with no axis of 0."
        )
    if inputs.shape[1] > _MAX_CHECKED_LENGTH:
        raise ValueError(
            f"inputs has length {inputs.shape[1]}: the limit is 2**15. Check a shorter input."
        )
    return inputs


def _read_square_mask(mask: Any, inputs: Tensor) -> Mask:
    if not isinstance(mask, Mask):
        mask = Mask.from_dense(bool_mask("mask", mask, (2, 4)))
    batch, length = inputs.shape[:2]
    if not fits(mask.shape, (batch, max(mask.shape[1], 1), length, length)):
        raise ValueError(
            f"mask has shape {mask.shape} and inputs {tuple(inputs.shape)}. "
            f"Pass a mask of {length} queries and {length} keys, with a batch of 1 or {batch}."
        )
    return mask
