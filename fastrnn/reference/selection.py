"""`sub_nested_seq` and `seq_slice` in plain PyTorch.

Both name *segments*, runs of consecutive tokens, and copy them end to end. `indices` names whole
rows of each example; otherwise `starts` and `ends` name parts of each row.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastrnn.reference._precision import widened


def slots_read(*selectors: Tensor | None) -> Tensor:
    """True in each row until one of the selectors holds -1."""
    stops = torch.stack([selector == -1 for selector in selectors if selector is not None])
    return stops.any(0).cumsum(1) == 0


def selection(
    values: Tensor,
    offsets: Tensor,
    groups: Tensor | None,
    indices: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
) -> tuple[Tensor, ...]:
    """The output's values, offsets and groups; each segment's first token; and its bounds.

    Flat input counts as one example. The bounds are the shape of an empty tensor,
    `[longest row, largest example, 0]`, where the host reads them without synchronising.
    """
    read = slots_read(indices, starts, ends)
    owner, column = read.nonzero(as_tuple=True)
    segments_before = pad(read.sum(1).cumsum(0), (1, 0))
    if groups is None:
        groups = pad(offsets.new_full((1,), offsets.shape[0] - 1), (1, 0))
    if indices is not None:
        row = groups[owner] + indices[owner, column]
        sources, stops, out_groups = offsets[row], offsets[row + 1], segments_before
    else:
        sources = offsets[owner] + (0 if starts is None else starts[owner, column])
        stops = offsets[owner + 1] if ends is None else offsets[owner] + ends[owner, column] + 1
        out_groups = segments_before[groups]
    out_offsets = pad((stops - sources).cumsum(0), (1, 0))
    token = _source_tokens(sources, out_offsets)
    # Widened, so that the gradients of repeated tokens add up in float32.
    wide = values.float() if values.dtype in (torch.float16, torch.bfloat16) else values
    out = wide[token].to(values.dtype)
    longest, largest = (pad(o.diff(), (1, 0)).max().item() for o in (out_offsets, out_groups))
    return out, out_offsets, out_groups, sources, offsets.new_empty((longest, largest, 0))  # type: ignore[arg-type]


def selection_backward(
    grad_out: Tensor, sources: Tensor, out_offsets: Tensor, tokens: int
) -> tuple[Tensor]:
    wide = widened(grad_out)
    token = _source_tokens(sources, out_offsets, grad_out.shape[0])
    grad = wide.new_zeros((tokens, *wide.shape[1:])).index_put((token,), wide, accumulate=True)
    return (grad.to(grad_out.dtype),)


def _source_tokens(sources: Tensor, out_offsets: Tensor, count: int | None = None) -> Tensor:
    """For each token of the output, the token that it copies."""
    shift = (sources - out_offsets[:-1]).repeat_interleave(out_offsets.diff(), output_size=count)
    return shift + torch.arange(shift.shape[0], device=shift.device)
