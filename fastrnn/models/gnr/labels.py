"""From a question's answers to the path that training takes as right."""

import unicodedata
from collections import Counter

from fastrnn.models.flaws import Flaws
from fastrnn.models.gnr.batch import Text
from fastrnn.models.gnr.squad import Question, Reference

# A sentence, a start in it, and an end counted from the start.
type Gold = tuple[int, int, int]

_ARTICLES, _STOPS = {"a", "an", "the"}, {".", ",", ";", ":"}


def label(question: Question, passage: Text, longest: int, flaws: Flaws) -> Gold | str:
    """The path that most references agree on, or why none of them gives one."""
    found: list[Gold | str] = []
    for given in question.references:
        if not given.text.strip():
            continue
        if (reference := _locate(given, passage.string)) is None:
            flaws.add("Answers left out for not being in their passage", question.place)
            found.append("an answer that is not in the passage")
            continue
        if reference != given:
            flaws.add("Answers moved to the nearest occurrence of their text", question.place)
        found.append(_path(passage, reference, longest))
    paths = Counter(path for path in found if not isinstance(path, str))
    return paths.most_common(1)[0][0] if paths else next(iter(found), "no answer")


def _locate(reference: Reference, passage: str) -> Reference | None:
    """The occurrence nearest to the given start, and the earlier of two."""
    start = min(max(reference.start, 0), len(passage))
    if passage.startswith(reference.text, start):
        return reference._replace(start=start)
    bare = reference.text.strip()
    for text in (bare, unicodedata.normalize("NFC", bare), unicodedata.normalize("NFD", bare)):
        sides = passage.rfind(text, 0, start + len(text)), passage.find(text, start)
        if found := [at for at in sides if at >= 0]:
            return Reference(text, min(found, key=lambda at: abs(at - start)))
    return None


def _path(passage: Text, reference: Reference, longest: int) -> Gold | str:
    """The words that a reference touches, less a leading article and closing punctuation."""
    first = int(passage.spans[:, 1].searchsorted(reference.start, "right"))
    last = int(passage.spans[:, 0].searchsorted(reference.start + len(reference.text))) - 1
    if last < first:
        return "no answer"
    first += first < last and passage.string[slice(*passage.spans[first])] in _ARTICLES
    last -= first < last and passage.string[slice(*passage.spans[last])] in _STOPS
    sentence = int(passage.sentences.searchsorted(first, "right")) - 1
    if last >= passage.sentences[sentence + 1]:
        return "an answer that crosses a sentence"
    if last - first >= longest:
        return f"an answer of over {longest} words"
    return sentence, first - int(passage.sentences[sentence]), last - first
