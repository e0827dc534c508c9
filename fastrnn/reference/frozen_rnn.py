"""All the layers of a frozen module. `formats` defines its matmuls."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastrnn.reference import rnn
from fastrnn.reference.cells import CELLS, Cell
from fastrnn.reference.formats import FORMATS, round_rows, unpack
from fastrnn.reference.rnn import Layer

CELLS_BY_CODE = {cell.code: cell for cell in CELLS.values()}


class FrozenStack(NamedTuple):
    """L layers of D directions. Fields that `rnn.Layer` also has mean the same.

    The results are a list: the last layer's h at every step unless `one_step`, h_n, then c_n if the
    cell has one, then the last layer's c at every step if asked.
    """

    x: Tensor
    h0: Tensor | None  # [L * D, B, P], or [B, P] for one step. Packed rows need it.
    c0: Tensor | None
    lengths: Tensor | None
    offsets: Tensor | None
    batch_sizes: Tensor | None
    resets: Tensor | None
    steps: int | None  # Read for ragged rows alone.
    batch_first: bool
    one_step: bool
    code: int  # The cell's.
    layers: int
    directions: int
    reverse: bool
    matrices: list[Tensor]  # Packed: each layer's and direction's w_ih, w_hh and any w_hr.
    biases: list[Tensor]  # Likewise b_ih and b_hh, or none at all.
    peepholes: Tensor | None  # [L * D, 3, H]
    return_cells: bool
    input_size: int
    hidden_size: int
    proj_size: int  # Or 0.

    @property
    def cell(self) -> Cell:
        return CELLS_BY_CODE[self.code]

    @property
    def h_size(self) -> int:
        return self.proj_size or self.hidden_size

    def shapes(self, layer: int) -> list[tuple[tuple[int, int], int]]:
        """The shape and the gates of each matrix in one of this layer's directions."""
        gates, hidden = self.cell.gates, self.hidden_size
        inputs = self.directions * self.h_size if layer else self.input_size
        shapes = [((gates * hidden, inputs), gates), ((gates * hidden, self.h_size), gates)]
        return [*shapes, ((self.proj_size, hidden), 1)] if self.proj_size else shapes

    def first_layer(self) -> Layer:
        """Its rows, with no states and no weights."""
        x, steps = self.x, self.steps
        if self.one_step:
            batch, steps = x.shape[0], 1
        elif self.offsets is not None:
            batch = self.offsets.shape[0] - 1
        elif self.batch_sizes is not None and self.h0 is not None:
            batch, steps = self.h0.shape[1], self.batch_sizes.shape[0]
        else:
            batch, steps = x.shape[not self.batch_first], x.shape[self.batch_first]
        return Layer(
            x, None, None, None, [], self.lengths, self.offsets, self.batch_sizes, self.resets,
            None, batch, steps, self.batch_first, self.directions, self.reverse,
        )  # fmt: skip


def layer_by_layer(
    stack: FrozenStack, run: Callable[[int, Layer], Sequence[Tensor]]
) -> list[Tensor]:
    """The results, from `run(depth, layer)` for each layer, whose matrices are unpacked."""
    layer, directions = stack.first_layer(), stack.directions
    matrices, biases, last_states = iter(stack.matrices), iter(stack.biases), []
    for depth in range(stack.layers):
        weights = []
        for _ in range(directions):
            w_ih, w_hh, *w_hr = [unpack(next(matrices), *shape) for shape in stack.shapes(depth)]
            weights += [w_ih, w_hh, *([next(biases), next(biases)] if stack.biases else []), *w_hr]
        own = slice(None) if stack.one_step else slice(depth * directions, (depth + 1) * directions)
        h0, c0, peepholes = [t if t is None else t[own] for t in (*stack[1:3], stack.peepholes)]
        layer = layer._replace(h0=h0, c0=c0, peepholes=peepholes, weights=weights)
        layer = layer._replace(return_cells=stack.return_cells and depth == stack.layers - 1)
        out, cells, *states = run(depth, layer)[: 2 + len(stack.cell.states)]
        layer = layer._replace(x=out)
        last_states.append(states)
    states = [torch.cat(layers) for layers in zip(*last_states, strict=True)]
    return [*([] if stack.one_step else [out]), *states, *([cells] if stack.return_cells else [])]


def frozen_rnn(stack: FrozenStack) -> list[Tensor]:
    each = len(stack.shapes(0))

    def rounded(depth: int, direction: int, matrix: int, rows: Tensor) -> Tensor:
        packed = stack.matrices[(depth * stack.directions + direction) * each + matrix]
        return round_rows(rows, FORMATS[packed.dtype], raw=depth == matrix == 0)

    return layer_by_layer(
        stack, lambda depth, layer: rnn.run_layer(stack.cell, layer, partial(rounded, depth))
    )
