"""Fused recurrent, attention and beam-search ops for PyTorch."""

import pkgutil
from importlib import import_module
from types import ModuleType

from fastrnn._startup import LazyInTheCommand

# In a clone this folder hides the installed package. Its native code and kernels stay in reach.
__path__ = pkgutil.extend_path(__path__, __name__)
__lazy_modules__ = LazyInTheCommand()

from fastrnn._backend import backend
from fastrnn.beams import Beams, Hypothesis
from fastrnn.conversion import convert, revert
from fastrnn.freezing import freeze
from fastrnn.modules import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from fastrnn.ops.attention_decoder import attention_decoder
from fastrnn.ops.beam_step import beam_step
from fastrnn.ops.cross_entropy_over_beam import Beam, cross_entropy_over_beam
from fastrnn.ops.kmax_seq_score import kmax_seq_score
from fastrnn.ops.masked_attention import masked_attention
from fastrnn.ops.masked_softmax import masked_softmax
from fastrnn.ops.rnn.functional import gru, lstm, rnn
from fastrnn.ops.selection import seq_slice, sub_nested_seq
from fastrnn.ops.vocab_cross_entropy import vocab_cross_entropy
from fastrnn.ragged import Ragged

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Beam",
    "Beams",
    "GRUCell",
    "Hypothesis",
    "LSTMCell",
    "RNNCell",
    "Ragged",
    "attention_decoder",
    "backend",
    "beam_step",
    "convert",
    "cross_entropy_over_beam",
    "freeze",
    "gru",
    "kmax_seq_score",
    "lstm",
    "masked_attention",
    "masked_softmax",
    "revert",
    "rnn",
    "seq_slice",
    "sub_nested_seq",
    "vocab_cross_entropy",
]


def __getattr__(name: str) -> ModuleType:
    if name == "models":  # On first use, to keep `import fastrnn` quick.
        return import_module("fastrnn.models")
    raise AttributeError(f"module 'fastrnn' has no attribute {name!r}")
