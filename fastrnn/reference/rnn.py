"""One recurrent layer of any cell."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from fastrnn.reference._precision import widened, without_autocast
from fastrnn.reference.cells import Cell

# The rows as they enter a direction's matmul by w_ih (0), w_hh (1) or w_hr (2).
Rounding = Callable[[int, int, Tensor], Tensor]


class Layer(NamedTuple):
    """The arguments of one layer with D directions, G gates and H units, over B sequences.

    The sequences lie in the rows of `x` in one of four ways:

    - padded: `x` is [T, B, I], or [B, T, I] if `batch_first`, with optional `lengths`;
    - ragged: `x` is [tokens, I], with `offsets`;
    - packed: `x` is [tokens, I], with `batch_sizes` (on the host) as in a PackedSequence;
    - one step: `x` is [B, I], with none of those. The states lack the axis D, and there is no
      output but them.

    Each direction's weights are w_ih [G * H, I] and w_hh [G * H, P], then b_ih and b_hh if
    `biased`, then w_hr [P, H] if `projected`. h has P units, and without a projection P is H.
    A w_ih of shape [G * H, 0] says that `x` is `preprojected`: it holds the gates' input terms, so
    I is D * G * H, and w_hh is the only other weight.
    """

    x: Tensor
    h0: Tensor | None  # [D, B, P]; None is zero.
    c0: Tensor | None  # [D, B, H], for an LSTM.
    peepholes: Tensor | None  # [D, 3, H], for an LSTM's input, forget and output gates.
    weights: list[Tensor]
    lengths: Tensor | None
    offsets: Tensor | None
    batch_sizes: Tensor | None
    # Shaped like x without its last axis. True at time t cuts the sequence between t - 1 and t:
    # the forward direction starts t from a zero state, and the reverse one starts t - 1 from it.
    resets: Tensor | None
    state_mask: Tensor | None  # [D, B, P]. Scales h on its way into the recurrent matmul.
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
        return (self.x.shape[1], 1) if self.batch_first and self.x.dim() == 3 else (1, self.batch)

    @property
    def is_step(self) -> bool:
        return self.x.dim() == 2 and self.offsets is None and self.batch_sizes is None

    @property
    def biased(self) -> bool:
        return len(self.weights) >= 4 * self.directions

    @property
    def projected(self) -> bool:
        return has_projection(self.weights_of(0))

    @property
    def preprojected(self) -> bool:
        return self.weights[0].shape[1] == 0

    def weights_of(self, direction: int) -> list[Tensor]:
        count = len(self.weights) // self.directions
        return self.weights[direction * count : (direction + 1) * count]


def has_projection(weights: Sequence[Tensor | None]) -> bool:
    """Whether these weights of one direction end in w_hr."""
    return len(weights) % 2 == 1


def step_as_padded(step: Layer) -> Layer:
    x, h0, c0 = (None if tensor is None else tensor[None] for tensor in step[:3])
    return step._replace(x=x, h0=h0, c0=c0, batch_first=False)  # type: ignore[arg-type]


def as_step_results(results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The results of a layer that `step_as_padded` made, as the step's."""
    out, cells, h_n, c_n = results
    return out.new_empty(0), cells, h_n[0], c_n[0] if c_n.dim() == 3 else c_n


def _addressing(layer: Layer, reversed: bool) -> tuple[Tensor, Tensor]:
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
    time = (lengths - 1 - step).clamp(min=0) if reversed else step
    if layer.offsets is not None:
        row = layer.offsets[:-1] + time
    elif layer.batch_sizes is not None:
        row = pad(sizes.cumsum(0), (1, 0))[time] + sequence
    else:
        row = sequence * layer.strides[0] + time * layer.strides[1]
    real = step < lengths
    return row.where(real, layer.x.shape[:-1].numel()), real


def _exact(direction: int, matrix: int, rows: Tensor) -> Tensor:
    return rows


def _direction(cell: Cell, layer: Layer, direction: int, rounded: Rounding) -> tuple[Tensor, ...]:
    """(every h, every c or an empty tensor, the last states)."""

    def own(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else widened(tensor[direction])

    w_ih, w_hh, *others = map(widened, layer.weights_of(direction))
    b_ih, b_hh = others[:2] if layer.biased else (None, None)
    peepholes, mask = own(layer.peepholes), own(layer.state_mask)
    first = [(layer.h0, w_hh.shape[1]), (layer.c0, w_hh.shape[0] // cell.gates)]
    states = tuple(
        w_hh.new_zeros(layer.batch, units) if state is None else widened(state[direction])
        for state, units in first[: len(cell.states)]
    )

    reversed = layer.reverse and direction == layer.directions - 1
    row, real = _addressing(layer, reversed)
    x = pad(widened(layer.x).flatten(0, -2), (0, 0, 0, 1))
    if layer.preprojected:
        inputs = x.chunk(layer.directions, 1)[direction][row]
    else:
        inputs = linear(rounded(direction, 0, x[row]), w_ih, b_ih)
    resets = None
    if layer.resets is not None:
        resets = pad(layer.resets.flatten(), (0, 1))[row]
        resets = pad(resets, (0, 0, 1, 0))[:-1] if reversed else resets

    history = []
    for step, input_terms in enumerate(inputs.unbind()):
        old = states
        if resets is not None:
            states = tuple(state.masked_fill(resets[step, :, None], 0) for state in states)
        h = states[0] if mask is None else states[0] * mask
        recurrent = linear(rounded(direction, 1, h), w_hh, b_hh)
        states = cell.update(input_terms, recurrent, states, peepholes)
        if layer.projected:
            states = linear(rounded(direction, 2, states[0]), others[-1]), *states[1:]
        states = tuple(a.where(real[step, :, None], b) for a, b in zip(states, old, strict=True))
        history.append(states)

    def as_rows(index: int) -> Tensor:
        values = torch.stack([states[index] for states in history])
        rows = x.new_zeros(x.shape[0], values.shape[2]).index_put((row,), values)
        return rows[:-1].view(*layer.x.shape[:-1], values.shape[2])

    return as_rows(0), as_rows(1) if layer.return_cells else x.new_zeros(0), *states


def run_layer(cell: Cell, layer: Layer, rounded: Rounding = _exact) -> tuple[Tensor, ...]:
    """(every h, every c, h_n, c_n), each absent one an empty tensor. Padding gives zeros."""
    if layer.is_step:
        return as_step_results(run_layer(cell, step_as_padded(layer), rounded))
    with without_autocast(layer.x):
        results = [_direction(cell, layer, i, rounded) for i in range(layer.directions)]
        out, cells, h, *c = zip(*results, strict=True)
        c_n = torch.stack(c[0]) if c else layer.x.new_zeros(0)
        joined = torch.cat(out, -1), torch.cat(cells, -1), torch.stack(h), c_n
    return tuple(tensor.to(layer.x.dtype) for tensor in joined)
