"""Calls from Python into the CUDA extension. The device that they name must be the current one."""

from functools import cache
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


@cache
def _workspace_bytes(device: torch.device) -> int:
    return launch("matmul_workspace_bytes", device)


def _operand(x: Tensor) -> tuple[Tensor, int, bool]:
    """`Operand` in csrc/cuda/runtime/gemm.h."""
    rows, columns = x.shape
    row_stride, column_stride = x.stride()
    if column_stride == 1 and row_stride >= columns:
        return x, row_stride, False
    if row_stride == 1 and column_stride >= rows:
        return x, column_stride, True
    return x.contiguous(), columns, False


class Matmul:
    """One op's matmuls on the current stream, with what `torch.mm` lacks: TF32 for them alone."""

    def __init__(self, device: torch.device, tf32: bool) -> None:
        workspace = torch.empty(_workspace_bytes(device), dtype=torch.uint8, device=device)
        self._settings = on_stream({"tf32": tf32, "workspace": workspace}, device, blas=True)

    def __call__(self, a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
        """`out = a @ b`, or `+=`.

        `out` is contiguous, in the operands' dtype or float32. Its spare rows are left as they are.
        """
        k, n = b.shape
        params = dict(self._settings, m=a.shape[0], n=n, k=k, a=_operand(a), b=_operand(b))
        params.update(c=out, c_stride=out.shape[1], add=add)
        params.update(input=KERNEL_DTYPES[a.dtype], output=KERNEL_DTYPES[out.dtype])
        extension().matmul(params)
