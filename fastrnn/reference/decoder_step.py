"""One step of the attentional decoder, for the hypotheses of a beam search."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad


class Weights(NamedTuple):
    embedding: Tensor  # [V, E]
    weight_ih: Tensor  # [4H, E + H]
    weight_hh: Tensor  # [4H, H]
    bias_ih: Tensor  # [4H]
    bias_hh: Tensor  # [4H]
    weight_combine: Tensor  # [H, H]
    weight_vocab: Tensor  # [V, H]


def slots_and_offsets(used: Tensor) -> tuple[Tensor, Tensor]:
    """The flat indices of the slots that `used`, `[B, K]`, marks, and their B + 1 offsets."""
    return used.flatten().nonzero()[:, 0], pad(used.sum(1).cumsum(0), (1, 0))


def decode_rows(
    weights: Weights, state: Tensor, tokens: Tensor, attend: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """(logits, the next state). A row of `state` is its o, h and c. `attend` gives h's context."""
    embedding, *cell, weight_combine, weight_vocab = weights
    output, h, c = state.unbind(1)
    h, c = torch.lstm_cell(torch.cat([embedding[tokens], output], 1), [h, c], *cell)
    output = attend(h).addmm(h, weight_combine.T).tanh()
    return linear(output, weight_vocab), torch.stack([output, h, c], 1)
