"""One LSTM layer."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from fastrnn.reference._precision import widened, without_autocast


class Layer(NamedTuple):
    """The arguments of one layer with D directions and H units, over B sequences.

    The sequences lie in the rows of `x` in one of three ways:

    - padded: `x` is [T, B, I], or [B, T, I] if `batch_first`, with optional `lengths`;
    - ragged: `x` is [tokens, I], with `offsets`;
    - packed: `x` is [tokens, I], with `batch_sizes` (on the host) as in a PackedSequence.

    A `w_ih` of shape [4H, 0] says that `x` is `preprojected`: it holds the input's share of the
    gates, so I is D * 4H, and there are no biases.
    """

    x: Tensor
    h0: Tensor | None  # [D, B, H]; None is zero.
    c0: Tensor | None
    peepholes: Tensor | None  # [D, 3, H], for the input, forget and output gates.
    weights: list[Tensor]  # For each direction w_ih [4H, I], w_hh [4H, H], then b_ih, b_hh or none.
    lengths: Tensor | None
    offsets: Tensor | None
    batch_sizes: Tensor | None
    # Shaped like x without its last axis. True at time t cuts the sequence between t - 1 and t:
    # the forward direction starts t from a zero state, and the reverse one starts t - 1 from it.
    resets: Tensor | None
    state_mask: Tensor | None  # [D, B, H]. Scales h on its way into the recurrent product.
    batch: int  # B.
    steps: int | None  # A bound on the length of a sequence. Only ragged rows may leave it out.
    batch_first: bool
    directions: int = 1  # D.
    reverse: bool = False  # Whether the last direction runs backwards.
    return_cells: bool = False
    cached_tokens: int = 0  # A bound on the real tokens, or 0 to keep nothing for backward.

    @property
    def strides(self) -> tuple[int, int]:
        """Rows of a padded `x` from one sequence to the next, and from one time to the next."""
        return (self.x.shape[1], 1) if self.batch_first else (1, self.batch)

    @property
    def preprojected(self) -> bool:
        return self.weights[0].shape[1] == 0

    def weights_of(self, direction: int) -> list[Tensor]:
        count = len(self.weights) // self.directions
        return self.weights[direction * count : (direction + 1) * count]


def _addressing(layer: Layer, backwards: bool) -> tuple[Tensor, Tensor]:
    """The row that each sequence visits at each step, and whether it has that step: [steps, B].

    There is always a step. Missing ones visit a spare row, just past those of `x`.
    """
    device, steps = layer.x.device, layer.steps
    sequence = torch.arange(layer.batch, device=device)
    if layer.offsets is not None:
        lengths = layer.offsets.diff()
    elif layer.batch_sizes is not None:
        sizes = layer.batch_sizes.to(device)
        lengths = (sizes[:, None] > sequence).sum(0)
    elif layer.lengths is not None:
        lengths = layer.lengths
    else:
        lengths = torch.full_like(sequence, steps or 0)
    if steps is None:
        steps = int(pad(lengths, (1, 0)).max())
    step = torch.arange(max(steps, 1), device=device)[:, None]
    time = (lengths - 1 - step).clamp(min=0) if backwards else step
    if layer.offsets is not None:
        row = layer.offsets[:-1] + time
    elif layer.batch_sizes is not None:
        row = pad(sizes.cumsum(0), (1, 0))[time] + sequence
    else:
        row = sequence * layer.strides[0] + time * layer.strides[1]
    real = step < lengths
    return row.where(real, layer.x.shape[:-1].numel()), real


def _direction(layer: Layer, direction: int) -> tuple[Tensor, ...]:
    def own(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else widened(tensor[direction])

    w_ih, w_hh, *biases = map(widened, layer.weights_of(direction))
    h, c, peepholes, mask = map(own, (layer.h0, layer.c0, layer.peepholes, layer.state_mask))
    zeros = w_hh.new_zeros(layer.batch, w_hh.shape[1])
    h, c = zeros if h is None else h, zeros if c is None else c

    backwards = layer.reverse and direction == layer.directions - 1
    row, real = _addressing(layer, backwards)
    x = pad(widened(layer.x).flatten(0, -2), (0, 0, 0, 1))
    if layer.preprojected:
        inputs = x.chunk(layer.directions, 1)[direction][row]
    else:
        inputs = linear(x[row], w_ih, biases[0] + biases[1] if biases else None)
    resets = None
    if layer.resets is not None:
        resets = pad(layer.resets.flatten(), (0, 1))[row]
        resets = pad(resets, (0, 0, 1, 0))[:-1] if backwards else resets

    hs, cs = [], []
    for step, z in enumerate(inputs.unbind()):
        old_h, old_c = h, c
        if resets is not None:
            h, c = (state.masked_fill(resets[step, :, None], 0) for state in (h, c))
        i, f, g, o = (z + linear(h if mask is None else h * mask, w_hh)).chunk(4, dim=1)
        if peepholes is not None:
            i, f = i + peepholes[0] * c, f + peepholes[1] * c
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = (o if peepholes is None else o + peepholes[2] * c).sigmoid() * c.tanh()
        h, c = h.where(real[step, :, None], old_h), c.where(real[step, :, None], old_c)
        hs.append(h)
        cs.append(c)

    def as_rows(states: list[Tensor]) -> Tensor:
        width = states[0].shape[1]
        rows = x.new_zeros(x.shape[0], width).index_put((row,), torch.stack(states))
        return rows[:-1].view(*layer.x.shape[:-1], width)

    return as_rows(hs), as_rows(cs) if layer.return_cells else x.new_zeros(0), h, c


def lstm_layer(layer: Layer) -> tuple[Tensor, ...]:
    """(every h, every c or an empty tensor, h_n, c_n). Padding gives zeros."""
    with without_autocast(layer.x):
        results = [_direction(layer, direction) for direction in range(layer.directions)]
        out, cells, h, c = zip(*results, strict=True)
        joined = torch.cat(out, -1), torch.cat(cells, -1), torch.stack(h), torch.stack(c)
    return tuple(tensor.to(layer.x.dtype) for tensor in joined)
