# mypy: allow-untyped-defs, allow-incomplete-defs
"""What all Triton kernels share, so that they behave alike on a GPU and in the interpreter."""

from functools import cache
from importlib import import_module
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.errors import InterpreterError

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_OUT_OF_RANGE = tl.constexpr("fastrnn: an offset, length or index is out of range")


def _mend_interpreted_loops() -> None:
    """Triton 3.6's interpreter reads a loop's bounds by `int(array)`, which NumPy now refuses."""
    interpreter: Any = import_module("triton.runtime.interpreter")
    patch_tensor = interpreter._patch_lang_tensor

    def mended(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


if INTERPRETED.value and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9):
    _mend_interpreted_loops()


def cdiv(count: int, size: int) -> int:
    """For the host, where `triton.cdiv` takes microseconds."""
    return -(-count // size)


def launch(kernel: Any, grid: tuple[int, ...], /, *args: Any, **kwargs: Any) -> None:
    """`kernel[grid](...)` with `require_in_bounds` switched on. An empty grid launches nothing."""
    if 0 in grid:
        return
    try:
        # Triton drops assertions without `debug`, which alone would also guard every int32 sum.
        kernel[grid](*args, **kwargs, debug=True, sanitize_overflow=False, enable_fp_fusion=True)
    except InterpreterError as error:
        if _OUT_OF_RANGE.value in str(error):
            raise IndexError(_OUT_OF_RANGE.value) from None
        raise


@triton.jit
def require_in_bounds(in_bounds):
    """A device assertion, or an IndexError when interpreted. Clamp or mask the access as well."""
    if INTERPRETED:
        assert tl.min(in_bounds.to(tl.int32)) == 1, _OUT_OF_RANGE.value
    else:
        tl.device_assert(in_bounds, _OUT_OF_RANGE)


def matmul_precision(dtype: torch.dtype) -> str:
    """The PRECISION of `dot` that torch's switch for matmuls asks for."""
    tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if tf32 else "ieee"


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    """`total + a @ b` in float32. `total` may be None. PRECISION is "ieee" or "tf32"."""
    if INTERPRETED:  # It would multiply the bits of bfloat16 as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
        if PRECISION == "tf32":  # It would also keep the 13 bits that tensor cores drop.
            a = (a.to(tl.int32, bitcast=True) >> 13 << 13).to(tl.float32, bitcast=True)
            b = (b.to(tl.int32, bitcast=True) >> 13 << 13).to(tl.float32, bitcast=True)
    return tl.dot(a, b, total, input_precision=PRECISION)


@cache
def _null(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def or_null(tensor: Tensor | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An optional argument, for `given`. Passing None would compile the kernel once more."""
    return _null(dtype, device) if tensor is None else tensor


@triton.jit
def given(pointer):
    return scalar_mask(pointer.to(tl.int64) != 0)


@triton.jit
def scalar_mask(condition):
    """A scalar comparison, fit to be broadcast into the mask of a load or a store."""
    if INTERPRETED:  # It would broadcast in the operands' dtype, which it refuses as a mask.
        condition = tl.where(condition, True, False)
    return condition
