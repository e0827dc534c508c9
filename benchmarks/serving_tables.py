"""The Markdown tables of docs/serving.md, from the results of `benchmarks.serving`."""

import statistics
from collections.abc import Sequence
from typing import Any

from benchmarks.runtimes import OURS, PRECISIONS

Record = dict[str, Any]

_SHORT = {"ONNX Runtime": "ORT", "OpenVINO": "OV"}


def rival(seconds: dict[str, float], precision: str) -> str:
    """The fastest baseline at this precision or a wider one."""
    allowed = PRECISIONS[: PRECISIONS.index(precision) + 1]
    names = [name for name in seconds if name.endswith(allowed) and not name.startswith(OURS)]
    return min(names, key=seconds.__getitem__)


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if not rows:
        return
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def _micros(seconds: float) -> str:
    return f"{seconds * 1e6:,.{int(seconds < 1e-4)}f}"


def _gain(row: Record, precision: str) -> float:
    seconds = row["seconds"]
    return seconds[rival(seconds, precision)] / seconds[f"{OURS} {precision}"]


def _scored(row: Record, precision: str) -> str:
    runtime, _, used = rival(row["seconds"], precision).rpartition(" ")
    name = _SHORT.get(runtime, runtime) + ("" if used == precision else f" {used}")
    seconds = row["seconds"][f"{OURS} {precision}"]
    return f"{_micros(seconds)} ({_gain(row, precision):.2f}x {name})"


def _summary(rows: list[Record], precision: str) -> str:
    gains = [_gain(row, precision) for row in rows]
    return f"{statistics.geometric_mean(gains):.2f}x ({min(gains):.2f}x)"


def _largest_error(rows: list[Record], way: str) -> str:
    errors = [row["errors"][way] for row in rows if way in row["errors"]]
    return f"{max(errors):.2g}" if errors else ""


def print_tables(results: Record) -> None:
    rows = results["rows"]
    counts = sorted({row["threads"] for row in rows})
    groups = {
        (kind, threads): group
        for threads in counts
        for kind, public in (("Public", True), ("Random", False))
        if (group := [r for r in rows if (r["threads"], r["public"]) == (threads, public)])
    }
    _table(
        ["Shapes", "Threads", *PRECISIONS],
        [[*key, *(_summary(group, p) for p in PRECISIONS)] for key, group in groups.items()],
    )
    names = dict.fromkeys(name.rpartition(" ")[0] for row in rows for name in row["errors"])
    _table(
        ["Largest error", *PRECISIONS],
        [[name, *(_largest_error(rows, f"{name} {p}") for p in PRECISIONS)] for name in names],
    )
    for threads in counts:
        own = [row for row in rows if row["threads"] == threads]
        _table(
            [f"µs on {threads} thread{'s' * (threads > 1)}", *PRECISIONS],
            [[row["shape"], *(_scored(row, p) for p in PRECISIONS)] for row in own],
        )
    _table(
        ["Streaming step", "Runtime", "Median, µs", "99th percentile, µs", "Weights, KiB"],
        [
            [row["shape"], name, *map(_micros, times), f"{size / 1024:,.0f}" if size else ""]
            for row in rows
            for name, times in row.get("latency", {}).items()
            for size in [row["bytes"][name]]
        ],
    )
    if found := results.get("speaker encoder"):
        _table(
            ["Resemblyzer", "Least cosine", "µs a window"],
            [[name, f"{r['cosine']:.4f}", _micros(r["seconds"])] for name, r in found.items()],
        )
    if found := results.get("voice detector"):
        _table(
            ["Silero VAD", "Largest change", "Median, µs", "99th percentile, µs"],
            [[name, f"{r['error']:.4f}", *map(_micros, r["latency"])] for name, r in found.items()],
        )
    if found := results.get("models"):
        _table(
            ["Each second", "Not frozen", *PRECISIONS],
            [
                [name, *(f"{rate:,.0f} ({rate / r['not frozen']:.2f}x)" for rate in r.values())]
                for name, r in found.items()
            ],
        )
