"""Refuses tensors whose memory is gone.

FSDP and offloading libraries free a tensor by resizing its storage, which leaves its shape as it
was. Our kernels would crash on it, and so would torch's own copies and casts. So every tensor is
checked before anything reads it.
"""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastrnn._torch_internals import is_zero_tensor

_PLAIN = (Tensor, torch.nn.Parameter)


def any_freed(tensors: Iterable[Any]) -> bool:
    """Whether a tensor reaches past the end of its storage. Other objects are passed over."""
    if is_dynamo_compiling():
        return False
    for tensor in tensors:
        if type(tensor) in _PLAIN:
            try:  # The usual case, in the fewest calls.
                spare = tensor.untyped_storage().nbytes() - tensor.nbytes
                first = tensor.storage_offset()
                if spare >= (first and first * tensor.itemsize) and tensor.is_contiguous():
                    continue
            except RuntimeError:  # It has no storage of its own.
                pass
        elif tensor is None:
            continue
        if (span := _span(tensor)) and span[0].nbytes() < span[1]:
            return True
    return False


def check_storage(name: str, tensor: object) -> None:
    if any_freed((tensor,)) and (span := _span(tensor)):
        _check_span(name, *span)


def check_storages(tensors: Mapping[str, object]) -> None:
    for name, tensor in tensors.items():
        check_storage(name, tensor)


def check_storages_in_backward(results: Iterable[Any], inputs: Mapping[str, object]) -> None:
    """For results that torch's own ops made: check `inputs` again as their backward pass starts."""
    spans = [
        (name, weakref.ref(span[0]), span[1])
        for name, tensor in inputs.items()
        if (span := _span(tensor))
    ]

    def check(_: object) -> None:
        for name, alive, needed in spans:
            if (storage := alive()) is not None:
                _check_span(name, storage, needed)

    for result in results:
        if result is not None and result.grad_fn is not None:
            # Unlike a tensor's hook, this runs after the one in which FSDP restores its weights.
            result.grad_fn.register_prehook(check)


def _span(tensor: object) -> tuple[torch.UntypedStorage, int] | None:
    """The storage, and how many of its bytes the tensor needs. None if it reads no memory."""
    if not isinstance(tensor, Tensor):
        return None
    plain = type(tensor) is torch.nn.Parameter and (tensor.is_cpu or tensor.is_cuda)
    if plain and tensor.layout == torch.strided and tensor.is_contiguous() and tensor.nbytes:
        first = int(tensor.storage_offset()) * tensor.itemsize
        return tensor.untyped_storage(), first + tensor.nbytes  # The usual case, in few calls.
    tensor = torch.func.debug_unwrap(tensor)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None  # Fake, or it hands the op the tensors that it wraps.
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.is_nested or is_zero_tensor(tensor):
        return None
    try:
        storage = tensor.untyped_storage()
    except RuntimeError:  # Sparse, or a wrapper.
        return None
    last = int(tensor.storage_offset())
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if size == 0:
            return None
        last += (size - 1) * stride
    return storage, (last + 1) * tensor.itemsize


def _check_span(name: str, storage: torch.UntypedStorage, needed: int) -> None:
    if storage.nbytes() < needed:
        raise RuntimeError(
            f"the storage of {name} was freed or shrunk: it has {storage.nbytes()} bytes, and the "
            f"tensor needs {needed}. FSDP frees a module's weights outside that module's own call"
        )
