"""Importing the CS224n course's `model.bin`."""

import pickle
import warnings
from typing import Any

import torch

from fastrnn.models.checkpoint import copy_tensors, distinct_tensors
from fastrnn.models.files import InputError, PathLike, blaming, is_out_of_memory
from fastrnn.models.nmt.model import NMT
from fastrnn.models.nmt.old_format import load_old_format
from fastrnn.models.nmt.options import ORDERS
from fastrnn.models.vocab import Vocab, VocabEntry

_COMBINE = "combined_output_projection.weight"


class _Attributes:
    """Stands in for the course's vocabulary classes, whose attributes alone are read."""


def import_course_model(path: PathLike, order: str) -> NMT:
    """The model that the course's `NMT.save` wrote. No pickled code is run.

    order: what the solution passed to `combined_output_projection`: "attention-first" for
        `cat([a_t, dec_hidden])`, "hidden-first" for `cat([dec_hidden, a_t])`. Solutions differ,
        and the file does not tell.
    """
    if order not in ORDERS:
        raise InputError(f"order must be {' or '.join(ORDERS)}, got {order!r}")
    saved = _unpickle(path)
    with blaming(f"{path} is not the course's model.bin"):
        args, state, words = saved["args"], dict(saved["state_dict"]), saved["vocab"]
        vocab = Vocab(VocabEntry(words.src.word2id), VocabEntry(words.tgt.word2id))
        model = NMT(args["embed_size"], args["hidden_size"], vocab, args["dropout_rate"])
        if order == "hidden-first":
            state[_COMBINE] = state[_COMBINE].roll(-model.hidden_size, 1)
        copy_tensors(distinct_tensors(model), state)
    return model.eval()


def _unpickle(path: PathLike) -> Any:
    classes = dict.fromkeys(("vocab.Vocab", "vocab.VocabEntry"), _Attributes)
    with (
        open(path, "rb") as file,
        torch.serialization.safe_globals([(kind, name) for name, kind in classes.items()]),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            if not file.peek().startswith(b"PK"):  # Since torch 1.6 the file is a zip archive.
                return load_old_format(file, classes)
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:  # Its message suggests the unsafe way to load.
            cause = "it is no pickle, or one that needs code besides the course's vocabulary"
        except Exception as error:  # A damaged file can fail anywhere in the unpickler.
            if isinstance(error, RuntimeError) and is_out_of_memory(error):
                raise
            cause = f"it is truncated or damaged ({type(error).__name__})"
    raise InputError(f"{path} is not the course's model.bin: {cause}")
