"""Rows of unequal length, stored without padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import PackedSequence

from fastrnn import _reentrant
from fastrnn._saved_indices import traced_copy
from fastrnn._storage import any_freed, check_storage, check_storages
from fastrnn._torch_internals import assert_on_device, pytree
from fastrnn._validation import (
    Indices,
    as_indices,
    check_lengths,
    check_offsets,
    check_offsets_shape,
    check_tensor,
    first_true,
    host_can_read,
    move,
)


# FSDP and DistributedDataParallel look for tensors in dataclasses, but not in every pytree.
@dataclass(init=False, repr=False, eq=False, match_args=False)
class Ragged:
    """Row `r` is `values[offsets[r]:offsets[r + 1]]`.

    Args:
        values: a tensor `[tokens, ...]`, or a `Ragged` whose rows this one groups.
        offsets: `[rows + 1]` integers that rise from 0 to `len(values)`. Their values are checked
            by the ops that read them, so that building a `Ragged` never waits for a device.
        max_length: a bound on the length of a row, if one is known.
        known_max_length: the same under its field's name, which `dataclasses.replace` passes.
    """

    __slots__ = ("_checkpointed", "known_max_length", "offsets", "values")

    values: Any
    offsets: Tensor
    known_max_length: int | None

    def __init__(
        self,
        values: Tensor | Ragged,
        offsets: Indices,
        max_length: int | None = None,
        *,
        known_max_length: int | None = None,
    ) -> None:
        max_length = known_max_length if max_length is None else max_length
        if not isinstance(values, (Tensor, Ragged)):
            raise TypeError(f"values must be a tensor or a Ragged, got {type(values).__name__}")
        if isinstance(values, Tensor) and values.dim() == 0:
            raise ValueError("values must have shape [tokens, ...], got a scalar")
        if max_length is not None and max_length < 0:
            raise ValueError(f"max_length must not be negative, got {max_length}")
        offsets = as_indices("offsets", offsets)
        device = offsets.device
        check_offsets_shape("offsets", offsets, device)
        if device != values.device:
            if host_can_read(offsets):
                check_offsets("offsets", offsets, len(values), max_length)
                max_length = _longest(offsets.diff()) if max_length is None else max_length
            offsets = move(offsets, values.device)
        self._fill(values, offsets, max_length)

    def _fill(self, values: Tensor | Ragged, offsets: Tensor, max_length: int | None) -> None:
        self.offsets, self.known_max_length = offsets, max_length
        if (
            not torch.is_grad_enabled()
            and _reentrant.in_checkpoint_that_needs_gradients()
            and isinstance(values, Tensor)
            and values.is_floating_point()
        ):
            self._checkpointed = values  # With its slot empty, `values` goes through __getattr__.
        else:
            self.values = values

    if not TYPE_CHECKING:  # It would let any misspelt attribute pass.

        def __getattr__(self, name: str) -> Tensor:
            if name != "values":
                raise AttributeError(f"'Ragged' object has no attribute {name!r}")
            if torch.is_grad_enabled() and not self._checkpointed.requires_grad:
                raise RuntimeError(_reentrant.ADVICE)
            return self._checkpointed

    @classmethod
    def from_lengths(cls, values: Tensor | Ragged, lengths: Indices) -> Ragged:
        """Cut `values` into consecutive rows of these lengths."""
        lengths = as_indices("lengths", lengths)
        check_tensor("lengths", lengths, (None,), torch.int64, lengths.device)
        offsets = pad(lengths.cumsum(0), (1, 0))
        if not host_can_read(lengths):
            return cls(values, offsets)
        check_lengths(lengths, len(values))
        if offsets[-1] != len(values):
            raise ValueError(f"lengths sum to {int(offsets[-1])}, but values has {len(values)}")
        return cls(values, offsets, _longest(lengths))

    @classmethod
    def from_padded(cls, x: Tensor, lengths: Indices) -> Ragged:
        """The first `lengths[r]` entries of each row of `x`, which is `[rows, steps, ...]`."""
        if x.dim() < 2:
            raise ValueError(f"x must have shape [rows, steps, ...], got {list(x.shape)}")
        check_storage("x", x)
        lengths = as_indices("lengths", lengths)
        check_tensor("lengths", lengths, x.shape[:1], torch.int64, lengths.device)
        if not torch.compiler.is_compiling():
            check_lengths(lengths, x.shape[1])
        real = torch.arange(x.shape[1], device=lengths.device) < lengths[:, None]
        tokens = move(real.flatten().nonzero()[:, 0], x.device)
        return cls.from_lengths(x.flatten(0, 1).index_select(0, tokens), lengths)

    @classmethod
    def from_list(cls, tensors: Sequence[Any]) -> Ragged:
        """One row for each tensor. A list of lists of tensors gives a nested `Ragged`."""
        if len(tensors) == 0:
            raise ValueError("from_list needs at least one tensor, to know the dtype and shape")
        lengths = [len(row) for row in tensors]
        if isinstance(tensors[0], Tensor):
            if any_freed(tensors):
                check_storages({f"tensors[{i}]": row for i, row in enumerate(tensors)})
            return cls.from_lengths(torch.cat(list(tensors)), lengths)
        return cls.from_lengths(cls.from_list([row for rows in tensors for row in rows]), lengths)

    @classmethod
    def from_packed(cls, packed: PackedSequence) -> Ragged:
        """The sequences of `packed`, in their original order."""
        steps = cls.from_lengths(packed.data, packed.batch_sizes)
        step, rank = steps.coordinates()
        row = rank
        if packed.sorted_indices is not None:
            check_storage("sorted_indices", packed.sorted_indices)
            row = _for_backward(packed.sorted_indices, packed.data)[rank]
        offsets = pad(row.bincount().cumsum(0), (1, 0))
        values = torch.empty_like(packed.data).index_copy(0, offsets[row] + step, packed.data)
        return cls(values, offsets, len(steps))

    @classmethod
    def from_nested(cls, nested: Tensor) -> Ragged:
        """The rows of a jagged nested tensor."""
        if nested.layout != torch.jagged:
            raise TypeError(f"nested must have layout torch.jagged, got {nested.layout}")
        jagged: Any = nested
        if jagged.lengths() is not None or isinstance(nested.shape[1], int):
            return cls.from_list(nested.unbind())  # Its rows do not lie end to end.
        return cls(jagged.values(), jagged.offsets())

    @property
    def lengths(self) -> Tensor:
        check_storage("offsets", self.offsets)
        return self.offsets.diff()

    @property
    def max_length(self) -> int:
        """A bound on the length of a row. If none is known, the offsets are read, once."""
        if self.known_max_length is None:
            self.known_max_length = _longest(self.lengths)
        return self.known_max_length

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def innermost(self) -> Ragged:
        """The level whose values are a tensor."""
        return self.values.innermost if isinstance(self.values, Ragged) else self

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, offsets={self.offsets!r})"

    def with_values(self, values: Tensor) -> Ragged:
        """The same rows, at every level, over other tokens."""
        if isinstance(self.values, Ragged):
            return Ragged(self.values.with_values(values), self.offsets, self.known_max_length)
        shape = values.shape
        if not shape or shape[0] != self.values.shape[0]:
            wanted = (self.values.shape[0], *shape[1:])
            check_tensor("values", values, wanted, values.dtype, values.device)
        if not isinstance(values, Tensor) or values.device != self.offsets.device or not shape:
            return Ragged(values, self.offsets, self.known_max_length)
        ragged = object.__new__(Ragged)  # Every op ends here, and these offsets need no checks.
        ragged._fill(values, self.offsets, self.known_max_length)
        return ragged

    def to(self, *args: Any, **kwargs: Any) -> Ragged:
        """As `Tensor.to`. The offsets follow the values' device."""
        check_storage("values", self.values)
        return Ragged(self.values.to(*args, **kwargs), self.offsets, self.known_max_length)

    def pin_memory(self) -> Ragged:
        """With pinned values, for `DataLoader(pin_memory=True)`."""
        check_storage("values", self.values)
        return Ragged(self.values.pin_memory(), self.offsets, self.known_max_length)

    def coordinates(self) -> tuple[Tensor, Tensor]:
        """For each of the values, its row and its position in that row."""
        self._check()
        offsets = _for_backward(self.offsets, self.innermost.values)
        row = row_of_each(offsets, len(self.values))
        return row, torch.arange(len(self.values), device=self.device) - offsets[row]

    def to_padded(self, padding_value: float = 0) -> Tensor:
        """`[rows, max_length, ...]`, with one more axis for each level of nesting."""
        values = self.values
        if isinstance(values, Ragged):
            values = values.to_padded(padding_value)
        where = self.coordinates()
        padded = values.new_full((len(self), self.max_length, *values.shape[1:]), padding_value)
        return padded.index_put_(where, values)

    def to_list(self) -> list[Any]:
        """The rows as views, in lists nested as this is."""
        self._check()
        if isinstance(self.values, Tensor):
            return list(self.values.split(self.lengths.tolist()))
        rows, offsets = self.values.to_list(), self.offsets.tolist()
        return [rows[offsets[i] : offsets[i + 1]] for i in range(len(self))]

    def to_packed(self) -> PackedSequence:
        """The rows as a `PackedSequence`, which cannot hold an empty one."""
        values = self._flat_values("PackedSequence")
        row, step = self.coordinates()
        if at := first_true(self.lengths == 0):
            raise ValueError(f"row {at[0]} is empty, which a PackedSequence cannot hold")
        order = self.lengths.argsort(descending=True, stable=True)
        rank, batch_sizes = order.argsort(), step.bincount()
        starts = batch_sizes.cumsum(0) - batch_sizes
        data = torch.empty_like(values).index_copy(0, starts[step] + rank[row], values)
        return PackedSequence(data, batch_sizes.cpu(), order, rank)

    def to_nested(self) -> Tensor:
        """The rows as a jagged nested tensor that shares the values."""
        values = self._flat_values("jagged tensor")
        self._check()
        return torch.nested.nested_tensor_from_jagged(
            values, self.offsets, max_seqlen=self.known_max_length
        )

    def _flat_values(self, target: str) -> Tensor:
        if isinstance(self.values, Ragged):
            raise ValueError(f"a {target} has one level of rows, but this Ragged is nested")
        return self.values

    def _check(self) -> None:
        check_storages({"values": self.values, "offsets": self.offsets})
        if host_can_read(self.offsets):
            check_offsets("offsets", self.offsets, len(self.values), self.known_max_length)
        else:
            lengths = self.lengths
            valid = (self.offsets[0] == 0) & (self.offsets[-1] == len(self.values))
            assert_on_device(valid & (lengths >= 0).all(), "fastrnn: offsets are out of range")


