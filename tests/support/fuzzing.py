"""How the fuzz tests change an argument, and how they compare the errors that follow."""

import os

import torch

TRIALS = int(os.environ.get("FASTRNN_TEST_TRIALS", "100"))
_SHIFTS = (-(2**62), -1000, -2, -1, 1, 2, 1000, 2**32, 2**62)


def trials(backend_name):
    return TRIALS // 4 if backend_name == "emulated" else TRIALS


def error_of(function, *args):
    """The type and message of the error with which a call is refused, or None, and its results."""
    try:
        return None, function(*args)
    except (ValueError, TypeError, NotImplementedError) as error:
        return (type(error), str(error)), None


def resized(tensor, axis, size):
    """`tensor` cut or repeated along `axis`."""
    if tensor.shape[axis] == 0:
        return tensor.new_zeros(*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
    return tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])


def other_shapes(tensor):
    yield "a leading axis", tensor[None]
    yield "a trailing axis", tensor[..., None]
    if tensor.dim() > 1 and tensor.shape[0] != tensor.shape[1]:
        yield "transposed", tensor.transpose(0, 1).contiguous()
    for axis, size in enumerate(tensor.shape):
        for other in sorted({0, 1, size - 1, size + 1, 2 * size} - {-1, size}):
            yield f"axis {axis} of {other}", resized(tensor, axis, other)
        if size:
            yield f"without axis {axis}", tensor.select(axis, 0).clone()


def other_dtypes(tensor):
    """Some have the same size, which is all that a careless check would compare."""
    dtypes = (torch.float16, torch.float32, torch.float64, torch.int32, torch.int64, torch.uint8)
    for dtype in dtypes:
        if dtype != tensor.dtype:
            yield str(dtype), tensor.to(dtype)


def other_indices(tensor, draw):
    """Integers or flags with one entry changed: the first, the last, or any."""
    if tensor.is_floating_point() or tensor.numel() == 0:
        return
    for shift in _SHIFTS[:2] if tensor.dtype == torch.bool else _SHIFTS:
        flat = tensor.flatten().clone()
        at = draw.choice([0, len(flat) - 1, draw.randrange(len(flat))])
        flat[at] = ~flat[at] if tensor.dtype == torch.bool else flat[at] + shift
        yield f"entry {at} is {flat[at]}", flat.view(tensor.shape)


def other_layouts(tensor):
    """The same values in other memory."""
    yield "unaligned", torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    for axis in range(tensor.dim()):
        yield f"gaps on axis {axis}", torch.stack([tensor, tensor], axis + 1).select(axis + 1, 1)
        if axis:
            yield f"axis {axis} first", tensor.transpose(0, axis).contiguous().transpose(0, axis)
