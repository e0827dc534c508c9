"""What the commands print: tables of users' text, and warnings."""

import csv
import json
import math
import re
import sys
from argparse import ArgumentParser
from typing import Any

# Controls, line separators, lone surrogates, and what overrides the direction of the text after it.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# What a spreadsheet takes for a formula. Apostrophes before it count, so the escape can be undone.
_FORMULA = re.compile(r"['\s]*[-=+@\uff0d\uff1d\uff0b\uff20]")


def add_jsonl(parser: ArgumentParser) -> None:
    """`--jsonl`, for `print_row`."""
    summary = "print the rows of --n-best (default: 1) as JSON Lines, with the exact text"
    parser.add_argument("--jsonl", action="store_true", help=summary)


def print_row(row: dict[str, Any], jsonl: bool) -> None:
    """As a JSON object, or as tab-separated cells in which text stays text."""
    if jsonl:
        print(json.dumps({key: _json_value(value) for key, value in row.items()}))
    else:
        csv.writer(sys.stdout, "excel-tab", lineterminator="\n").writerow(map(_cell, row.values()))


def shown(text: str) -> str:
    """On one line, and without the control characters that would steer a terminal."""
    return _CONTROL.sub(" ", text)


def warn(*messages: object) -> None:
    """Print a line for each to standard error."""
    for message in messages:
        print(" ".join(str(message).splitlines()), file=sys.stderr)


def _json_value(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return f"{value:.4f}" if isinstance(value, float) else str(value)
    text = shown(value)
    return f"'{text}" if _FORMULA.match(text) else text
