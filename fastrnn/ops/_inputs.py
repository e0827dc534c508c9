"""Reading and checking the arguments that ops share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastrnn import _backend
from fastrnn._saved_indices import mark_private
from fastrnn._storage import check_storage, check_storages
from fastrnn._torch_internals import assert_on_device
from fastrnn._validation import (
    check_floating,
    check_tensor,
    first_true,
    host_can_read,
    indices_on,
    move,
)
from fastrnn.ragged import Ragged


def levels(name: str, x: Ragged) -> tuple[Tensor, Tensor, Tensor | None]:
    """The values, the offsets of the rows, and those of the examples if `x` is nested."""
    check_ragged(name, x)
    inner = x.values
    if not isinstance(inner, Ragged):
        return inner, x.offsets, None
    if isinstance(inner.values, Ragged):
        raise ValueError(f"{name} must have one or two levels of rows, got more")
    return inner.values, inner.offsets, x.offsets


def check_ragged(name: str, x: object) -> None:
    if not isinstance(x, Ragged):
        raise TypeError(f"{name} must be a Ragged, got {type(x).__name__}")


def unpack(name: str, x: Tensor | Ragged) -> tuple[Tensor, Tensor | None]:
    if not isinstance(x, Ragged):
        check_floating(name, x)
        return x, None
    if isinstance(x.values, Ragged):
        raise ValueError(f"{name} must have one level of rows; pass {name}.innermost")
    check_floating(name, x.values)
    return x.values, x.offsets


def step_bound(rows: Ragged) -> int | None:
    """The bound on a row's length. A GPU needs one, so it is read here, once for both passes."""
    unknown = rows.known_max_length is None
    if unknown and _backend.on_gpu(rows.values) and not torch.compiler.is_compiling():
        return rows.max_length
    return rows.known_max_length


def check_same_rows(
    key_offsets: Tensor | None,
    value_offsets: Tensor | None,
    names: tuple[str, str] = ("key", "value"),
) -> None:
    key, value = names
    if key_offsets is None or value_offsets is None:
        raise TypeError(f"{key} and {value} must both be tensors or both be Ragged")
    check_same_indices("offsets", key_offsets, value_offsets, names)


def check_same_indices(field: str, wanted: Tensor, given: Tensor, owners: tuple[str, str]) -> None:
    """Two arguments must hold the same `field`. A GPU compares them without waiting."""
    if given is wanted:
        return
    model, name = f"{owners[0]}.{field}", f"{owners[1]}.{field}"
    check_storages({model: wanted, name: given})
    given = indices_on(name, given, wanted.device)
    check_tensor(name, given, wanted.shape, torch.int64, wanted.device)
    if not host_can_read(wanted):
        assert_on_device((wanted == given).all(), f"fastrnn: {name} differ from {model}")
    elif not torch.equal(wanted, given):
        (at,) = first_true(wanted != given) or (0,)
        raise ValueError(
            f"{name}[{at}] is {int(given[at])}, but {model}[{at}] is {int(wanted[at])}"
        )


def refuse_padding(name: str, lengths: object, padding_mask: object) -> None:
    if lengths is not None or padding_mask is not None:
        raise ValueError(f"lengths and padding_mask must be None when {name} is Ragged")


def mask_on(name: str, mask: Tensor, device: torch.device) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(mask).__name__}")
    if mask.device == device:
        return mask
    check_storage(name, mask)
    return mark_private(move(mask, device))


def as_scores(name: str, values: Tensor) -> Tensor:
    """Floating-point `[tokens]` or `[tokens, 1]` as `[tokens]`."""
    check_floating(name, values)
    if values.dim() == 1:
        return values
    if values.shape[1:] != (1,):
        raise ValueError(
            f"{name} must have shape [tokens] or [tokens, 1], got {list(values.shape)}"
        )
    return values.squeeze(1)


def check_reduction(reduction: str) -> None:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f'reduction must be "none", "sum" or "mean", got {reduction!r}')


def check_needs(leaves: Sequence[object], needs: Sequence[bool]) -> None:
    if len(needs) != len(leaves) or any(
        needed and leaf is None for needed, leaf in zip(needs, leaves, strict=True)
    ):
        raise ValueError(f"needs must mark some of the {len(leaves)} differentiable tensors given")


def known(size: int) -> int | None:
    """`size`, unless it is symbolic. Then it may depend on data, and is checked at run time."""
    return size if isinstance(size, int) else None


def check_size(name: str, size: int) -> None:
    if isinstance(size, int) and size < 0:
        raise ValueError(f"{name} must not be negative, got {size}")


def check_positions(
    name: str, positions: Tensor, counts: Tensor, unit: str, read: Tensor | bool = True
) -> None:
    """Where it is read, `positions[r]` must hold -1 or numbers below `counts[r]`.

    `unit` words a count, as in "row {} has {} tokens".
    """
    if at := first_true(((positions < -1) | (positions >= counts[:, None])) & read):
        reason = unit.format(at[0], int(counts[at[0]]))
        if positions[at] < -1:
            reason = "the only negative value allowed is -1"
        raise ValueError(f"{name}{list(at)} is {int(positions[at])}, but {reason}")
