"""Results against their targets, as Markdown: `python -m benchmarks.targets [FILE...]`.

Without files, it reads the recorded CPU results.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

RESULTS = Path(__file__).parent / "results"
# The built-in cases and the random ones, in float32 on all threads.
FILES = (RESULTS / "cpu-float32.json", RESULTS / "cpu-random.json")
LOWEST_RATIO, LOWEST_COMPILED_RATIO = 0.95, 0.8
OUTSIDE_TORCH = ("fastrnn", "ONNX", "FlashRNN")
MODES = ("inference", "training")
LARGE_BYTES = 20e6

Row = dict[str, Any]


class Target(NamedTuple):
    """`figure` gives None for rows that do not count. A `ceiling` is met from below."""

    work: str
    goal: float
    figure: Callable[[Row], float | None]
    ceiling: bool = False
    shows_cap: bool = False


def read_rows(*paths: Path) -> list[Row]:
    return [row for path in paths for row in json.loads(path.read_text())["rows"]]


def _against(row: Row, baselines: str = "") -> float | None:
    """The ratio to the fastest baseline whose name starts with `baselines`, or else of torch's."""
    times = [
        timing["seconds"]
        for name, timing in row["timings"].items()
        if (name.startswith(baselines) if baselines else not name.startswith(OUTSIDE_TORCH))
    ]
    return min(times) / row["timings"]["fastrnn"]["seconds"] if times else None


def _is_lstm(row: Row) -> bool:
    """A plain LSTM over dense or ragged input."""
    return "LSTM" in row["group"] and row["group"].startswith(("Dense", "Ragged", "BiLSTM"))


def _lstm(work: str, goal: float, group: str, mode: str, baselines: str = "") -> Target:
    def figure(row: Row) -> float | None:
        counts = _is_lstm(row) and row["group"].startswith(group) and row["mode"] == mode
        if counts and row["sizes"]["hidden"] <= 400:
            return _against(row, baselines) if baselines else row["ratio"]
        return None

    return Target(f"{group} LSTM, H ≤ 400, {mode}{work}", goal, figure, shows_cap=True)


def _group(group: str, mode: str, goal: float, baselines: str = "") -> Target:
    """Of the groups whose names end with `group`."""

    def figure(row: Row) -> float | None:
        counts = row["group"].endswith(group) and row["mode"] == mode
        return _against(row, baselines) if counts else None

    work = f"{group}, {mode}" + f", against {baselines}" * bool(baselines)
    return Target(work, goal, figure, shows_cap=group.startswith(("Dense", "Ragged")))


def _matmul_utilisation(row: Row) -> float | None:
    sizes = row["sizes"]
    large = _is_lstm(row) and sizes["hidden"] >= 200 and sizes["batch"] >= 16
    return row["share"] if large else None


def _copy_utilisation(row: Row) -> float | None:
    large = row["group"] == "Selection" and row["timings"]["fastrnn"]["seconds"] > 5e-4
    return row["share"] if large else None


def _memory(work: str, mode: str, goal: float, of_lstm: bool = True) -> Target:
    def figure(row: Row) -> float | None:
        ours, theirs = row["peak_bytes"]
        counts = "hidden" in row["sizes"] and _is_lstm(row) == of_lstm and row["mode"] == mode
        return max(ours, 1e6) / theirs if counts and theirs > LARGE_BYTES else None

    return Target(f"{work}, {mode}", goal, figure, ceiling=True)


