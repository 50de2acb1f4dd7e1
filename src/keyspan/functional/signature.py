"""An operator's schema, derived from the annotations of the function that implements it.

keyspan passes records such as `Problem`, whose fields have names. PyTorch passes by position, in
two ways. A `Signature` converts among the three forms, so that no other code counts slots.

    values              (problem, backend)                     what the function takes
    fields              (q, k, v, ..., scale, ..., backend)    what the dispatcher takes
    constants, tensors  (scale, ..., backend), (q, k, v, ...)  what an `autograd.Function` takes

One field may be a list of tensors. Its items come last among the `tensors`.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args, get_origin, get_type_hints

from torch import Tensor

_SCHEMA_TYPES = {Tensor: "Tensor", float: "float", int: "SymInt", bool: "bool", str: "str"}


def _schema_type(annotation: Any) -> str:
    if get_origin(annotation) in (list, tuple, Sequence):
        return f"{_SCHEMA_TYPES[get_args(annotation)[0]]}[]"
    return "Tensor?" if Tensor in get_args(annotation) else _SCHEMA_TYPES[annotation]


def _picker(slots: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Return a function that picks these items of a sequence, as a tuple."""
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return lambda items: (items[slots[0]],) if slots else ()


class Signature:
    """The fields of some annotated values, each of which is a `NamedTuple` or a single field.

    The first record's fields keep their names. A later one's begin with the name of the record.

    >>> from keyspan.backends.contract import Result
    >>> Signature({"old": Result, "scale": float}).arguments()
    'Tensor out, Tensor row_max, Tensor row_sum, float scale'
    """

    def __init__(self, annotations: Mapping[str, Any]) -> None:
        self.types: dict[str, str] = {}  # each field's type in the schema
        self._parts: list[tuple[Any, int, int]] = []  # each value's record type and range of fields
        for name, annotation in annotations.items():
            first = len(self.types)
            record = annotation if hasattr(annotation, "_fields") else None
            if record:
                prefix = f"{name}_" if first else ""
                for field, kind in get_type_hints(record).items():
                    self.types[prefix + field] = _schema_type(kind)
            else:
                self.types[name] = _schema_type(annotation)
            self._parts.append((record, first, len(self.types)))
        kinds = list(enumerate(self.types.values()))
        constant_slots = [slot for slot, kind in kinds if not kind.startswith("Tensor")]
        tensor_slots = [slot for slot, kind in kinds if kind in ("Tensor", "Tensor?")]
        list_slots = [slot for slot, kind in kinds if kind == "Tensor[]"]
        assert len(list_slots) <= 1
        names = list(self.types)
        self.tensor_names = [names[slot] for slot in tensor_slots]
        self.list_name = names[list_slots[0]] if list_slots else None
        self.no_constants = (None,) * len(constant_slots)
        self.constants = _picker(constant_slots)  # from the fields
        self._pick_tensors = _picker(tensor_slots)
        self._list_slots = list_slots
        order = constant_slots + tensor_slots + list_slots
        self._reorder = _picker([order.index(slot) for slot in range(len(order))])

    def arguments(self) -> str:
        """Return the fields as the arguments of a schema."""
        return ", ".join(f"{kind} {name}" for name, kind in self.types.items())

    def returns(self) -> str:
        """Return the fields as the results of a schema, in which any tensor may be `None`."""
        return ", ".join(kind.removesuffix("?") for kind in self.types.values())

    def to_fields(self, values: Sequence[Any]) -> list[Any]:
        """Spread the records among `values` into their fields."""
        fields: list[Any] = []
        for place, (record, _, _) in enumerate(self._parts):
            if record is None:
                fields.append(values[place])
            else:
                fields.extend(values[place])
        return fields

    def to_values(self, fields: Sequence[Any]) -> list[Any]:
        """Undo `to_fields`."""
        values = []
        for record, first, end in self._parts:
            values.append(record._make(fields[first:end]) if record else fields[first])
        return values

    def tensors(self, fields: Sequence[Any]) -> tuple[Any, ...]:
        """Return the fields that are tensors or `None`, and then the items of the list."""
        tensors = self._pick_tensors(fields)
        return (*tensors, *fields[self._list_slots[0]]) if self._list_slots else tensors

    def names_of(self, tensors: Sequence[Any]) -> list[str]:
        """Return the name of each of `tensors`: its field's, or `field[i]` for a list's item."""
        if self.list_name is None:
            return self.tensor_names
        items = range(len(tensors) - len(self.tensor_names))
        return self.tensor_names + [f"{self.list_name}[{item}]" for item in items]

    def join(self, constants: Sequence[Any], tensors: Sequence[Any]) -> tuple[Any, ...]:
        """Return the fields, given their `constants` and their `tensors`."""
        if self.list_name is None:
            return self._reorder((*constants, *tensors))
        count = len(self.tensor_names)
        return self._reorder((*constants, *tensors[:count], list(tensors[count:])))

    def by_name(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """Return `tensors` by the names of their fields, with the list's items as one list."""
        named = dict(zip(self.tensor_names, tensors, strict=False))
        if self.list_name is not None:
            named[self.list_name] = list(tensors[len(self.tensor_names) :])
        return named

    def from_names(self, named: Mapping[str, Any], like: Sequence[Any]) -> list[Any]:
        """Undo `by_name`, with `None` for missing names. `like` holds fields of the same sizes."""
        tensors = [named.get(name) for name in self.tensor_names]
        if self.list_name is not None:
            tensors += named.get(self.list_name) or [None] * len(like[self._list_slots[0]])
        return tensors
