"""Distributions of sequence length: from published corpora's statistics, or from a user's text."""

import gzip
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

# A longer line is a file without line ends, not a sentence; padded baselines would exhaust memory.
LONGEST_LINE = 5000


@dataclass(frozen=True)
class Lengths:
    name: str
    population: Tensor

    def sample(self, count: int) -> Tensor:
        """A batch as a shuffling loader would draw it."""
        return self.population[torch.randint(len(self.population), (count,))]


def log_normal(name: str, median: int, percentile_95: int, longest: int) -> Lengths:
    """The log-normal distribution with these statistics, as evenly spaced quantiles."""
    sigma = math.log(percentile_95 / median) / 1.645
    normal = torch.special.ndtri((torch.arange(2000) + 0.5) / 2000)
    return Lengths(name, (median * (sigma * normal).exp()).round().clamp(1, longest).long())


def uniform(shortest: int, longest: int) -> Lengths:
    return Lengths(f"{shortest}-{longest}", torch.arange(shortest, longest + 1))


MULTI30K = log_normal("Multi30k", 12, 20, 44)
TED = log_normal("TED", 15, 39, 55)
SQUAD_PASSAGE = log_normal("SQuAD passages", 111, 246, 644)
SQUAD_SENTENCE = log_normal("SQuAD sentences", 26, 56, 159)
SQUAD_QUESTION = log_normal("SQuAD questions", 11, 19, 36)
SENTENCES_PER_PASSAGE = log_normal("sentences per passage", 4, 9, 22)


def read_corpus(path: Path) -> Lengths:
    """Tokens in each line of a UTF-8 file, or in each passage of SQuAD JSON; either may be gzipped.

    A token is a run of word characters or one punctuation mark. Blank lines are skipped.
    """
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        texts = _passages(json.load(file)) if ".json" in path.suffixes else file
        counts = [len(re.findall(r"\w+|[^\w\s]", text)) for text in texts]
    if not any(counts):
        raise ValueError("it holds no text")
    if (longest := max(counts)) > LONGEST_LINE:
        place = counts.index(longest) + 1
        raise ValueError(
            f"line or passage {place} has {longest} tokens; the limit is {LONGEST_LINE}"
        )
    return Lengths(path.name, torch.tensor([count for count in counts if count]))


def _passages(squad: dict) -> list[str]:
    try:
        return [str(part["context"]) for article in squad["data"] for part in article["paragraphs"]]
    except (KeyError, TypeError):
        raise ValueError("it is not SQuAD JSON, with data[].paragraphs[].context") from None
