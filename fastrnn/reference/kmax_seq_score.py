"""The k best scores of each row, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def kmax_seq_score(scores: Tensor, offsets: Tensor, k: int) -> tuple[Tensor, Tensor]:
    tokens = scores.shape[0]
    # One zero and one NaN, since some sorts tell their signs apart.
    keys = torch.where(scores.isnan(), torch.nan, scores.detach() + 0.0)
    by_score = keys.argsort(descending=True, stable=True)
    row = torch.searchsorted(offsets.contiguous(), by_score.contiguous(), right=True)
    order = by_score.gather(0, row.argsort(stable=True))

    # Spare slots read an extra token that scores -inf.
    place = offsets[:-1, None] + torch.arange(k, device=scores.device)
    real = place < offsets[1:, None]
    token = torch.where(real, pad(order, (0, 1))[place * real], tokens)
    values = pad(scores, (0, 1), value=-torch.inf)[token]
    return values, torch.where(real, token - offsets[:-1, None], -1)


def kmax_seq_score_backward(
    grad_values: Tensor, indices: Tensor, offsets: Tensor, tokens: int
) -> tuple[Tensor]:
    token = torch.where(indices == -1, tokens, offsets[:-1, None] + indices)
    flat = grad_values.reshape(token.numel())  # A vectorised Jacobian cannot batch `flatten`.
    grad = flat.new_zeros(tokens + 1).scatter_add(0, token.flatten(), flat)
    return (grad[:tokens],)
