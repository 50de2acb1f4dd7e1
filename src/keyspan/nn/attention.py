"""`MultiheadAttention`."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from keyspan.mask.arguments import Ints, integer
from keyspan.mask.core import Mask
from keyspan.nn.cache import KVCache
from keyspan.nn.conversion import Copies, check_kind, copy_parameters
from keyspan.nn.driver import drive, drive_cross, eager_with
from keyspan.nn.inputs import Needs
from keyspan.nn.route import Route

AnyMask: TypeAlias = Mask | Tensor | Route | None
Turn: TypeAlias = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class MultiheadAttention(nn.Module):
    """Self- or cross-attention with its projections. It adds no mask to the one it is given.

    Args:
        dim: The features of a token, a multiple of `heads`.
        heads: The query heads.
        kv_heads: The key and value heads, a divisor of `heads`; by default as many.
        dropout: The share of attention weights to drop in training.
        bias: Whether the projections have one.
        rotary: A `Rotary`, or any `(q, k, positions) -> (q, k)`, for self-attention.
        memory_dim: The features of the memory, where they are not `dim`.

    >>> import keyspan as ks
    >>> MultiheadAttention(8, 2)(torch.randn(3, 5, 8), mask=ks.causal(5)).shape
    torch.Size([3, 5, 8])
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        rotary: Turn | None = None,
        memory_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.heads = integer("dim", dim, 1), integer("heads", heads, 1)
        self.kv_heads = self.heads if kv_heads is None else integer("kv_heads", kv_heads, 1)
        self.memory_dim = self.dim if memory_dim is None else integer("memory_dim", memory_dim, 1)
        _check_options(self.dim, self.heads, self.kv_heads, dropout, rotary)
        self.dropout, self.rotary = float(dropout), rotary
        dim, self.kv_dim = self.dim, self.dim // self.heads * self.kv_heads
        # The names and shapes are those of torch.nn, and saved state dicts depend on them.
        joint = self.memory_dim == dim
        self.in_proj_weight = _parameter(joint, dim + 2 * self.kv_dim, dim)
        self.q_proj_weight = _parameter(not joint, dim, dim)
        self.k_proj_weight = _parameter(not joint, self.kv_dim, self.memory_dim)
        self.v_proj_weight = _parameter(not joint, self.kv_dim, self.memory_dim)
        self.in_proj_bias = _parameter(bias, dim + 2 * self.kv_dim)
        self.out_proj = nn.Linear(dim, dim, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the input projection and clear both biases, as `torch.nn` does."""
        for parameter in self.parameters(recurse=False):
            (nn.init.xavier_uniform_ if parameter.ndim == 2 else nn.init.zeros_)(parameter)
        if self.out_proj.bias is not None:
            nn.init.zeros_(self.out_proj.bias)

    @classmethod
    def from_torch(cls, module: nn.MultiheadAttention) -> Self:
        """A copy of a `torch.nn.MultiheadAttention`. It is batch first, whatever `module` is."""
        return cls._from_torch(module, {})

    @classmethod
    def _from_torch(cls, module: nn.MultiheadAttention, copies: Copies) -> Self:
        check_kind(module, nn.MultiheadAttention)
        for option, used in [
            ("add_bias_kv", module.bias_k is not None),
            ("add_zero_attn", module.add_zero_attn),
            (f"kdim={module.kdim} beside vdim={module.vdim}", module.kdim != module.vdim),
        ]:
            if used:
                raise ValueError(f"module has {option}, which keyspan lacks. Build it without.")
        with torch.device("meta"):  # no memory and no random numbers for what is replaced
            new = cls(
                module.embed_dim,
                module.num_heads,
                dropout=module.dropout,
                bias=module.in_proj_bias is not None,
                memory_dim=module.kdim,
            )
        copy_parameters(module, new, copies)
        return new.train(module.training)

    def forward(
        self,
        x: Tensor,
        memory: Tensor | None = None,
        *,
        mask: AnyMask = None,
        cache: KVCache | None = None,
        positions: Ints | None = None,
    ) -> Tensor:
        """Attend from `(batch, length, dim)` tokens to `memory`, or else to themselves."""
        if isinstance(mask, Route):
            return eager_with(mask.window, self._body)(x, memory, mask)
        needs = Needs(self.dim, self.heads, self.memory_dim, self.rotary is not None)
        if memory is None:
            inputs = x, None, mask, None, positions, cache
            return eager_with(cache, drive)(self, self._body, needs, *inputs)
        if self.rotary is not None or positions is not None:
            raise ValueError(
                "memory is given, but rotary and positions are for self-attention. "
                "Use a module without rotary, and leave positions out."
            )
        return eager_with(cache, drive_cross)(self, self._body, needs, x, memory, mask, cache)

    def _body(self, x: Tensor, memory: Tensor | None, route: Route, _: object = None) -> Tensor:
        parts = self._project_self(x) if memory is None else self._project_cross(x, memory)
        size = self.dim // self.heads
        q, k, v = (torch.unflatten(part, 2, (part.shape[2] // size, size)) for part in parts)
        if self.rotary is not None and route.positions is not None:
            turned = self.rotary(q.transpose(1, 2), k.transpose(1, 2), route.positions)
            q, k = (part.transpose(1, 2).to(v.dtype) for part in turned)
        out = route.attend(q, k, v, self.dropout if self.training else 0.0, self)
        return self.out_proj(out.flatten(2))

    def _project_self(self, x: Tensor) -> Sequence[Tensor]:
        weight = self.in_proj_weight
        if weight is None:
            raise ValueError(f"memory is None, but memory_dim is {self.memory_dim}. Pass memory.")
        return self._split(_project("x", x, weight, self.in_proj_bias), 2)

    def _project_cross(self, x: Tensor, memory: Tensor) -> Sequence[Tensor]:
        joint, bias = self.in_proj_weight, self.in_proj_bias
        apart: Any = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = apart if joint is None else self._split(joint, 0)
        biases = (None,) * 3 if bias is None else self._split(bias, 0)
        return list(map(_project, ("x", "memory", "memory"), (x, memory, memory), weights, biases))

    def _split(self, joint: Tensor, axis: int) -> Sequence[Tensor]:
        """The parts for `q`, `k` and `v`."""
        return joint.split_with_sizes([self.dim, self.kv_dim, self.kv_dim], axis)

    def extra_repr(self) -> str:
        return f"{self.dim}, {self.heads}, kv_heads={self.kv_heads}, dropout={self.dropout}"


def _parameter(wanted: bool, *shape: int) -> nn.Parameter | None:
    return nn.Parameter(torch.empty(shape)) if wanted else None


def _project(name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):
        raise TypeError(
            f"{name} is {x.dtype} but the weights are {weight.dtype}. "
            "Cast one to the other, or use torch.autocast."
        )
    return linear(x, weight, bias)


def _check_options(dim: int, heads: int, kv_heads: int, dropout: object, rotary: object) -> None:
    if dim % heads:
        raise ValueError(f"dim is {dim} and heads is {heads}. Make dim a multiple of heads.")
    if heads % kv_heads:
        raise ValueError(f"kv_heads is {kv_heads}. Pass a divisor of heads, which is {heads}.")
    if isinstance(dropout, bool) or not isinstance(dropout, Real):
        raise TypeError(f"dropout is {dropout!r}. Pass the share to drop, such as 0.1.")
    if not 0 <= float(dropout) <= 1:
        raise ValueError(f"dropout is {dropout}. Pass a share from 0 to 1.")
    if rotary is not None and (isinstance(rotary, type) or not callable(rotary)):
        raise TypeError(
            f"rotary is {rotary!r}. Pass ks.nn.Rotary(), or a function (q, k, positions) -> (q, k)."
        )
