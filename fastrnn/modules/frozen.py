"""The recurrent modules as `freeze` leaves them."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from fastrnn._drop_in import record_as_leaf, weights_named
from fastrnn._validation import Indices
from fastrnn.modules.cells import GRUCell, LSTMCell, RNNCell
from fastrnn.modules.layers import GRU, LSTM, RNN, peephole_names
from fastrnn.modules.packed import Frozen, Matrix, hold_packed
from fastrnn.ops.rnn.forms import Sequences, State
from fastrnn.ops.rnn.frozen import Settings, run_frozen
from fastrnn.reference import cells
from fastrnn.reference.cells import CELLS, Cell


class FrozenRecurrent(Frozen):
    _fastrnn_cell: str  # Its key in CELLS.
    _fastrnn_sizes: tuple[int, int, int, int, int]  # L, D, I, H, and P or 0.
    _fastrnn_names: tuple[tuple[str, ...], tuple[str, ...]]  # Of the packed weights and biases.


class _FrozenLayers(FrozenRecurrent):
    """Leaves out torch's upkeep of `_flat_weights`, which would be a second copy."""

    _flat_weights: Any = property(lambda self: [getattr(self, n) for n in self._flat_weights_names])

    def _init_flat_weights(self) -> None:
        pass

    def flatten_parameters(self) -> None:
        pass

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return nn.Module._apply(self, fn, recurse)

    def __getstate__(self) -> Any:
        return nn.Module.__getstate__(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)

    def _replicate_for_data_parallel(self) -> Any:
        return nn.Module._replicate_for_data_parallel(self)


class FrozenLSTM(_FrozenLayers, LSTM):
    def forward(
        self,
        input: Sequences,
        hx: State | None = None,
        *,
        lengths: Indices | None = None,
        resets: Sequences | None = None,
        return_cells: bool = False,
    ) -> tuple[Any, ...]:
        return _forward(self, input, hx, lengths, resets, return_cells)


class _FrozenWithoutCellState(_FrozenLayers):
    def forward(
        self,
        input: Sequences,
        hx: Tensor | None = None,
        *,
        lengths: Indices | None = None,
        resets: Sequences | None = None,
    ) -> tuple[Any, ...]:
        return _forward(self, input, hx, lengths, resets, False)


class FrozenGRU(_FrozenWithoutCellState, GRU):
    pass


class FrozenRNN(_FrozenWithoutCellState, RNN):
    pass


class _FrozenCell(FrozenRecurrent):
    def forward(self, input: Tensor, hx: Any = None) -> Any:
        if isinstance(input, Proxy):
            return record_as_leaf(self, input, hx)
        cell, like = CELLS[self._fastrnn_cell], self._buffers["_fastrnn_like"]
        found = run_frozen(cell, input, hx, _settings(self, cell), like, True)  # type: ignore[arg-type]
        return tuple(found) if len(found) == 2 else found[0]


class FrozenLSTMCell(_FrozenCell, LSTMCell):
    pass


class FrozenGRUCell(_FrozenCell, GRUCell):
    pass


class FrozenRNNCell(_FrozenCell, RNNCell):
    pass


# By our ordinary class.
FROZEN_CLASSES: dict[type[nn.Module], type[FrozenRecurrent]] = {
    LSTM: FrozenLSTM,
    GRU: FrozenGRU,
    RNN: FrozenRNN,
    LSTMCell: FrozenLSTMCell,
    GRUCell: FrozenGRUCell,
    RNNCell: FrozenRNNCell,
}


def _settings(
    module: Any,
    cell: Cell,
    reverse: bool = False,
    peepholes: Tensor | None = None,
    return_cells: bool = False,
) -> Settings:
    buffers, (packed, biases) = module._buffers, module._fastrnn_names
    layers, directions, inputs, hidden, projection = module._fastrnn_sizes
    return (
        cell.code, layers, directions, reverse, [buffers[name] for name in packed],
        weights_named(module, biases), peepholes, return_cells, inputs, hidden, projection,
    )  # fmt: skip


def _forward(
    module: Any,
    input: Sequences,
    hx: Any,
    lengths: Indices | None,
    resets: Sequences | None,
    return_cells: bool,
) -> tuple[Any, ...]:
    if isinstance(input, Proxy):
        more = {"lengths": lengths, "resets": resets, "return_cells": return_cells}
        return record_as_leaf(module, input, hx, **more)
    cell, reverse, peepholes = CELLS[module._fastrnn_cell], module.bidirectional, None
    if module._fastrnn_has_options:
        reverse = reverse or module.reverse
        if cell.has_cell_state and module.peepholes:
            peepholes = torch.stack(weights_named(module, peephole_names(module)))
    settings = _settings(module, cell, reverse, peepholes, return_cells)
    like = module._buffers["_fastrnn_like"]
    found = run_frozen(cell, input, hx, settings, like, False, module.batch_first, lengths, resets)
    return tuple(found) if len(found) == 2 else (found[0], (found[1], found[2]), *found[3:])


def _cell_of(module: nn.Module) -> Cell:
    if isinstance(module, nn.RNNBase):
        return CELLS[module.mode]
    if isinstance(module, nn.RNNCell):
        return cells.rnn_cell(module.nonlinearity)
    return cells.LSTM if isinstance(module, nn.LSTMCell) else cells.GRU


def freeze_in_place(
    module: Any, kind: type[FrozenRecurrent], format: torch.dtype, weights: Mapping[str, Tensor]
) -> None:
    """`weights` are the module's, by their names and in torch's order."""
    cell, matrices = _cell_of(module), {}
    projection = getattr(module, "proj_size", 0) if isinstance(module, nn.RNNBase) else 0
    for name, weight in weights.items():
        kind_of_tensor, role, *place = name.split("_")
        if kind_of_tensor == "weight":
            raw = role == "ih" and place[:1] in ([], ["l0"])
            bounded = role == "hr" or not (projection or cell is cells.RNN_RELU)
            matrices[name] = Matrix.of(
                name, weight, 1 if role == "hr" else cell.gates, raw, bounded
            )
    stacked = isinstance(module, nn.RNNBase)
    layers, directions = (module.num_layers, 1 + bool(module.bidirectional)) if stacked else (1, 1)
    rows, inputs = next(iter(matrices.values())).shape
    hold_packed(module, kind, format, weights, matrices)
    for name in ("_flat_weights", "_flat_weight_refs"):
        vars(module).pop(name, None)
    packed = tuple(matrix.buffer for matrix in matrices.values())
    vars(module).update(
        _fastrnn_cell=cell.name.upper(),
        _fastrnn_sizes=(layers, directions, inputs, rows // cell.gates, projection),
        _fastrnn_names=(packed, tuple(name for name in weights if name not in matrices)),
    )
