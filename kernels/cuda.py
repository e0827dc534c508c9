"""Calls from Python into the CUDA extension. The device that they name must be the current one."""

from typing import Any

import torch
from torch import Tensor

from fastrnn._backend import KERNEL_DTYPES
from fastrnn._backend import cuda_extension as extension
from fastrnn._torch_internals import current_stream


def on_stream(params: dict[str, Any], device: torch.device, blas: bool = False) -> dict[str, Any]:
    """`params`, with `device`'s current stream added, and with `blas` its cuBLAS handle."""
    index, stream, handle = device.index, 0, 0
    if device.type == "cuda":
        index = torch.cuda.current_device() if index is None else index
        # What Triton calls too: `torch.cuda.current_stream` takes several microseconds.
        stream = current_stream(index)  # type: ignore[misc]
        handle = torch.cuda.current_blas_handle() if blas else 0
    params.update(device=index, stream=stream, blas=handle)
    return params


def launch(name: str, device: torch.device, /, **params: Any) -> int:
    """Call the extension's kernel `name` on `device`'s current stream."""
    return getattr(extension(), name)(on_stream(params, device))


def matmul(a: Tensor, b: Tensor, out: Tensor, tf32: bool, add: bool = False) -> None:
    """`out = a @ b`, or `+=`, for what `torch.mm` cannot do: TF32 for one call alone.

    `out` is contiguous, in the operands' dtype or float32. Its spare rows are left as they are.
    """

    def operand(x: Tensor) -> tuple[Tensor, int, bool]:
        if x.stride(1) == 1 and x.stride(0) >= x.shape[1]:
            return x, x.stride(0), False
        if x.stride(0) == 1 and x.stride(1) >= len(x):
            return x, x.stride(1), True
        return x.contiguous(), x.shape[1], False

    params: dict[str, Any] = {
        "m": len(a),
        "k": len(b),
        "n": b.shape[1],
        "a": operand(a),
        "b": operand(b),
    }
    params.update(c=out, c_stride=out.shape[1], tf32=tf32, add=add)
    params.update(input=KERNEL_DTYPES[a.dtype], output=KERNEL_DTYPES[out.dtype])
    extension().matmul(on_stream(params, a.device, blas=True))
