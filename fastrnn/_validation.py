"""Argument checks that several ops share. Each error names the argument and what was received."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from fastrnn._saved_indices import mark_if_converted, traced_copy
from fastrnn._storage import check_storage
from fastrnn._torch_internals import break_graph, is_subclass_like

Indices = Tensor | Sequence[Any]


def as_indices(name: str, value: Indices) -> Tensor:
    """An integer tensor or a (nested) list of integers as an int64 tensor, on its own device."""
    if isinstance(value, Tensor):
        check_storage(name, value)
    else:
        if torch.compiler.is_dynamo_compiling() and _changes_between_calls(value):
            break_graph(f"fastrnn: pass {name} as a tensor; a list is compiled anew for each batch")
        try:
            value = torch.as_tensor(value, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a tensor or a list of integers: {error}") from None
        if value.numel() == 0:
            return value.long()
    if value.dtype == torch.int64:
        return value
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, got {value.dtype}")
    return value.long()


def _changes_between_calls(value: object) -> bool:
    """Whether Dynamo takes an integer in this (nested) list for a variable."""
    if isinstance(value, (list, tuple)):
        return any(_changes_between_calls(item) for item in value)
    return isinstance(value, int) and not torch.fx.experimental.symbolic_shapes.has_static_value(
        value
    )


def indices_on(
    name: str, value: Indices, device: torch.device, check: Callable[[Tensor], None] | None = None
) -> Tensor:
    """An op's argument as an int64 tensor on `device`. `check` sees it if it leaves the host."""
    if type(value) is Tensor and value.dtype == torch.int64 and value.device == device:
        return value
    tensor = as_indices(name, value)
    if tensor.device != device:
        if check and host_can_read(tensor):
            check(tensor)
        tensor = move(tensor, device)
    return mark_if_converted(tensor, value)


def as_lengths(lengths: Indices, limit: int, device: torch.device) -> Tensor:
    if type(lengths) is Tensor and lengths.dtype == torch.int64 and lengths.device == device:
        return lengths
    return indices_on("lengths", lengths, device, partial(check_lengths, limit=limit))


def host_can_read(tensor: Tensor) -> bool:
    """Whether reading the values costs no wait for a device and breaks no graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and not is_subclass_like(tensor)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to `device`. From the host that waits for nothing, and `tensor` is free at once."""
    if tensor.is_cpu and device.type != "cpu":
        # A GPU reads pinned memory later, when the caller may have refilled it. A copy is pageable.
        if torch.compiler.is_compiling():
            tensor = tensor if tensor.requires_grad else traced_copy(tensor)
        elif tensor.is_pinned():
            tensor = tensor.clone()
    return tensor.to(device, non_blocking=tensor.is_cpu)


def check_range(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")


def check_count(name: str, value: int, least: int, most: int) -> None:
    integer = isinstance(value, (int, Integral, torch.SymInt)) and not isinstance(value, bool)
    if not integer and not torch.jit.is_tracing():  # In a trace, a size is a tensor.
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    check_range(name, value, least, most)


def check_number(name: str, value: float, least: float, most: float) -> None:
    if isinstance(value, bool) or not isinstance(
        value, (float, int, Real, torch.SymFloat, torch.SymInt)
    ):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    check_range(name, value, least, most)


def check_flag(name: str, value: object) -> None:
    if value not in (False, True):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_floating(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        advice = ""
        if isinstance(value, torch.fx.Proxy):
            advice = "; under torch.fx, call fastrnn's functions from one marked with torch.fx.wrap"
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}{advice}")
    if not value.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {value.dtype}")


def check_tensor(
    name: str,
    tensor: Tensor | None,
    shape: Sequence[int | None],
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Unless it is None, `tensor` must be as described. A size of None allows any."""
    if tensor is None:
        return
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype}, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")
    actual = tensor.shape
    if actual == shape:
        return
    if len(actual) == len(shape):
        for size, wanted in zip(actual, shape):  # noqa: B905 (strict=True triples the cost)
            if wanted is not None and size != wanted:
                break
        else:
            return
    expected = ", ".join("*" if size is None else str(size) for size in shape)
    raise ValueError(f"{name} must have shape [{expected}], got {list(actual)}")


def check_offsets_shape(name: str, offsets: Tensor, device: torch.device) -> None:
    if offsets.dtype != torch.int64 or offsets.device != device or offsets.dim() != 1:
        check_tensor(name, offsets, (None,), torch.int64, device)
    if offsets.numel() == 0:
        raise ValueError(f"{name} must have one entry more than there are rows, got none")


def first_true(mask: Tensor) -> tuple[int, ...] | None:
    """The position of the first True, if there is one."""
    # Under vmap, only the tensor beneath can be asked.
    if mask.is_meta or not torch.func.debug_unwrap(mask).any():
        return None
    return tuple(mask.nonzero()[0].tolist())


def check_lengths(lengths: Tensor, limit: int, name: str = "lengths") -> None:
    if at := first_true((lengths < 0) | (lengths > limit)):
        raise ValueError(f"{name}{list(at)} is {int(lengths[at])}, outside 0 to {limit}")


def check_offsets(name: str, offsets: Tensor, total: int, max_length: int | None = None) -> None:
    """Offsets must rise from 0 to `total`, in steps of at most `max_length`."""
    if first_true(offsets[:1] != 0):
        raise ValueError(f"{name}[0] is {int(offsets[0])}, but offsets start at 0")
    if at := first_true(offsets[1:] < offsets[:-1]):
        row = at[0]
        raise ValueError(
            f"{name}[{row + 1}] is {int(offsets[row + 1])}, below the {int(offsets[row])} before "
            f"it, which gives row {row} a negative length"
        )
    if first_true(offsets[-1:] != total):
        raise ValueError(
            f"{name}[{len(offsets) - 1}] is {int(offsets[-1])}, but the last offset must be "
            f"{total}, the number of values"
        )
    if max_length is not None and (at := first_true(offsets.diff() > max_length)):
        raise ValueError(
            f"{name} give row {at[0]} length {int(offsets.diff()[at])}, above max_length "
            f"{max_length}"
        )