TARGETS = (
    _lstm("", 3, "Ragged", "training"),
    _lstm("", 2, "Ragged", "inference"),
    _lstm("", 2, "Dense", "training"),
    _lstm(", against nn.LSTM", 2, "Dense", "inference", "nn.LSTM"),
    _lstm(", against ONNX Runtime", 1.4, "Dense", "inference", "ONNX"),
    Target("LSTM, H ≥ 200 and batch ≥ 16: utilisation", 0.8, _matmul_utilisation),
    _group("Many-query attention", "inference", 1.5),
    _group("Many-query attention", "training", 1.5),
    Target("Selection over 0.5 ms: utilisation", 0.7, _copy_utilisation),
    Target("Two threads against one, calls over 1 ms", 1.7, lambda row: row["thread_gain"]),
    _memory("LSTM memory over nn.LSTM's", "training", 0.7),
    _memory("LSTM memory over nn.LSTM's", "inference", 0.5),
    *(_group("Tiny LSTM step", mode, 1.2) for mode in MODES),
    *(
        _group(f"{form} {cell}", mode, goal)
        for cell in ("GRU", "RNN")
        for form in ("Dense", "Ragged")
        for mode, goal in zip(MODES, (3, 4), strict=True)
    ),
    _group("GRU", "inference", 1, "ONNX Runtime"),
    *(_group(f"{cell}Cell loop", mode, 1.5) for cell in ("LSTM", "GRU", "RNN") for mode in MODES),
    *(_group(f"Projection, {t}", mode, 1.5) for t in ("one step", "sequences") for mode in MODES),
    *(_memory("Other recurrent layers' memory over torch's", mode, 1, False) for mode in MODES),
)


def _table_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _means(rows: list[Row]) -> Iterator[str]:
    """Of the targets that have rows."""
    yield "| Work | Rows | Target | Mean | Worst | Cap |\n|---|---|---|---|---|---|"
    for target in TARGETS:
        found = [(figure, row) for row in rows if (figure := target.figure(row)) is not None]
        if not found:
            continue
        figures = [figure for figure, _ in found]
        mean, worst = geometric_mean(figures), (max if target.ceiling else min)(figures)
        mark = "**" * (mean > target.goal if target.ceiling else mean < target.goal)
        cap = geometric_mean(figure / min(row["share"], 1) for figure, row in found)
        cells = [target.work, len(found), target.goal, f"{mark}{mean:.2f}{mark}", f"{worst:.2f}"]
        yield _table_row(*cells, f"{cap:.2f}" * target.shows_cap)


def _losses(rows: list[Row]) -> Iterator[str]:
    losses = sorted((row for row in rows if row["ratio"] < LOWEST_RATIO), key=lambda r: r["ratio"])
    to_torch = sum((_against(row) or 0) < LOWEST_RATIO for row in losses)
    yield (
        f"\n{len(losses)} of {len(rows)} rows are under {LOWEST_RATIO}x, {to_torch} of them "
        "against torch."
    )
    if losses:
        yield "\n| Case | Mode | Time | Ratio | Fastest baseline |\n|---|---|---|---|---|"
    for row in losses:
        yield _loss(row, "fastrnn", row["ratio"], row["peer"])


def _compiled_losses(rows: list[Row]) -> Iterator[str]:
    rows = sorted((r for r in rows if r["compiled_ratio"]), key=lambda row: row["compiled_ratio"])
    losses = [row for row in rows if row["compiled_ratio"] < LOWEST_COMPILED_RATIO]
    if rows:
        yield (
            f"\nWith both sides compiled, {len(losses)} of {len(rows)} rows are under "
            f"{LOWEST_COMPILED_RATIO}x, and the worst is at {rows[0]['compiled_ratio']:.2f}x."
        )
    if losses:
        yield "\n| Case | Mode | Time | Ratio | Baseline |\n|---|---|---|---|---|"
    for row in losses:
        ours, theirs = (name for name in row["timings"] if name.endswith(", compiled"))
        yield _loss(row, ours, row["compiled_ratio"], theirs)


def _loss(row: Row, ours: str, ratio: float, baseline: str) -> str:
    time = f"{1e3 * row['timings'][ours]['seconds']:.3g} ms"
    return _table_row(
        f"{row['group']}: {row['case']}", row["mode"], time, f"{ratio:.2f}x", baseline
    )


def lines(rows: list[Row]) -> Iterator[str]:
    yield from (*_means(rows), *_losses(rows), *_compiled_losses(rows))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.targets", description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", default=FILES, metavar="FILE")
    rows = []
    for path in parser.parse_args(argv).files:
        try:
            rows += read_rows(path)
        except (OSError, ValueError, LookupError, TypeError) as error:
            parser.error(f"{path} does not hold results of `python -m benchmarks`: {error!r}")
    print(*lines(rows), sep="\n")


if __name__ == "__main__":
    main()
