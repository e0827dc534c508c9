"""The LSTM module."""

from typing import Any, ClassVar

import torch
from torch import nn
from torch.fx import Proxy

from fastrnn._drop_in import DropInLayers, current_weights, record_as_leaf, set_options
from fastrnn._validation import Indices, check_flag
from fastrnn.ops.rnn.functional import Sequences, State, check_settings, lstm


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
        check_flag("reverse", reverse)
        check_flag("peepholes", peepholes)
        check_settings(bidirectional, reverse, dropout, recurrent_dropout)
        set_options(self, reverse=reverse, recurrent_dropout=recurrent_dropout, peepholes=peepholes)
        for name in _peephole_names(self) if peepholes else ():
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
        if isinstance(input, Proxy):
            more = {"lengths": lengths, "resets": resets, "return_cells": return_cells}
            return record_as_leaf(self, input, hx, **more)
        reverse, recurrent_dropout, peepholes = False, 0.0, None
        if self._fastrnn_has_options:
            reverse, recurrent_dropout = self.reverse, self.recurrent_dropout
            if self.peepholes:
                peepholes = [getattr(self, name) for name in _peephole_names(self)]
        return lstm(
            input,
            current_weights(self),
            hx,
            lengths=lengths,
            resets=resets,
            batch_first=self.batch_first,
            bidirectional=self.bidirectional,
            reverse=reverse,
            dropout=self.dropout,
            recurrent_dropout=recurrent_dropout,
            training=self.training,
            peepholes=peepholes,
            return_cells=return_cells,
        )

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5
        for name, parameter in self.named_parameters():
            if "weight_peephole" in name and self._fastrnn_has_options:
                nn.init.zeros_(parameter)
            else:
                nn.init.uniform_(parameter, -bound, bound)


def _peephole_names(module: LSTM) -> list[str]:
    return [names[0].replace("_ih_", "_peephole_") for names in module._all_weights]
