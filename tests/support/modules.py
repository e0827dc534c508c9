"""Our recurrent modules beside torch's, for tests that hold for each kind."""

from typing import NamedTuple

import pytest
import torch
from torch import nn

import fastrnn


class Kind(NamedTuple):
    name: str
    options: dict = {}  # noqa: RUF012 (it is never changed)

    def __call__(self, *args, **options):
        return getattr(fastrnn, self.name)(*args, **self.options, **options)

    def stock(self, *args, **options):
        return getattr(nn, self.name)(*args, **self.options, **options)

    def pair(self, *args, **options):
        ours, stock = self(*args, **options), self.stock(*args, **options)
        ours.load_state_dict(stock.state_dict())
        return ours, stock

    def function(self, *args, **options):
        fixed = {name: value for name, value in self.options.items() if name != "proj_size"}
        return getattr(fastrnn, self.name.lower())(*args, **fixed, **options)


LAYERS = {
    "lstm": Kind("LSTM"),
    "projected": Kind("LSTM", {"proj_size": 2}),
    "gru": Kind("GRU"),
    "tanh": Kind("RNN"),
    "relu": Kind("RNN", {"nonlinearity": "relu"}),
}
CELLS = {
    "lstm_cell": Kind("LSTMCell"),
    "gru_cell": Kind("GRUCell"),
    "tanh_cell": Kind("RNNCell"),
    "relu_cell": Kind("RNNCell", {"nonlinearity": "relu"}),
}
KINDS = LAYERS | CELLS


def each(*names):
    return pytest.mark.parametrize("kind", [KINDS[name] for name in names], ids=names)


each_layer, each_cell = each(*LAYERS), each(*CELLS)
each_class = each("lstm", "gru", "relu", "lstm_cell", "gru_cell", "relu_cell")


def random_state(module, *batch):
    """An `hx` for this layer or cell, whose tensors need gradients."""
    weight, sizes = next(module.parameters()), [module.hidden_size]
    if isinstance(module, (nn.LSTM, nn.LSTMCell)):
        sizes.insert(0, getattr(module, "proj_size", 0) or module.hidden_size)
    layers = [len(module.all_weights)] if isinstance(module, nn.RNNBase) else []
    states = [torch.randn(*layers, *batch, size).to(weight).requires_grad_() for size in sizes]
    return tuple(states) if len(states) == 2 else states[0]


def random_input(module, batch=2):
    """Four steps for a layer, or one for a cell."""
    steps = [4] if isinstance(module, nn.RNNBase) else []
    return torch.randn(*steps, batch, module.input_size).to(next(module.parameters()))
