"""Reading questions: SQuAD's JSON layout, or JSON Lines with a row for each question."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, repeat
from typing import Any, NamedTuple

from fastrnn.models.files import MAX_JSON_BYTES, InputError, PathLike, read_json, scan_lines
from fastrnn.models.flaws import Flaws

UNREADABLE = "Records left out as unreadable"
# Room for a passage at its limit, with every character escaped.
MAX_ROW_BYTES = 32 * 2**20

_KINDS: dict[type, str] = {list: "a list", str: "a string"}


class Reference(NamedTuple):
    """A right answer, and its first character in the passage, as the file gives it, or -1."""

    text: str
    start: int


class Question(NamedTuple):
    id: str
    text: str
    passage: str
    references: list[Reference]
    place: str  # The file and the position in it, for messages.


class _Entry(NamedTuple):
    record: Any
    holder: Any  # The record that has its "context".
    position: str


def read_squad(
    path: PathLike, flaws: Flaws | None = None, *, ids: bool = True, answers: bool = True
) -> list[Question]:
    """The readable questions of a file, plain or gzipped. The rest are counted in `flaws`.

    A question without an id of its own takes its position as one. That counts as a flaw only with
    `ids`. Without `answers`, that field is not read.
    """
    flaws, unreadable = flaws or Flaws(), None
    is_lines = os.fspath(path).removesuffix(".gz").lower().endswith(".jsonl")
    questions: dict[str, Question] = {}
    for entry in _rows(path) if is_lines else _tree(path):
        try:
            if isinstance(entry, InputError):
                raise entry
            question = _question(entry, path)
        except InputError as error:
            flaws.add(UNREADABLE, error)
            unreadable = unreadable or str(error)
            continue
        if not question.id or question.id in questions:
            if ids:
                cause = "a repeated id" if question.id else "want of an id"
                flaws.add(f"Questions named by their position, for {cause}", question.place)
            question = question._replace(id=entry.position)
        if answers:
            question.references.extend(_references(entry.record, question.place, flaws))
        questions[question.id] = question
    if not questions:
        cause = f" that can be read: {unreadable}" if unreadable else ""
        raise InputError(f"{path} holds no questions{cause}")
    return list(questions.values())


def _rows(path: PathLike) -> Iterator[_Entry | InputError]:
    size = 0
    for number, line in enumerate(scan_lines(path, MAX_ROW_BYTES), 1):
        if isinstance(line, InputError):
            yield line
        elif (size := size + len(line) + 1) > MAX_JSON_BYTES:
            raise InputError(f"{path} holds more than the limit of {MAX_JSON_BYTES:,} characters")
        elif line.strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                yield InputError(f"{path}, line {number}: not JSON: {getattr(error, 'msg', error)}")
            else:
                yield _Entry(row, row, f"line {number}")


def _tree(path: PathLike) -> Iterator[_Entry | InputError]:
    def walk(record: Any, keys: list[str], position: str) -> Iterator[_Entry | InputError]:
        key, *deeper = keys
        try:
            items = _field(record, key, list, f"{path}: {position}" if position else str(path))
        except InputError as error:
            yield error
            return
        for index, item in enumerate(items):
            inner = f"{position}.{key}[{index}]".removeprefix(".")
            yield from walk(item, deeper, inner) if deeper else [_Entry(item, record, inner)]

    return walk(read_json(path), ["data", "paragraphs", "qas"], "")


def _question(entry: _Entry, path: PathLike) -> Question:
    place = f"{path}: {entry.position}"
    text = _field(entry.record, "question", str, place)
    passage = _field(entry.holder, "context", str, place)
    return Question(_as_text(entry.record.get("id")) or "", text, passage, [], place)


def _references(record: dict[str, Any], place: str, flaws: Flaws) -> Iterator[Reference]:
    """From a list of answers, or from a list of texts beside one of starts."""
    for group in _as_list(record.get("answers")):
        fields = group if isinstance(group, dict) else {"text": group}
        starts = chain(_as_list(fields.get("answer_start")), repeat(None))
        given = fields.get("text")
        for value, start in zip(
            given if isinstance(given, list) else [given], starts, strict=False
        ):
            if (text := _as_text(value)) is None:
                flaws.add("Answers left out for having no text", place)
            else:
                yield Reference(text, _as_offset(start))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _as_text(value: Any) -> str | None:
    """Exports from tables turn an id or an answer such as 1932 into a number."""
    return str(value) if type(value) in (str, int, float) else None


def _as_offset(value: Any) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        return int(value)
    return -1


def _field(record: Any, key: str, kind: type, place: str) -> Any:
    if not isinstance(record, dict) or key not in record:
        raise InputError(f'{place} has no "{key}", so it is not in SQuAD\'s layout')
    if type(record[key]) is not kind:
        raise InputError(f'{place}: its "{key}" is not {_KINDS[kind]}')
    return record[key]