def row_of_each(offsets: Tensor, total: int) -> Tensor:
    """The row that each of `total` values belongs to."""
    index = torch.arange(total, device=offsets.device)
    return torch.searchsorted(offsets.contiguous(), index, right=True) - 1


def _for_backward(indices: Tensor, values: Tensor) -> Tensor:
    """A compiled backward pass may derive positions from `indices` again, so it gets a copy."""
    tracked = torch.compiler.is_compiling() and torch.is_grad_enabled() and values.requires_grad
    return traced_copy(indices) if tracked else indices


def _longest(lengths: Tensor) -> int:
    return pad(lengths, (1, 0)).max().item()  # type: ignore[return-value]


def _unflatten(children: Any, _: None) -> Ragged:
    # Transforms put placeholders in the place of tensors, so nothing can be checked here.
    ragged = object.__new__(Ragged)
    ragged.values, ragged.offsets = children
    ragged.known_max_length = None
    return ragged


# The bound on the row length stays out of the tree: it would tie an exported graph to one batch.
pytree.register_pytree_node(
    Ragged,
    lambda ragged: ([ragged.values, ragged.offsets], None),
    _unflatten,
    serialized_type_name="fastrnn.Ragged",
    flatten_with_keys_fn=lambda ragged: (
        [(pytree.GetAttrKey(name), getattr(ragged, name)) for name in ("values", "offsets")],
        None,
    ),
)
