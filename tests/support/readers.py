"""Small readers and SQuAD files for the tests."""

import json

import torch

from fastrnn.models import GNR, VocabEntry
from fastrnn.models.gnr.example import shipping_questions
from fastrnn.models.gnr.options import Config
from fastrnn.models.gnr.text import split_words

QUESTIONS = shipping_questions(48)
PAIRS = [(question.text, question.passage) for question in QUESTIONS]


def random_reader(**sizes):
    """Its scores lie far enough apart that rounding does not reorder them."""
    vocab = VocabEntry.from_corpus([split_words(" ".join(pair).lower()) for pair in PAIRS], 60)
    config = {"embed_size": 6, "hidden_size": 5, "span_size": 3, "max_answer_words": 4} | sizes
    model = GNR(vocab, Config(**config)).eval()
    with torch.no_grad():
        model.network.scorers.weight *= 10
        model.network.pool.normal_()
    return model


def squad_json(questions):
    paragraphs = [
        {
            "context": question.passage,
            "qas": [
                {
                    "id": question.id,
                    "question": question.text,
                    "answers": [{"text": t, "answer_start": at} for t, at in question.references],
                }
            ],
        }
        for question in questions
    ]
    return json.dumps({"data": [{"paragraphs": paragraphs}]}, ensure_ascii=False, indent=1)


def write_squad(path, questions):
    path.write_text(squad_json(questions), encoding="utf-8")
    return path
