"""One step of the attentional decoder, for the hypotheses of a beam search."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from fastrnn.reference.cells import LSTM
from fastrnn.reference.formats import FORMATS, round_rows, unpack


class Weights(NamedTuple):
    embedding: Tensor  # [V, E]
    weight_ih: Tensor  # [4H, E + H]
    weight_hh: Tensor  # [4H, H]
    bias_ih: Tensor  # [4H]
    bias_hh: Tensor  # [4H]
    weight_combine: Tensor  # [H, H]
    weight_vocab: Tensor  # [V, H]


class FrozenWeights(NamedTuple):
    embedding: Tensor
    bias_ih: Tensor
    bias_hh: Tensor
    weight_combine: Tensor
    # The columns of weight_ih for the embedding and those for o, weight_hh, and weight_vocab.
    packed: list[Tensor]


def slots_and_offsets(used: Tensor) -> tuple[Tensor, Tensor]:
    """The flat indices of the slots that `used`, `[B, K]`, marks, and their B + 1 offsets."""
    return used.flatten().nonzero()[:, 0], pad(used.sum(1).cumsum(0), (1, 0))


def decode_rows(
    weights: Weights | FrozenWeights,
    state: Tensor,
    tokens: Tensor,
    attend: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """(logits, the next state). A row of `state` is its o, h and c. `attend` gives h's context."""
    if isinstance(weights, FrozenWeights):
        return _decode_frozen(weights, state, tokens, attend)
    embedding, *cell, weight_combine, weight_vocab = weights
    output, h, c = state.unbind(1)
    h, c = torch.lstm_cell(torch.cat([embedding[tokens], output], 1), [h, c], *cell)
    output = attend(h).addmm(h, weight_combine.T).tanh()
    return linear(output, weight_vocab), torch.stack([output, h, c], 1)


def _decode_frozen(
    weights: FrozenWeights, state: Tensor, tokens: Tensor, attend: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    def matmul(index: int, rows: Tensor, gates: int, units: int) -> Tensor:
        packed = weights.packed[index]
        weight = unpack(packed, (gates * units, rows.shape[1]), gates)
        return linear(round_rows(rows, FORMATS[packed.dtype], raw=index == 0), weight)

    (output, h, c), hidden = state.unbind(1), state.shape[2]
    inputs = matmul(0, weights.embedding[tokens], 4, hidden) + matmul(1, output, 4, hidden)
    recurrent = matmul(2, h, 4, hidden) + weights.bias_hh
    h, c = LSTM.update(inputs + weights.bias_ih, recurrent, (h, c), None)
    output = attend(h).addmm(h, weights.weight_combine.T).tanh()
    return matmul(3, output, 1, len(weights.embedding)), torch.stack([output, h, c], 1)
