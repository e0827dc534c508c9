"""Counting the records of a file that were repaired or left out."""

from collections import Counter


class Flaws:
    """How often each thing happened, and where it first did."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}

    def add(self, kind: str, where: object) -> None:
        """`where` names the file and the record, and may say more of the cause."""
        self.counts[kind] += 1
        self.first.setdefault(kind, str(where))

    def report(self) -> list[str]:
        return [f"{kind}: {n:,} (first: {self.first[kind]})" for kind, n in self.counts.items()]
