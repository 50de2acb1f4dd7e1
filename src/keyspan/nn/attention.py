"""`MultiheadAttention`, and the recording of its weights."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from keyspan import torch_internals
from keyspan.mask.arguments import Ints, integer
from keyspan.mask.core import Mask
from keyspan.nn.cache import KVCache
from keyspan.nn.conversion import Copies, check_kind, check_layout, copy_parameters
from keyspan.nn.driver import LOST_ROUTE, Traits, drive, drive_cross, eager_with
from keyspan.nn.linear import call_linear, step_linear
from keyspan.nn.route import Route
from keyspan.score.tracing import ScoreFunction

AnyMask: TypeAlias = Mask | Tensor | None
PositionEncoding: TypeAlias = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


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

    # While `record_weights` is open: each of its dictionaries, and this module's name there.
    _recordings: tuple[tuple[dict[str, Tensor], str], ...] = ()

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        rotary: PositionEncoding | None = None,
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
        joint = self.memory_dim == dim  # one matrix projects q, k and v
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
    def from_torch(cls, module: nn.MultiheadAttention, *, batch_first: bool = False) -> Self:
        """Return a copy of a `torch.nn.MultiheadAttention`.

        The copy is always batch first. A length-first `module` is refused unless `batch_first=True`
        confirms that the copy will be called with `(batch, length, dim)`.
        """
        check_layout(module, batch_first)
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
        score_mod: ScoreFunction | None = None,
    ) -> Tensor:
        """Attend from `(batch, length, dim)` tokens to `memory`, or else to themselves."""
        if isinstance(mask, Route):
            if cache is not None or positions is not None:
                raise ValueError(LOST_ROUTE)
            return eager_with(mask.store, self._body)(x, memory, mask.scored_by(score_mod))
        traits = Traits(self.dim, self.heads, self.memory_dim, self.rotary is not None)
        if memory is None:
            run = eager_with(cache, drive)
            return run(
                self,
                self._body,
                traits,
                x,
                mask=mask,
                cache=cache,
                positions=positions,
                score_mod=score_mod,
            )
        if self.rotary is not None or positions is not None:
            raise ValueError(
                "memory is given, but rotary and positions are for self-attention. "
                "Use a module without rotary, and leave positions out."
            )
        run = eager_with(cache, drive_cross)
        return run(
            self, self._body, traits, x, memory=memory, mask=mask, cache=cache, score_mod=score_mod
        )

    def _body(self, x: Tensor, memory: Tensor | None, route: Route, _: None = None) -> Tensor:
        cached = route.store is not None
        if memory is None:
            q, k, v = self._project_self(x, cached)
        else:
            q, k, v = self._project_cross(x, None if route.keys is None else memory, cached)
        if route.positions is not None and self.rotary is not None:
            rotated = self.rotary(q.transpose(1, 2), k.transpose(1, 2), route.positions)
            q, k = (part.transpose(1, 2).to(v.dtype) for part in rotated)
        weights: list[Tensor] | None = [] if self._recordings and not _is_recomputing() else None
        out = route.attend(self, q, k, v, self.dropout if self.training else 0.0, weights)
        if weights:
            for recording, name in self._recordings:
                recording[name] = weights[0]
        return call_linear(self.out_proj, out.flatten(2), cached)

    def _project_self(self, x: Tensor, cached: bool) -> Sequence[Any]:
        """Return `q`, `k` and `v`, as `(batch, length, heads, dim)`."""
        weight = self.in_proj_weight
        if weight is None:
            raise ValueError(f"memory is None, but memory_dim is {self.memory_dim}. Pass memory.")
        qkv = self._project("x", x, weight, self.in_proj_bias, cached)
        return qkv.split_with_sizes([self.heads, self.kv_heads, self.kv_heads], 2)

    def _project_cross(self, x: Tensor, memory: Tensor | None, cached: bool) -> Sequence[Any]:
        """Return `q` from `x`, and `k` and `v` from `memory`, or `None` for both without one."""
        joint, bias = self.in_proj_weight, self.in_proj_bias
        weights: Any
        if joint is None:
            weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        else:
            weights = self._split(joint)
        biases = (None, None, None) if bias is None else self._split(bias)
        q = self._project("x", x, weights[0], biases[0], cached)
        if memory is None:
            return q, None, None
        k = self._project("memory", memory, weights[1], biases[1], cached)
        v = self._project("memory", memory, weights[2], biases[2], cached)
        return q, k, v

    def _project(
        self, name: str, x: Tensor, weight: Tensor, bias: Tensor | None, cached: bool
    ) -> Tensor:
        if x.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):
            raise TypeError(
                f"{name} is {x.dtype} but the weights are {weight.dtype}. "
                "Cast one to the other, or use torch.autocast."
            )
        head_dim = self.dim // self.heads
        out = step_linear(x, weight, bias) if cached else linear(x, weight, bias)
        return torch.unflatten(out, 2, (out.shape[2] // head_dim, head_dim))

    def _split(self, joint: Tensor) -> Sequence[Tensor]:
        """Return the rows of a joint weight or bias that make `q`, `k` and `v`."""
        return joint.split_with_sizes([self.dim, self.kv_dim, self.kv_dim])

    def __getstate__(self) -> dict[str, Any]:
        """Leave the recordings out, so that a copy made inside `record_weights` is a plain one."""
        state = super().__getstate__()
        state.pop("_recordings", None)
        return state

    def extra_repr(self) -> str:
        return f"{self.dim}, {self.heads}, kv_heads={self.kv_heads}, dropout={self.dropout}"


@contextlib.contextmanager
def record_weights(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Record the attention weights of every `ks.nn.MultiheadAttention` in `model`.

    The dictionary maps a module's name to the `(batch, heads, q_len, kv_len)` weights of its last
    call. They are those before dropout, zero at padding, and detached.

    >>> import keyspan as ks
    >>> layer = ks.nn.DecoderLayer(8, 2, 16)
    >>> with record_weights(layer) as weights:
    ...     out = layer(torch.randn(1, 3, 8), torch.randn(1, 5, 8))
    >>> {name: tuple(value.shape) for name, value in weights.items()}
    {'self_attn': (1, 2, 3, 3), 'multihead_attn': (1, 2, 3, 5)}
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    found = [(n, m) for n, m in model.named_modules() if isinstance(m, MultiheadAttention)]
    if not found:
        raise ValueError(
            f"model is a {type(model).__name__} with no ks.nn.MultiheadAttention in it. Convert "
            "torch.nn's layers with from_torch. A Hugging Face model takes output_attentions=True."
        )
    recording: dict[str, Tensor] = {}
    for name, module in found:
        module._recordings += ((recording, name),)
    try:
        yield recording
    finally:
        for _, module in found:
            module._recordings = tuple(r for r in module._recordings if r[0] is not recording)


def _is_recomputing() -> bool:
    """Return whether a checkpoint is running an earlier call again."""
    return not torch_internals.is_compiling() and torch_internals.is_in_backward()


def _parameter(wanted: bool, *shape: int) -> nn.Parameter | None:
    return nn.Parameter(torch.empty(shape)) if wanted else None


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
