"""The `Mask` type, and how PyTorch saves, collates and traces it.

A `Mask` is its shape, a device and one tensor of encoded spans. Its methods check shapes, and leave
the values to the `untraced` functions further down, which call the span algebra.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from keyspan import torch_internals
from keyspan.mask import indexing, onnx_forms, spans
from keyspan.mask.arguments import (
    CPU,
    Ints,
    as_tensor,
    bool_mask,
    device_of,
    integer,
    integers,
    on_host,
    sizes,
)
from keyspan.mask.encoding import decode, decode_copy, encode, refuse_jit_trace, untraced
from keyspan.mask.limits import check_cells, check_shape, check_spans
from keyspan.mask.pictures.text import text
from keyspan.mask.spans import Shape, fits

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

FORMAT_VERSION = 2  # version 1 is the same, but has no clipped spans


class Mask:
    """Which keys each query may attend to, as a few spans of keys per row. It is immutable.

    Masks come from builders such as `causal` and `padding`, from the `from_*` methods, and from
    `&`, `|`, `~` and indexing.

    >>> import keyspan as ks
    >>> print(ks.causal(3) & ks.valid_lengths([2], 3))
    ■ · ·
    ■ ■ ·
    ■ ■ ·
    """

    __module__ = "keyspan.mask"  # the path that saved masks name
    __slots__ = ("__weakref__", "_device", "_encoded", "_outline", "_shape")
    _outline: Tensor  # see `_flatten`
    __array_ufunc__ = None  # so that `array & mask` reaches `__rand__`

    def __init__(self, encoded: Tensor, shape: Shape, device: torch.device = CPU) -> None:
        self._encoded, self._shape, self._device = encoded, shape, device

    @classmethod
    def from_dense(cls, allowed: Any) -> "Mask":
        """Make a mask from a `(q_len, kv_len)` or 4-D bool tensor. `True` means *may attend*."""
        cells = _four_axis_cells("allowed", allowed)
        return cls(_from_dense(cells), _shape_of(cells), cells.device)

    @classmethod
    def from_blocked(cls, blocked: Any) -> "Mask":
        """Make a mask from bools in which `True` means *hidden*, as in `torch.nn`'s `attn_mask`."""
        return cls.from_dense(_four_axis_cells("blocked", blocked)).complement()

    @classmethod
    def from_spans(cls, starts: Ints, ends: Ints, kv_len: int) -> "Mask":
        """Make a mask from half-open spans: `(batch, heads, q_len, spans)` keys in `0..kv_len`.

        They may be in any order, overlap, or be empty (`start >= end`).

        >>> print(Mask.from_spans([[[[3, 0]]]], [[[[5, 1]]]], 6))
        ■ · · ■ ■ ·
        """
        kv_len = integer("kv_len", kv_len)
        starts, ends = as_tensor("starts", starts), as_tensor("ends", ends)
        if starts.ndim != 4 or starts.shape != ends.shape:
            raise ValueError(
                f"starts is {tuple(starts.shape)} and ends is {tuple(ends.shape)}. "
                "Pass both as (batch, heads, q_len, spans)."
            )
        check_shape((*starts.shape[:3], kv_len))
        check_spans(starts.numel())
        bounds = integers("starts", starts, 0, kv_len), integers("ends", ends, 0, kv_len)
        return between(*bounds, kv_len).to(starts.device)

    @classmethod
    def from_mask_mod(
        cls,
        fn: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
        batch: int | None,
        heads: int | None,
        q_len: int,
        kv_len: int | None = None,
        *,
        device: torch.device | str | int = CPU,
    ) -> "Mask":
        """Make a mask from a FlexAttention predicate `fn(b, h, q_idx, kv_idx)`, run on `device`.

        It is asked about every cell, a million at a time. A `batch` or `heads` of `None`
        broadcasts. As in FlexAttention, `q_idx` starts at 0 whatever `kv_len` is.

        >>> print(Mask.from_mask_mod(lambda b, h, i, j: (i + j) % 2 == 0, None, None, 2, 4))
        ■ · ■ ·
        · ■ · ■
        """
        from keyspan.mask import flex

        refuse_jit_trace()
        batch = 1 if batch is None else integer("batch", batch)
        heads = 1 if heads is None else integer("heads", heads)
        shape = batch, heads, *sizes(q_len, kv_len)
        device = torch.device(device)
        return cls(encode(flex.from_mask_mod(fn, shape, device)), shape, device)

    @property
    def shape(self) -> Shape:
        """`(batch, heads, q_len, kv_len)`. A `batch` or `heads` of 1 broadcasts."""
        return self._shape

    @property
    def ndim(self) -> int:
        return 4

    @property
    def device(self) -> torch.device:
        """Where `to_dense` and its like put their results. A mask serves tensors on any device."""
        return self._device

    @property
    def density(self) -> float:
        """The visible share of all cells."""
        return int(spans.row_counts(spans_of(self)).sum()) / max(math.prod(self._shape), 1)

    @property
    def nbytes(self) -> int:
        """The size of the spans: 4 bytes a row and at most 8 a span."""
        return self._encoded.nbytes

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Mask":
        """Return the mask for another `device`. Its spans stay on the host, with its plans."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"A mask has no dtype, got {device}. Use to_additive({device}).")
        target = torch.device(device)
        return self if target == self._device else Mask(self._encoded, self._shape, target)

    def equal(self, other: "Mask") -> bool:
        """Return whether `other` has the same shape and the same visible cells."""
        return spans.equal(spans_of(self), spans_of(_require_mask(other, "equal")))

    def to_dense(self) -> Tensor:
        """Return a bool tensor of `shape` that is `True` where a query may attend."""
        check_cells("The dense mask", self._shape)
        return _to_dense(self._encoded, self._shape).to(self._device)

    def to_additive(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return a tensor of `shape` to add to scores: 0 where visible, `-inf` where hidden."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize < 2:
            raise TypeError(f"dtype is {dtype}. Pass float32, bfloat16, float16 or float64.")
        allowed = self.to_dense()
        return torch.full_like(allowed, -math.inf, dtype=dtype).masked_fill_(allowed, 0)

    def to_block_mask(self, block_size: int = 128) -> "BlockMask":
        """Return a FlexAttention `BlockMask` on `device`, whose `mask_mod` is exact."""
        from keyspan.mask import flex

        return flex.block_mask(spans_of(self), integer("block_size", block_size, 1), self._device)

    def to_spans(self) -> tuple[Tensor, Tensor]:
        """Return sorted `starts` and `ends` for `from_spans`. Short rows are padded with `0:0`."""
        starts, ends = torch.from_numpy(spans.to_padded(spans_of(self))).to(self._device)
        return starts, ends

    def row_counts(self) -> Tensor:
        """Return how many keys each query sees, as `(batch, heads, q_len)`."""
        return _row_counts(self._encoded, self._shape[:3]).to(self._device)

    def key_counts(self) -> Tensor:
        """Return how many queries see each key, as `(batch, heads, kv_len)`."""
        batch, heads, _, kv_len = self._shape
        check_cells("key_counts", (batch, heads, 1, kv_len))
        return _key_counts(self._encoded, (batch, heads, kv_len)).to(self._device)

    def __and__(self, other: "Mask") -> "Mask":
        shape, device = _broadcast(self, other, "&")
        return Mask(_intersection(self._encoded, other._encoded, shape), shape, device)

    def __or__(self, other: "Mask") -> "Mask":
        shape, device = _broadcast(self, other, "|")
        return Mask(_union(self._encoded, other._encoded, shape), shape, device)

    __rand__, __ror__ = __and__, __or__

    def complement(self) -> "Mask":
        """Return `~mask`. `torch.compile` traces this method, but `~` on tensors only."""
        return Mask(_complement(self._encoded), self._shape, self._device)

    __invert__ = complement

    def __getitem__(self, key: Any) -> "Mask":
        """Index with ints, slices and at most one vector, which on the keys must rise.

        The result stays 4-D, and a `batch` or `heads` that broadcasts stays 1.
        """
        encoded, shape = indexing.select(self._encoded, self._shape, key)
        return Mask(encoded, shape, self._device)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A Mask is neither true nor false. Combine masks with & and |, not `and` and `or`, "
            "and test for one with `mask is not None`."
        )

    def __iter__(self) -> NoReturn:
        raise TypeError("A Mask is not iterable. Index it: mask[b] is the mask of sequence b.")

    def __repr__(self) -> str:
        return f"Mask(shape={self._shape}, density={self.density:.3g})"

    def __str__(self) -> str:
        return text(spans_of(self))

    def _repr_html_(self) -> str:
        from keyspan.mask.pictures.html import mask_html

        return mask_html(spans_of(self))

    def plot(self, *, labels: Any = None, query_labels: Any = None, ax: Any = None) -> Any:
        """Draw the mask with Matplotlib (the `plot` extra), and return the figure.

        `labels` names the keys, and the queries too unless `query_labels` does. With `ax`, a mask
        of one sequence and one head is drawn there.
        """
        from keyspan.mask.pictures.figures import mask_figure

        return mask_figure(spans_of(self), labels, query_labels, ax)

    def __copy__(self) -> "Mask":
        return self

    def __deepcopy__(self, memo: object) -> "Mask":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "spans": torch.from_numpy(spans_of(self).encoded),
            "device": torch.empty(0, dtype=torch.uint8, device=self._device),  # for map_location
        }

    def __setstate__(self, state: Any) -> None:
        loaded = _read_state(state)
        self._encoded = encode(loaded)
        self._shape = loaded.shape
        self._device = state["device"].device


def _read_state(state: Any) -> spans.Spans:
    """Return the spans of a saved mask, having checked its version and all of its numbers."""
    version = state.get("version") if isinstance(state, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"This saved mask has format version {version}, and this keyspan reads version "
            f"{FORMAT_VERSION}. Upgrade keyspan."
        )
    whole = version in (1, FORMAT_VERSION) and all(
        isinstance(state.get(part), Tensor) for part in ("spans", "device")
    )
    if not whole:
        raise ValueError("This mask's data is damaged: a part is missing. Build the mask again.")
    return decode_copy(state["spans"])


def spans_of(mask: Mask) -> spans.Spans:
    """Return a mask's spans. This reads values, so it cannot be traced."""
    return decode(mask._encoded)


