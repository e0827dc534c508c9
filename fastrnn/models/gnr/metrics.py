"""SQuAD 1.1's exact match and F1, with each character a word in scripts without spaces."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence

from fastrnn.models.gnr.squad import Question
from fastrnn.models.scripts import BY_CHARACTER, pattern

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_CHARACTER = rf"(?={BY_CHARACTER})\X"
_UNSPACED_TEXT = rf"{BY_CHARACTER} | [\p{{P}}&&[\p{{ea=Wide}}\p{{ea=Fullwidth}}]]"


def squad_scores(questions: Sequence[Question], answers: Mapping[str, str]) -> dict[str, float]:
    """Percentages over all `questions`, each by its closest reference.

    `answers` maps ids to texts. A question that it lacks scores zero.
    """
    exact = f1 = 0.0
    for question in questions:
        if question.id in answers:
            found = _words(answers[question.id])
            references = [_words(reference.text) for reference in question.references]
            exact += found in references
            f1 += max((_f1(found, reference) for reference in references), default=0)
    return {"exact_match": 100 * exact / len(questions), "f1": 100 * f1 / len(questions)}


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFC", text).lower().translate(_NO_PUNCTUATION)
    if pattern(_UNSPACED_TEXT).search(text):
        text = pattern(_CHARACTER).sub(r" \g<0> ", pattern(r"\p{P}").sub("", text))
    return _ARTICLE.sub(" ", text).split()


def _f1(found: list[str], reference: list[str]) -> float:
    shared = (Counter(found) & Counter(reference)).total()
    return 2 * shared / (len(found) + len(reference)) if shared else 0.0
