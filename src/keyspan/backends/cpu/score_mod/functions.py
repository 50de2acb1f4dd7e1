"""The functions that a processor has no vector instruction for, as steps that it has.

Beside the operations of `keyspan.score.steps`, these use `bits` (the same bits in another type),
`shl`, `ashr`, `fma` and `exactly_<name>`, which is one scalar call or instruction for each lane.

They are for float32. A logarithm or a power is computed in float64 and then rounded, so that it is
PyTorch's even where a cast to an integer follows, as in T5's buckets.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from keyspan.score.steps import Step, apply, constant, where

_SINGLE, _DOUBLE = torch.float32, torch.float64


class Expansion(NamedTuple):
    """A function's value. `rare` is computed only for a vector in which some lane needs it."""

    usual: Step
    is_rare: Step | None = None
    rare: Step | None = None


class _Format(NamedTuple):
    integer: torch.dtype  # of the same size
    mantissa_bits: int
    exponent_bias: int
    exp_terms: int  # of the Taylor series


_FORMATS = {_SINGLE: _Format(torch.int32, 23, 127, 8), _DOUBLE: _Format(torch.int64, 52, 1023, 11)}
_EXP2_LIMIT = 160  # past which every float32 result is 0 or infinite
_LN2_HEAD = 0.693359375  # has few bits, so that its product with an exponent is exact
_PI_HEAD = round(math.pi * 2**28) / 2**28  # likewise, for up to `_MOST_TURNS`
_PI_TAIL = math.sin(_PI_HEAD)  # equals pi - _PI_HEAD, to more digits than math.pi has
_MOST_TURNS = 2**22
_SQRT_HALF_BITS = 0x3FE6_A09E_667F_3BCD


def _bits(x: Step, dtype: torch.dtype) -> Step:
    return Step("bits", dtype, (x,))


def _polynomial(x: Step, coefficients: Sequence[float]) -> Step:
    """The sum of `coefficients[n] * x ** n`."""
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = apply("fma", total, x, coefficient)
    return total


def _rounder(dtype: torch.dtype) -> float:
    """Adding this rounds a number to an integer, which is then in the low bits of the sum."""
    return 1.5 * 2 ** _FORMATS[dtype].mantissa_bits


def _rounded(x: Step) -> Step:
    return (x + _rounder(x.dtype)) - _rounder(x.dtype)


def _clamped(x: Step, limit: float) -> Step:
    return where(x < -limit, -limit, where(x > limit, limit, x))


def _power_of_two(whole: Step) -> Step:
    form = _FORMATS[whole.dtype]
    biased = _bits(whole + (_rounder(whole.dtype) + form.exponent_bias), form.integer)
    return _bits(apply("shl", biased, form.mantissa_bits), whole.dtype)


def _scaled_exp(small: Step, whole: Step) -> Step:
    """`exp(small) * 2 ** whole`."""
    terms = range(_FORMATS[small.dtype].exp_terms)
    series = _polynomial(small, [1 / math.factorial(n) for n in terms])
    if small.dtype == _DOUBLE:
        return series * _power_of_two(whole)
    half = _rounded(whole * 0.5)  # in two factors, each of which float32 can hold
    return series * _power_of_two(half) * _power_of_two(whole - half)


def _exp2(x: Step) -> Step:
    x = _clamped(x, _EXP2_LIMIT)
    whole = _rounded(x)
    return _scaled_exp((x - whole) * math.log(2), whole)


def _exp(x: Step) -> Step:
    x = _clamped(x, _EXP2_LIMIT * math.log(2))
    whole = _rounded(x * (1 / math.log(2)))
    small = apply("fma", whole, -_LN2_HEAD, x)
    return _scaled_exp(apply("fma", whole, _LN2_HEAD - math.log(2), small), whole)


