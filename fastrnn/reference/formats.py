"""The formats of a frozen weight: how it is packed, and how a row that meets it is rounded.

A frozen matmul is `linear(round_rows(x, format), unpack(packed))`, summed in float32.

A weight [G * H, K] is packed as [strips, lines, 16, entries], whatever the processor. A strip is 16
units of one gate, and the strips cycle through the G gates. A line holds 32 bits of each unit: the
next 1, 2 or 4 entries along K. An int8 strip opens with two more lines, which hold each unit's sum
as an int32 and its scale as a float32. Packed tensors have the integer dtype of their format's
width, so that casting a model leaves them alone.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

STRIP = 16
# Each format, and the dtype of a tensor that is packed in it.
STORAGE = {torch.float32: torch.int32, torch.bfloat16: torch.int16, torch.int8: torch.int8}
FORMATS = {storage: format for format, storage in STORAGE.items()}
DEEPEST_INT8 = 1 << 17  # Up to this K, a sum of int8 products fits in 32 bits.

_TINY = 2.0**-100


def packed_shape(format: torch.dtype, shape: tuple[int, int], gates: int = 1) -> tuple[int, ...]:
    entries, header = 4 // format.itemsize, 2 if format == torch.int8 else 0
    strips = gates * -(-(shape[0] // gates) // STRIP)
    return strips, header + -(-shape[1] // entries), STRIP, entries


def pack(weight: Tensor, format: torch.dtype, gates: int = 1) -> Tensor:
    """In int8 each row of `weight` gets a scale of its own."""
    rows = weight.detach().float().unflatten(0, (gates, -1))
    rows = pad(rows, (0, -rows.shape[2] % (4 // format.itemsize), 0, -rows.shape[1] % STRIP))
    if format == torch.int8:
        steps, scales = _in_steps(rows)
        whole = steps.round()
        sums = whole.sum(2, keepdim=True, dtype=torch.int32)
        rows = torch.cat([sums.view(format), scales.view(format), whole.to(format)], 2)
    words = rows.to(format).view(STORAGE[format])
    words = words.reshape(gates, rows.shape[1] // STRIP, STRIP, -1, 4 // format.itemsize)
    return words.permute(1, 0, 3, 2, 4).contiguous().flatten(0, 1)


def unpack(packed: Tensor, shape: tuple[int, int], gates: int = 1) -> Tensor:
    """The weight that `packed` stands for, as a new float32 tensor."""
    format = FORMATS[packed.dtype]
    if format == torch.int8:
        values = packed[:, 2:] * packed[:, 1:2].clone().view(torch.float32)
    else:
        values = packed.view(format)
    rows = values.unflatten(0, (-1, gates)).permute(1, 0, 3, 2, 4)
    rows = rows.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    return rows.flatten(3).flatten(1, 2)[:, : shape[0] // gates, : shape[1]].reshape(shape)


def _in_steps(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row scaled to lie from -127 to 127, and the size of its step."""
    peaks = rows.abs().amax(-1, keepdim=True).clamp(min=_TINY)
    top = torch.full_like(peaks, 127)
    return rows * (top / peaks), peaks / top


def round_rows(x: Tensor, format: torch.dtype, raw: bool = False) -> Tensor:
    """Each row of `x` as it enters a matmul by a weight in `format`, whatever the other rows.

    In int8 a row has its own scale. If its peak is over 12 times the mean magnitude of its nonzero
    entries, and over 1 unless it is `raw` input, what rounding lost is added as a second int8 term.
    NaN or infinity makes the whole row NaN.
    """
    if format != torch.int8:
        return x.to(format).to(x.dtype)
    rows = x.float()
    steps, scales = _in_steps(rows)
    whole, peaks = steps.round(), rows.abs().amax(-1, keepdim=True)
    uneven = whole.abs().sum(-1, keepdim=True) * 12 < 127 * (rows != 0).sum(-1, keepdim=True)
    wide = uneven & (peaks > (0 if raw else 1))
    second = ((steps - whole) * 254).round() / 254
    return ((whole + second * wide) * scales).to(x.dtype)


def holds_in_int8(weight: Tensor, bounded_input: bool) -> bool:
    """Whether int8 keeps what matters of `weight`, judged without data.

    A row's step is 1/127 of its peak, so an outlier erases the row's typical weights. And unless
    the input is within [-1, 1], any column may meet huge values, however small its weights are.
    """
    if weight.shape[1] > DEEPEST_INT8:
        return False
    if weight.is_meta:
        return True
    rows = weight.detach().float()
    if not rows.isfinite().all():
        return False
    sizes = rows.abs()
    # A pruned weight is exact. A dead row's weights do not matter, so the median row's stand in.
    typical = sizes.where(sizes > 0, torch.nan).nanmedian(1).values
    spread = (sizes.amax(1) / typical.fmax(typical.nanmedian())).nan_to_num(0)
    if bounded_input:
        return bool(spread.max() <= 127 and spread.mean() <= 16)
    steps, scales = _in_steps(rows)
    errors = (steps.round() * scales - rows).norm(dim=0)
    # A column of zeros fails too: what meets it could be large enough to erase the other inputs.
    even_columns = (errors < 0.04 * rows.norm(dim=0)).all()
    return bool(spread.max() <= 64 and spread.mean() <= 16 and even_columns)
