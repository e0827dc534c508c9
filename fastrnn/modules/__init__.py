"""Our subclasses of torch's recurrent modules."""

from fastrnn.modules.cells import GRUCell, LSTMCell, RNNCell
from fastrnn.modules.layers import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

# Pickles store this path, so it must not follow the files.
for _kind in (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell):
    _kind.__module__ = __name__
