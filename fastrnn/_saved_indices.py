"""Private copies of the lengths, offsets, indices and masks that a backward pass reads.

Callers refill such tensors for the next batch, often through NumPy or `.data`, where autograd sees
no change. So a backward pass reads only those that no caller can reach. One that we made ourselves
is marked, and is not copied again.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastrnn import _backend
from fastrnn._native_op import NativeOp
from fastrnn._storage import check_storage
from fastrnn._torch_internals import (
    FunctionalTensor,
    add_to_each,
    base_of,
    constant_when_compiled,
    transforms_active,
)

_INDEX_DTYPES = (torch.int64, torch.bool)
_MARK = "_fastrnn_private"

# The compiler would drop a `clone`, or repeat it in the backward pass from the caller's tensor. It
# cannot see into this op. No exported program holds it, so it stays out of the public namespace.
_library = torch.library.Library("fastrnn_private", "DEF")
_SCHEMA = "copy(Tensor tensor) -> Tensor"
_library.define(_SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
_library.impl("copy", lambda tensor: tensor.clone(), "CompositeExplicitAutograd")
_library.impl("copy", torch.library.fallthrough_kernel, "Autograd")


def _explain(tensor: Tensor) -> NoReturn:
    check_storage("an index tensor", tensor)
    raise TypeError(f"expected indices or a mask, got {tensor.dtype}")


NativeOp(_SCHEMA, _explain).register("fastrnn_private", "copy")
_opaque_copy = torch.ops.fastrnn_private.copy.default
torch.library.register_vmap(
    _opaque_copy, lambda _, dims, tensor: (_opaque_copy(tensor), dims[0]), lib=_library
)

# A quicker `private_indices` for plain tensors. It declines large indices, and those on a GPU.
copy_small_indices = NativeOp("copy_small_indices(Tensor?[] tensors) -> Tensor?[]").call


def mark_private(tensor: Tensor) -> Tensor:
    """Records that `tensor` is new, and will never be handed to a caller."""
    if not is_compiling():
        tensor.__dict__[_MARK] = True
    return tensor


def mark_if_converted(tensor: Tensor, given: object) -> Tensor:
    """Marks `tensor` if making it from `given` took a copy: from a list, dtype or device."""
    copied = isinstance(given, (Tensor, list, tuple)) or (
        isinstance(given, np.ndarray) and not tensor.is_cpu
    )
    return mark_private(tensor) if copied and tensor is not given else tensor


def private_indices(items: Sequence[Any]) -> list[Any]:
    """`items`, with a private copy of each integer or boolean tensor that is not private yet."""
    found, compiling, together = list(items), is_compiling(), []
    for i, item in enumerate(items):
        if item is None or not isinstance(item, Tensor) or item.dtype not in _INDEX_DTYPES:
            continue
        if compiling or type(item) is FunctionalTensor:
            found[i] = traced_copy(item)
        elif _MARK not in base_of(item).__dict__:
            if _backend.on_gpu(item) and item.dtype == torch.int64:
                together.append(i)
            else:
                found[i] = item.clone()
    if together:
        for i, copy in zip(together, _copies([items[i] for i in together]), strict=True):
            found[i] = copy
    return found


def _copies(tensors: list[Tensor]) -> Sequence[Tensor]:
    """Of int64 tensors on a GPU, in one launch."""
    if len(tensors) == 1 or transforms_active():
        return [tensor.clone() for tensor in tensors]
    return add_to_each(tensors, 0)


def traced_copy(tensor: Tensor) -> Tensor:
    """A copy that a compiled graph really makes."""
    return tensor.clone() if _exporting() else _opaque_copy(tensor)


@constant_when_compiled  # If Dynamo traced it, torch 2.11 would answer True under `torch.compile`.
def _exporting() -> bool:
    return torch.compiler.is_exporting()
