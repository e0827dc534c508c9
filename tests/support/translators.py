"""Tiny translators whose words, after the markers, are their own ids: "4", "5" and so on."""

import sys
import types

import pytest
import torch

from fastrnn.models import NMT, Vocab, VocabEntry
from fastrnn.models.vocab import MARKERS
from tests.support.backends import DEVICE


def words(rows):
    return [[MARKERS[index] if index < 4 else str(index) for index in row] for row in rows]


def numbered_vocab(*sizes):
    entries = [{word: i for i, word in enumerate(words([range(size)])[0])} for size in sizes]
    return Vocab(*map(VocabEntry, entries))


def golden_model(case):
    vocab = numbered_vocab(case["source_vocab_size"], case["target_vocab_size"])
    model = NMT(case["embed_size"], case["hidden_size"], vocab, dropout_rate=0.0)
    model.load_state_dict({name: torch.tensor(x) for name, x in case["state_dict"].items()})
    return model


def random_model(embed_size=5, target_words=9, seed=0, dropout_rate=0.0, hidden_size=8, **options):
    """Its weights are large enough for what it predicts to depend on everything."""
    torch.manual_seed(seed)
    model = NMT(embed_size, hidden_size, numbered_vocab(11, target_words), dropout_rate, **options)
    bound = (8 / hidden_size) ** 0.5
    for parameter in model.parameters():
        torch.nn.init.uniform_(parameter, -bound, bound)
    return model.to(DEVICE)


def random_sentences(lengths):
    return words(torch.randint(3, 9, (length,)).tolist() for length in lengths)


def random_pairs(source_lengths, target_lengths):
    targets = [["<s>", *sentence, "</s>"] for sentence in random_sentences(target_lengths)]
    return random_sentences(source_lengths), targets


def save_as_the_course_does(path, model, state, zipped):
    module = types.ModuleType("vocab")
    for name in ("Vocab", "VocabEntry"):
        setattr(module, name, type(name, (), {"__module__": "vocab"}))
    vocab = module.Vocab()
    for side in ("src", "tgt"):
        setattr(vocab, side, module.VocabEntry())
        vars(getattr(vocab, side)).update(vars(getattr(model.vocab, side)), unk_id=3)
    args = {"embed_size": model.embed_size, "hidden_size": model.hidden_size, "dropout_rate": 0.3}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "vocab", module)
        content = {"args": args, "vocab": vocab, "state_dict": state}
        torch.save(content, path, _use_new_zipfile_serialization=zipped)
