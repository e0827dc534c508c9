"""The modules that run over whole sequences."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from fastrnn._drop_in import DropInLayers, current_weights, record_as_leaf, set_options
from fastrnn._validation import Indices, check_flag
from fastrnn.ops.rnn.forms import Sequences, State
from fastrnn.ops.rnn.stack import check_settings, run_stack
from fastrnn.reference.cells import CELLS


class LSTM(DropInLayers, nn.LSTM, replaces=nn.LSTM):
    """An `nn.LSTM`, with its arguments, parameters, initial values and results, on fused kernels.

    It also takes `lengths`, `resets` and `Ragged` input. `fastrnn.lstm` describes those and the
    keyword arguments here. With `peepholes=True`, each layer and direction gains a parameter
    `weight_peephole_l{k}[_reverse]` of shape `[3, hidden_size]`, which starts at zero.
    """

    _fastrnn_options: ClassVar[tuple[str, ...]] = ("reverse", "recurrent_dropout", "peepholes")
    reverse: bool
    recurrent_dropout: float
    peepholes: bool

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
        *,
        reverse: bool = False,
        recurrent_dropout: float = 0.0,
        peepholes: bool = False,
    ) -> None:
        options = (num_layers, bias, batch_first, dropout, bidirectional, proj_size, device, dtype)
        super().__init__(input_size, hidden_size, *options)
        check_flag("peepholes", peepholes)
        _set_options(self, reverse, recurrent_dropout, peepholes=peepholes)
        for name in peephole_names(self) if peepholes else ():
            zeros = torch.zeros(3, hidden_size, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(zeros))

    def forward(
        self,
        input: Sequences,
        hx: State | None = None,
        *,
        lengths: Indices | None = None,
        resets: Sequences | None = None,
        return_cells: bool = False,
    ) -> tuple[Any, ...]:
        """Returns `output, (h_n, c_n)`, and then `cells` if asked."""
        return _forward(self, input, hx, lengths, resets, return_cells)

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5
        for name, parameter in self.named_parameters():
            if "weight_peephole" in name and self._fastrnn_has_options:
                nn.init.zeros_(parameter)
            else:
                nn.init.uniform_(parameter, -bound, bound)


class _WithoutCellState(DropInLayers):
    _fastrnn_options: ClassVar[tuple[str, ...]] = ("reverse", "recurrent_dropout")
    reverse: bool
    recurrent_dropout: float

    def forward(
        self,
        input: Sequences,
        hx: Tensor | None = None,
        *,
        lengths: Indices | None = None,
        resets: Sequences | None = None,
    ) -> tuple[Any, ...]:
        """Returns `output, h_n`."""
        return _forward(self, input, hx, lengths, resets, False)


class GRU(_WithoutCellState, nn.GRU, replaces=nn.GRU):
    """An `nn.GRU`, with its arguments, parameters, initial values and results, on fused kernels.

    It also takes `lengths`, `resets` and `Ragged` input. `fastrnn.lstm` describes those and the
    keyword arguments here.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        reverse: bool = False,
        recurrent_dropout: float = 0.0,
    ) -> None:
        options = (num_layers, bias, batch_first, dropout, bidirectional)
        super().__init__(input_size, hidden_size, *options, device=device, dtype=dtype)
        _set_options(self, reverse, recurrent_dropout)


class RNN(_WithoutCellState, nn.RNN, replaces=nn.RNN):
    """An `nn.RNN`, with its arguments, parameters, initial values and results, on fused kernels.

    It also takes `lengths`, `resets` and `Ragged` input. `fastrnn.lstm` describes those and the
    keyword arguments here.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        reverse: bool = False,
        recurrent_dropout: float = 0.0,
    ) -> None:
        options = (num_layers, nonlinearity, bias, batch_first, dropout, bidirectional)
        super().__init__(input_size, hidden_size, *options, device=device, dtype=dtype)
        _set_options(self, reverse, recurrent_dropout)


def _set_options(
    module: DropInLayers, reverse: bool, recurrent_dropout: float, **others: bool
) -> None:
    check_flag("reverse", reverse)
    check_settings(module.bidirectional, reverse, module.dropout, recurrent_dropout)
    set_options(module, reverse=reverse, recurrent_dropout=recurrent_dropout, **others)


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
    cell, reverse, recurrent_dropout, peepholes = CELLS[module.mode], False, 0.0, None
    if module._fastrnn_has_options:
        reverse, recurrent_dropout = module.reverse, module.recurrent_dropout
        if cell.has_cell_state and module.peepholes:
            peepholes = [getattr(module, name) for name in peephole_names(module)]
    return run_stack(
        cell, input, current_weights(module), hx, lengths, resets, module.batch_first,
        module.bidirectional, reverse, module.dropout, recurrent_dropout, module.training,
        peepholes, return_cells,
    )  # fmt: skip


def peephole_names(module: LSTM) -> list[str]:
    return [names[0].replace("_ih_", "_peephole_") for names in module._all_weights]
