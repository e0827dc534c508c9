"""The modules that take one step.

Under autocast each runs in its weights' dtype, to which it casts its input and state.
"""

from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from fastrnn._drop_in import DropIn, record_as_leaf, weights_named
from fastrnn.ops.rnn.forms import State
from fastrnn.ops.rnn.step import run_step
from fastrnn.reference.cells import GRU, LSTM, Cell, rnn_cell

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class LSTMCell(DropIn, nn.LSTMCell, replaces=nn.LSTMCell):
    """An `nn.LSTMCell`, with its arguments, parameters and results, on one fused kernel."""

    def forward(self, input: Tensor, hx: State | None = None) -> State:
        return _forward(self, LSTM, input, hx)


class GRUCell(DropIn, nn.GRUCell, replaces=nn.GRUCell):
    """An `nn.GRUCell`, with its arguments, parameters and results, on one fused kernel."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return _forward(self, GRU, input, hx)


class RNNCell(DropIn, nn.RNNCell, replaces=nn.RNNCell):
    """An `nn.RNNCell`, with its arguments, parameters and results, on one fused kernel."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return _forward(self, rnn_cell(self.nonlinearity), input, hx)


def _forward(module: DropIn, cell: Cell, input: Tensor, hx: Any) -> Any:
    if isinstance(input, Proxy):
        return record_as_leaf(module, input, hx)
    return run_step(cell, input, cell_weights(module), hx)


def cell_weights(module: DropIn) -> list[Tensor]:
    """Both matrices, and then both biases or neither."""
    weights = weights_named(module, _WEIGHTS)
    if weights[2] is None or weights[3] is None:
        biases = [bias for bias in weights[2:] if bias is not None]
        if biases:  # torch's cells allow one to be removed.
            biases.insert(weights[3] is None, biases[0].new_zeros(biases[0].shape))
        weights[2:] = biases
    return weights