def operand_of(mask: Mask | Tensor | None) -> Any:
    """Return a mask as an operator takes it. `decode_operand` is the other end."""
    return mask._encoded if isinstance(mask, Mask) else mask


def between(starts: Tensor, ends: Tensor, kv_len: int) -> Mask:
    """Return the mask whose rows see the keys `starts <= j < ends`.

    The bounds are int64 CPU tensors that broadcast to `(batch, heads, q_len, spans)`. They may lie
    outside the keys.
    """
    batch, heads, q_len = [
        b if a == 1 else a for a, b in zip(starts.shape[:3], ends.shape[:3], strict=True)
    ]
    return Mask(_between(starts, ends, kv_len), (batch, heads, q_len, kv_len))


def _shape_of(cells: Tensor) -> Shape:
    batch, heads, q_len, kv_len = cells.shape
    return batch, heads, q_len, kv_len


def _four_axis_cells(name: str, value: Any) -> Tensor:
    cells = bool_mask(name, value, (2, 4))
    cells = cells if cells.ndim == 4 else cells[None, None]
    check_shape(cells.shape)
    return cells


def _require_mask(other: object, operation: str) -> Mask:
    if not isinstance(other, Mask):
        raise TypeError(
            f"{operation} needs two masks, got a {type(other).__name__}. "
            "Convert it with ks.padding or Mask.from_dense."
        )
    return other


