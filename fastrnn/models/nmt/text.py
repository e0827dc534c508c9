"""Translating and scoring lines of text."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fastrnn.beams import Hypothesis
from fastrnn.models.extras import require
from fastrnn.models.files import InputError, Line
from fastrnn.models.nmt.model import NMT
from fastrnn.models.nmt.options import Search
from fastrnn.models.scripts import BY_CHARACTER, count, is_unspaced
from fastrnn.models.vocab import Vocab

MAX_SENTENCE_TOKENS = 2_000
# Sentences whose limits round up to the same multiple of this are searched together.
_LIMIT_STEP = 70


class Translated(NamedTuple):
    """A line's outcome. One that has a `failure` has a single, blank hypothesis."""

    number: int
    source: list[str]
    hypotheses: list[Hypothesis]
    failure: str | None = None


def translate_lines(
    model: NMT, lines: Sequence[tuple[int, Line]], name: str, search: Search, n_best: int = 1
) -> list[Translated]:
    """The outcome of each numbered line of the file `name`. No line's failure costs another."""
    split = [_tokenize(model, line, f"{name}, line {number}") for number, line in lines]
    sources = [[] if isinstance(tokens, InputError) else tokens for tokens in split]
    results, outcomes = translate_tokens(model, sources, search, n_best), []
    for (number, _), tokens, found in zip(lines, split, results, strict=True):
        found = [hypothesis for hypothesis in found if math.isfinite(hypothesis.score)]
        if found and not isinstance(tokens, InputError):
            outcomes.append(Translated(number, tokens, found))
        else:
            cause = tokens if found else f"{name}, line {number}: the model's scores are not finite"
            outcomes.append(Translated(number, [], [Hypothesis([], -math.inf, True)], str(cause)))
    return outcomes


def _tokenize(model: NMT, line: Line, place: str) -> list[str] | InputError:
    if isinstance(line, InputError):
        return line
    tokens = model.vocab.tokenizer.split_source(line)
    if len(tokens) > MAX_SENTENCE_TOKENS:
        return InputError(
            f"{place}: {len(tokens)} tokens, past the limit of {MAX_SENTENCE_TOKENS}; put one "
            "sentence on each line"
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


def choose_tokenize(vocab: Vocab, references: Sequence[str]) -> str:
    """The name of sacreBLEU's tokeniser that suits this model and these references."""
    text = " ".join(references)
    if not is_unspaced(text):
        return "13a" if vocab.tokenizer.subwords else "none"
    words = text.split()
    if not vocab.tokenizer.subwords and 2 * sum(word in vocab.tgt for word in words) > len(words):
        return "none"  # They are cut into words, as the training text was.
    is_chinese = count(r"\p{Han}", text) > 0.9 * count(BY_CHARACTER, text)
    return "zh" if is_chinese else "char"


def bleu(translations: Sequence[str], references: Sequence[str], tokenize: str) -> str:
    """sacreBLEU's report of the corpus's BLEU, and its signature on a second line."""
    found, wanted = (
        [unicodedata.normalize("NFC", text) for text in texts]
        for texts in (translations, references)
    )
    metric = require("sacrebleu").BLEU(tokenize=tokenize, force=True)
    # Where no reference has a 4-gram, even a perfect translation would score 0.
    if all(len(metric.tokenizer(text).split()) < metric.max_ngram_order for text in wanted):
        metric.effective_order = True
    return f"{metric.corpus_score(found, [wanted])}\n{metric.get_signature()}"
