"""Training the translator on a parallel corpus."""

import unicodedata
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastrnn.models.files import InputError
from fastrnn.models.nmt.corpus import Pair, Side, encode_pairs, tokenize_pairs
from fastrnn.models.nmt.model import NMT
from fastrnn.models.nmt.options import Config
from fastrnn.models.options import TEXT_RULES, rules_entry
from fastrnn.models.tokenizer import Tokenizer
from fastrnn.models.trainer import digest
from fastrnn.models.vocab import Vocab, VocabEntry

_VALIDATION_BATCH = 128


class Translation:
    """The trainer's task. `left_out` counts the training pairs with an empty or too long side."""

    gains_from_bfloat16 = True

    def __init__(
        self,
        train: list[Pair],
        dev: list[Pair],
        config: Config,
        seed: int,
        text_rules: int = TEXT_RULES,
    ) -> None:
        self.config, self.text_rules = config, text_rules
        vocab = _build_vocab(train, config, text_rules)
        self.train, self.dev = (
            encode_pairs(tokenize_pairs(pairs, vocab.tokenizer, config.max_tokens), vocab)
            for pairs in (train, dev)
        )
        for name, (sources, _) in (("training", self.train), ("validation", self.dev)):
            if len(sources.lengths) == 0:
                raise InputError(
                    f"no {name} pair has 1 to {config.max_tokens} tokens on each side; put one "
                    "sentence on each line, or raise --max-tokens"
                )
        self.lengths = self.train[1].lengths - 1  # The words and the end marker are predicted.
        self.left_out = len(train) - len(self.lengths)
        torch.manual_seed(seed)
        self.model = NMT(
            config.embed_size,
            config.hidden_size,
            vocab,
            config.dropout,
            embedding_dropout=config.embedding_dropout,
            encoder_dropout=config.encoder_dropout,
            tie_embeddings=config.tie_embeddings and config.embed_size == config.hidden_size,
        )
        for parameter in self.model.parameters():
            torch.nn.init.uniform_(parameter, -0.1, 0.1)

    def identity(self) -> dict[str, Any]:
        arrays = [a for side in (*self.train, *self.dev) for a in (side.ids, side.lengths)]
        return {**asdict(self.config), **rules_entry(self.text_rules), "data": digest(*arrays)}

    def loss(self, batch: np.ndarray) -> Tensor:
        return self._loss(self.train, batch, self.config.label_smoothing)

    def validate(self) -> tuple[float, dict[str, float]]:
        lengths = self.dev[1].lengths
        rows = lengths.argsort(kind="stable")
        batches = np.split(rows, range(_VALIDATION_BATCH, len(rows), _VALIDATION_BATCH))
        total = torch.stack([self._loss(self.dev, batch, 0.0) for batch in batches]).sum()
        per_token = total.double() / int((lengths - 1).sum())
        return -per_token.item(), {"validation perplexity": per_token.exp().item()}

    def _loss(self, sides: tuple[Side, Side], batch: np.ndarray, smoothing: float) -> Tensor:
        source, target = (side.take(batch, self.model.device) for side in sides)
        return self.model.loss(source, target, smoothing)


def _build_vocab(pairs: list[Pair], config: Config, text_rules: int) -> Vocab:
    tokenizer, size, least = Tokenizer(), config.vocab_size, config.min_count
    if config.subwords:
        lines = [
            unicodedata.normalize("NFC", p.source) if text_rules > 1 else p.source for p in pairs
        ]
        lines += [pair.target for pair in pairs]
        tokenizer = Tokenizer.learn(lines, config.subwords, text_rules)
        size, least = config.subwords, 1
    sources: Counter[str] = Counter()
    targets: Counter[str] = Counter()
    for source, target in tokenize_pairs(pairs, tokenizer, config.max_tokens):
        sources.update(source)
        targets.update(target)
    src, tgt = (VocabEntry.from_counts(counts, size, least) for counts in (sources, targets))
    if text_rules == 1:  # The ids must be those with which the run began.
        src.composed, tgt.composed = {}, {}
    return Vocab(src, tgt, tokenizer)