def _broadcast(a: Mask, b: Mask, operation: str) -> tuple[Shape, torch.device]:
    """Return the shape and the device of a mask that combines `a` and `b`."""
    batch, heads, q_len, kv_len = a.shape
    other = _require_mask(b, operation).shape
    shape = (other[0] if batch == 1 else batch, other[1] if heads == 1 else heads, q_len, kv_len)
    torch_internals.assume_equal(other[2:], shape[2:])
    if not fits(other, shape):
        raise ValueError(
            f"Masks of shapes {a.shape} and {other} do not fit in {operation}. "
            "Build both with the same q_len and kv_len; batch and heads must be equal or 1."
        )
    check_shape(shape)
    return shape, b.device if a.device.type == "cpu" else a.device


@untraced(onnx=onnx_forms.between)
def _between(starts: Tensor, ends: Tensor, kv_len: int) -> Tensor:
    return encode(spans.between(starts.numpy(), ends.numpy(), kv_len))


@untraced(onnx=onnx_forms.from_dense)
def _from_dense(allowed: Tensor) -> Tensor:
    return encode(spans.from_dense(on_host(allowed).numpy()))


@untraced(onnx=onnx_forms.intersection)
def _intersection(a: Tensor, b: Tensor, shape: Sequence[int]) -> Tensor:
    return encode(spans.intersection(decode(a), decode(b), shape))