def _wide_log(x: Step) -> Step:
    """The logarithm in float64, from `x = m * 2 ** e` and `log(m) = 2 atanh((m - 1) / (m + 1))`."""
    shift = _FORMATS[_DOUBLE].mantissa_bits
    bits = _bits(x.to(_DOUBLE), torch.int64)
    exponent = apply("ashr", bits - _SQRT_HALF_BITS, shift)
    mantissa = _bits(bits - apply("shl", exponent, shift), _DOUBLE)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(8)])
    result = apply("fma", exponent.to(torch.int32).to(_DOUBLE), math.log(2), ratio * series)
    special = where(x < 0, math.nan, where(apply("eq", x, 0), -math.inf, x))
    return where((x > 0) & (x < math.inf), result, special.to(_DOUBLE))


def _sine(name: str, x: Step) -> Expansion:
    """`sin(x)` or `cos(x)`, from `sin(rest + turns * pi) = sin(rest) * (-1) ** turns`."""
    lead = 0.5 if name == "cos" else 0.0  # in half turns
    wide = x.to(_DOUBLE)
    turns = _rounded(wide * (1 / math.pi) + lead)
    rest = apply("fma", turns - lead, -_PI_TAIL, apply("fma", turns - lead, -_PI_HEAD, wide))
    series = _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    sign = apply("shl", _bits(turns + _rounder(_DOUBLE), torch.int64), 63)
    result = _bits(_bits(rest * series, torch.int64) ^ sign, _DOUBLE).to(_SINGLE)
    return Expansion(result, apply("abs", x) > _MOST_TURNS, apply(f"exactly_{name}", x))


def _is_whole(x: Step) -> Step:
    return apply("eq", apply("floor", x), x)


def _power(x: Step, y: Step) -> Expansion:
    """Squares and cubes are common, and are plain products in PyTorch too."""
    product = where(y < 2, x, where(y < 3, x * x, x * x * x))
    is_product = apply("eq", y, 1) | apply("eq", y, 2) | apply("eq", y, 3)

    size = apply("abs", x)
    general = _exp2(_wide_log(size) * (y.to(_DOUBLE) * (1 / math.log(2)))).to(_SINGLE)
    general = where(apply("eq", y, 0) | apply("eq", size, 1), 1, general)
    is_odd = _is_whole(y) & ~_is_whole(y * 0.5)
    general = where((_bits(x, torch.int32) < 0) & is_odd, -general, general)
    general = where((x < 0) & (size < math.inf) & ~_is_whole(y), math.nan, general)
    return Expansion(product, ~is_product, general)


def _fmod(x: Step, y: Step) -> Expansion:
    """In float64 the product of a float32 and a quotient of up to 28 bits is exact."""
    size, divisor = apply("abs", x).to(_DOUBLE), apply("abs", y).to(_DOUBLE)
    quotient = apply("floor", size / divisor)
    rest = (size - quotient * divisor).to(_SINGLE)
    is_exact = (quotient < 2**28) & (divisor < math.inf)
    return Expansion(where(x < 0, -rest, rest), ~is_exact, apply("exactly_fmod", x, y))


def _quotient(x: Step, y: Step) -> Expansion:
    """Integers that float64 holds are divided as floats, which a processor does in vectors."""
    wide = x.to(_DOUBLE)
    is_large = apply("abs", wide) > 2**52
    return Expansion((wide / y.to(_DOUBLE)).to(x.dtype), is_large, apply("exactly_quotient", x, y))


_OF_SINGLES: dict[str, Callable[..., Expansion]] = {
    "exp": lambda x: Expansion(_exp(x)),
    "exp2": lambda x: Expansion(_exp2(x)),
    "log": lambda x: Expansion(_wide_log(x).to(_SINGLE)),
    "sin": lambda x: _sine("sin", x),
    "cos": lambda x: _sine("cos", x),
    "pow": _power,
    "fmod": _fmod,
}


def expansion(step: Step) -> Expansion | None:
    """`step` as simpler steps on the same operands, unless it is simple already."""
    if step.op == "quotient":
        return _quotient(*step.operands)
    if step.op == "sigmoid":
        return Expansion(apply("div", 1, apply("exp", -step.operands[0]) + 1))
    if step.dtype == _SINGLE and step.op in _OF_SINGLES:
        return _OF_SINGLES[step.op](*step.operands)
    if step.dtype == _DOUBLE and step.op in (*_OF_SINGLES, "tanh"):
        return Expansion(apply(f"exactly_{step.op}", *step.operands))
    return None
