"""Reading users' text: UTF-8, plain or gzipped (`.gz`), with or without a byte-order mark."""

import gzip
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from typing import Any

PathLike = str | os.PathLike[str]

MAX_FILE_BYTES = 16 * 2**30
MAX_JSON_BYTES = 2**30
MAX_LINE_BYTES = 2**20
_BLOCK_BYTES = 2**16
# How torch's allocators, and C++'s, word it in a RuntimeError.
_NO_MEMORY = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")


class InputError(ValueError):
    """A fault in a user's file, text or settings. Commands print it without a traceback."""


# A line's text, or why it has none.
type Line = str | InputError


def is_out_of_memory(error: BaseException) -> bool:
    worded = isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)
    return worded or isinstance(error, MemoryError)


@contextmanager
def blaming(verdict: str) -> Iterator[None]:
    """Turn the errors of using a file's parsed content into `InputError("verdict: cause")`."""
    try:
        yield
    except (LookupError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{verdict}: {cause}") from None


@contextmanager
def open_bytes(path: PathLike) -> Iterator[BufferedIOBase]:
    if os.stat(path).st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**30} GiB")
    try:
        with gzip.open(path) if os.fspath(path).endswith(".gz") else open(path, "rb") as stream:
            yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}") from None


def line_blocks(
    stream: BufferedIOBase, name: PathLike, most_bytes: int = MAX_LINE_BYTES
) -> Iterator[list[Line]]:
    """The lines of `stream`, without their ends, in lists of as many as have arrived.

    Only LF and CRLF end a line, so that no other separator can shift a parallel corpus. A line
    that is too long or not UTF-8 is given as its error.
    """
    count, rest, skipping = 0, bytearray(), False
    while block := stream.read1(_BLOCK_BYTES):
        if skipping:  # The rest of a line that was too long.
            _, ended, block = block.partition(b"\n")
            skipping = not ended
        rest += block
        lines: list[bytearray] = []
        if b"\n" in block:
            *lines, rest = rest.split(b"\n")
        if len(rest) > most_bytes:
            _refuse_bare_cr(rest, name, count + len(lines))
            lines, rest, skipping = [*lines, rest], bytearray(), True
        if lines:
            yield [_line(line, name, count + i, most_bytes) for i, line in enumerate(lines, 1)]
            count += len(lines)
    if rest:
        _refuse_bare_cr(rest, name, count)
        yield [_line(rest, name, count + 1, most_bytes)]


def scan_lines(path: PathLike, most_bytes: int = MAX_LINE_BYTES) -> Iterator[Line]:
    with open_bytes(path) as stream:
        for block in line_blocks(stream, path, most_bytes):
            yield from block


def read_lines(path: PathLike) -> Iterator[str]:
    """The lines of a file in which every one must be readable."""
    for line in scan_lines(path):
        if isinstance(line, InputError):
            raise line
        yield line


def read_text(path: PathLike, most_bytes: int) -> str:
    """The whole file, with its line ends as they are."""
    content = bytearray()
    with open_bytes(path) as stream:
        while block := stream.read(_BLOCK_BYTES):
            content += block
            if max(len(content), os.fstat(stream.fileno()).st_size) > most_bytes:
                raise InputError(f"{path} holds more than the limit of {most_bytes:,} bytes")
    return _decode(content, path, 1)


def read_json(path: PathLike) -> Any:
    text = read_text(path, MAX_JSON_BYTES)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        several = getattr(error, "msg", "") == "Extra data"
        advice = "; the name of a JSON Lines file must end in .jsonl" if several else ""
        raise InputError(f"{path} is not valid JSON: {error}{advice}") from None


def _refuse_bare_cr(unended: bytearray, name: PathLike, lines_before: int) -> None:
    if lines_before == 0 and b"\r" in unended.rstrip():
        raise InputError(f"{name} ends its lines with a bare CR; save it with LF or CRLF")


def _line(line: bytearray, name: PathLike, number: int, most_bytes: int) -> Line:
    try:
        if len(line) > most_bytes:
            limit = f"{most_bytes // 2**20} MiB"
            raise InputError(f"{name}, line {number}: longer than the limit of {limit}")
        return _decode(line, name, number).removesuffix("\r")
    except InputError as error:
        if number <= 2 and 0 in line:  # UTF-16, or no text at all: later lines would be misread.
            raise
        return InputError(str(error))  # Without the traceback, which holds the line.


def _decode(content: bytes | bytearray, name: PathLike, first_line: int) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = first_line + error.object.count(b"\n", 0, error.start)
        raise InputError(
            f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not UTF-8; "
            "save the file as UTF-8"
        ) from None