@untraced(onnx=onnx_forms.union)
def _union(a: Tensor, b: Tensor, shape: Sequence[int]) -> Tensor:
    return encode(spans.union(decode(a), decode(b), shape))


@untraced(onnx=onnx_forms.complement)
def _complement(encoded: Tensor) -> Tensor:
    return encode(spans.complement(decode(encoded)))


@untraced(
    lambda encoded, shape: encoded.new_empty(shape, dtype=torch.bool, device="cpu"),
    onnx=onnx_forms.to_dense,
)
def _to_dense(encoded: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(spans.to_dense(decode(encoded)))


def _fake_counts(encoded: Tensor, shape: Sequence[int]) -> Tensor:
    return encoded.new_empty(shape, dtype=torch.int64, device="cpu")


@untraced(_fake_counts, onnx=onnx_forms.row_counts)
def _row_counts(encoded: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(spans.row_counts(decode(encoded)))


@untraced(_fake_counts, onnx=onnx_forms.key_counts)
def _key_counts(encoded: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(spans.key_counts(decode(encoded)))


def _collate(masks: Sequence[Mask], *, collate_fn_map: object = None) -> Mask:
    """Join the masks of a `DataLoader`'s samples on the batch axis."""
    shapes = [_require_mask(mask, "Collation").shape for mask in masks]
    sample = (max(shape[1] for shape in shapes), *shapes[0][2:])
    if not all(fits(shape, (shape[0], *sample)) for shape in shapes):
        raise ValueError(
            f"Masks of shapes {sorted(set(shapes))} cannot be joined on batch. "
            "Build each sample's mask at the padded length."
        )
    joined = spans.join([spans.expand(spans_of(m), (m.shape[0], *sample)) for m in masks])
    return Mask(encode(joined), joined.shape, masks[0].device)


def _flatten(mask: Mask) -> tuple[list[Tensor], str]:
    """Take a mask apart for PyTorch's tools.

    Its shape travels as that of an empty tensor, its outline, so `torch.export` can make it
    dynamic. The mask keeps that tensor, because `torch.export` knows its inputs by identity.
    """
    if hasattr(mask, "_outline"):
        return [mask._encoded, mask._outline], str(mask._device)
    outline = torch.empty(*mask._shape, 0, dtype=torch.int32, device=CPU)
    if not torch_internals.is_traced():
        mask._outline = outline
    return [mask._encoded, outline], str(mask._device)


def _flatten_with_keys(mask: Mask) -> tuple[list[tuple[Any, Tensor]], str]:
    leaves, device = _flatten(mask)
    keys = map(torch_internals.GetAttrKey, ("_encoded", "_outline"))
    return list(zip(keys, leaves, strict=True)), device


def _unflatten(leaves: Any, device: str) -> Mask:
    """Undo `_flatten`. PyTorch's tools also put things other than tensors in the leaves."""
    encoded, outline = leaves
    shape: Any = tuple(outline.shape[-5:-1]) if isinstance(outline, Tensor) else None
    moved = device_of(encoded) != CPU
    mask = Mask(encoded, shape, encoded.device if moved else torch.device(device))
    mask._outline = outline
    return mask


torch_internals.register_collate(Mask, _collate)
torch.serialization.add_safe_globals([Mask])
torch_internals.register_pytree_node(
    Mask,
    _flatten,
    _unflatten,
    serialized_type_name="keyspan.Mask",
    flatten_with_keys_fn=_flatten_with_keys,
)
