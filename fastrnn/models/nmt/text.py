"""Translating and scoring lines of text."""

from collections import defaultdict
from collections.abc import Sequence

from fastrnn.beams import Hypothesis
from fastrnn.models.extras import require
from fastrnn.models.files import InputError
from fastrnn.models.nmt.model import NMT
from fastrnn.models.nmt.options import Search

MAX_SENTENCE_TOKENS = 2_000
# Sentences whose limits round up to the same multiple of this are searched together.
_LIMIT_STEP = 70


def tokenize_line(model: NMT, line: str, name: object, number: int) -> list[str]:
    tokens = model.vocab.tokenizer.split(line)
    if len(tokens) > MAX_SENTENCE_TOKENS:
        raise InputError(
            f"{name}, line {number}: {len(tokens)} tokens, past the limit of "
            f"{MAX_SENTENCE_TOKENS}; put one sentence on each line"
        )
    return tokens


def translate_tokens(
    model: NMT, sentences: Sequence[Sequence[str]], search: Search, n_best: int = 1
) -> list[list[Hypothesis]]:
    """`NMT.translate` with a length limit for each sentence. An empty sentence stays empty."""
    by_limit = defaultdict(list)
    for index, tokens in enumerate(sentences):
        if tokens:
            roomy = -(-(2 * len(tokens) + 10) // _LIMIT_STEP) * _LIMIT_STEP
            by_limit[search.max_length or roomy].append(index)
    results = [[Hypothesis([], 0.0, True)] for _ in sentences]
    for limit, indices in by_limit.items():
        group = [sentences[index] for index in indices]
        found = model.translate(
            group, search.beam_size, limit, search.length_penalty, n_best=n_best
        )
        for index, hypotheses in zip(indices, found, strict=True):
            results[index] = hypotheses
    return results


def bleu(translations: Sequence[str], references: Sequence[str], tokenize: str) -> str:
    """sacreBLEU's report of the corpus's BLEU, and its signature on a second line."""
    metric = require("sacrebleu").BLEU(tokenize=tokenize, force=True)
    return f"{metric.corpus_score(translations, [references])}\n{metric.get_signature()}"
