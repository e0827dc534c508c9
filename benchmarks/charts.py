"""Redraws the manual's charts from the recorded results: `python -m benchmarks.charts`."""

import statistics
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from benchmarks.targets import FILES, Row, read_rows

CHARTS = Path(__file__).parent.parent / "docs" / "charts"
# Groups that vary one size, which starts each case's name.
SWEEPS = {"BiLSTM by length": "longest sequence", "BiLSTM by hidden size": "hidden size"}
COLOURS = {"inference": "#1f77b4", "training": "#d95f02"}

Groups = dict[str, list[Row]]


def read_groups() -> Groups:
    groups: Groups = defaultdict(list)
    for row in read_rows(*FILES):
        groups[row["group"]].append(row)
    return groups


def speed_ups(groups: Groups) -> Figure:
    groups = {key: rows for key, rows in groups.items() if key not in SWEEPS}
    figure = Figure(figsize=(8, 1.2 + 0.33 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for (mode, colour), shift in zip(COLOURS.items(), (-0.17, 0.17), strict=True):
        for place, rows in enumerate(groups.values()):
            if ratios := [row["ratio"] for row in rows if row["mode"] == mode]:
                height, label = place + shift, mode if place == 0 else None
                axes.plot(ratios, [height] * len(ratios), ".", color=colour, alpha=0.45)
                mean = statistics.geometric_mean(ratios)
                axes.plot(mean, height, "D", color=colour, markeredgecolor="k", label=label)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.axvline(1, color="k", linewidth=1)
    axes.grid(alpha=0.25)
    axes.set_xlabel("A dot is a case; a diamond is the geometric mean.")
    axes.legend(loc="upper right")
    figure.suptitle("Speed-up over the fastest baseline, on two CPU cores in float32")
    return figure


def sweeps(groups: Groups) -> Figure:
    groups = {key: rows for key, rows in groups.items() if key in SWEEPS}
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, (group, found) in zip(figure.subplots(1, 2), groups.items(), strict=True):
        for mode, colour in COLOURS.items():
            rows = [row for row in found if row["mode"] == mode]
            sizes = [int(row["case"].split()[0]) for row in rows]
            for name, style in (("fastrnn", "o-"), ("fastest baseline", "s--")):
                timings = [
                    row["timings"][name if name == "fastrnn" else row["peer"]] for row in rows
                ]
                times = [1e3 * timing["seconds"] for timing in timings]
                axes.loglog(sizes, times, style, color=colour, label=f"{name}, {mode}")
        axes.set_xticks(sizes, map(str, sizes))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.set(title=group, xlabel=SWEEPS[group], ylabel="milliseconds")
        axes.grid(alpha=0.25)
    axes.legend()
    return figure


def main(folder: Path = CHARTS) -> None:
    folder.mkdir(exist_ok=True)
    groups = read_groups()
    speed_ups(groups).savefig(folder / "speed-ups.png", dpi=110)
    sweeps(groups).savefig(folder / "sweeps.png", dpi=110)


if __name__ == "__main__":
    main()
