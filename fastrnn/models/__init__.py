"""The attentional translator and the Globally Normalized Reader."""

__lazy_modules__ = [
    "fastrnn.beams",
    "fastrnn.models.gnr.model",
    "fastrnn.models.nmt.model",
    "fastrnn.models.vocab",
]

from fastrnn.beams import Hypothesis
from fastrnn.models.files import InputError
from fastrnn.models.gnr.model import GNR, Answer
from fastrnn.models.nmt.model import NMT, pad_sents
from fastrnn.models.vocab import Vocab, VocabEntry

__all__ = ["GNR", "NMT", "Answer", "Hypothesis", "InputError", "Vocab", "VocabEntry", "pad_sents"]
