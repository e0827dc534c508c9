"""The table and the JSON file."""

import json
import os
import platform
import re
import statistics
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.runner import Row
from fastrnn._backend import instruction_sets

_STORED_AS = {"baseline": "peer", "utilisation": "share"}
_COLUMNS = "{:<22} {:>10} {:>10} {:>7} {:>6} {:>13} {:>11} {:>8} {:>8} {:>7}  {}"
HEADER = _COLUMNS.format(
    "",
    "fastrnn",
    "baseline",
    "ratio",
    "spread",
    "MB ours/base",
    "utilisation",
    "us/step",
    "compiled",
    "threads",
    "fastest baseline",
)


def describe_machine(
    device: torch.device, dtype: torch.dtype, rates: dict[str, float]
) -> dict[str, Any]:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = f"{names[0] if names else platform.machine()}, {instruction_sets()[-1]}"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "threads": torch.get_num_threads(),
        "dtype": str(dtype).removeprefix("torch."),
        "torch": torch.__version__,
        "fastrnn": version("fastrnn"),
        **{f"{k} GFLOP/s": round(rate / 1e9) for k, rate in rates.items() if k != "copy"},
        "copy GB/s": round(rates["copy"] / 1e9),
    }


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def format_row(row: Row) -> str:
    ours, baseline = row.timings["fastrnn"], row.timings[row.baseline]
    return _COLUMNS.format(
        f"   {row.mode}",
        _duration(ours.seconds),
        _duration(baseline.seconds),
        f"{row.ratio:.2f}x",
        f"{max(ours.spread, baseline.spread):.0%}",
        "/".join(f"{peak / 1e6:.1f}" for peak in row.peak_bytes),
        f"{row.utilisation:.0%} {row.bound}",
        "" if row.microseconds_a_step is None else f"{row.microseconds_a_step:.1f}",
        *("" if gain is None else f"{gain:.2f}x" for gain in (row.compiled_ratio, row.thread_gain)),
        row.baseline,
    )


def summarise(rows: list[Row]) -> dict[str, dict[str, float]]:
    ratios = defaultdict(list)
    for row in rows:
        ratios[f"{row.group}, {row.mode}"].append(row.ratio)
    return {
        name: {"mean": statistics.geometric_mean(found), "worst": min(found), "cases": len(found)}
        for name, found in ratios.items()
    }


def format_summary(rows: list[Row]) -> str:
    lines = [f"{'Speed-up over the fastest baseline':<44} geometric mean    worst  cases"]
    lines += [
        f"  {name:<42} {found['mean']:>13.2f}x {found['worst']:>7.2f}x {found['cases']:>6}"
        for name, found in summarise(rows).items()
    ]
    return "\n".join(lines)


def check_replaceable(path: Path) -> None:
    """Raise ValueError unless `path` is new, or holds results that `write_json` wrote."""
    if not path.parent.is_dir():
        raise ValueError("not in an existing folder")
    if not os.path.lexists(path):
        return
    with suppress(OSError, ValueError, LookupError, TypeError):
        if path.is_file() and "fastrnn" in json.loads(path.read_bytes())["machine"]:
            return
    raise ValueError("it exists and does not hold fastrnn's results; remove it or choose another")


def rounded_json(value: Any, indent: int | None = None) -> str:
    """With four significant digits."""
    rounded = json.loads(json.dumps(value), parse_float=lambda x: float(f"{float(x):.4g}"))
    return json.dumps(rounded, indent=indent)


def write_json(path: Path, machine: dict[str, Any], rows: list[Row], notes: list[str]) -> None:
    """With a line for each row. `notes` say what is missing."""
    text = rounded_json
    lines = ",\n".join(
        text({_STORED_AS.get(k, k): v for k, v in asdict(row).items()}) for row in rows
    )
    head = f'"machine": {text(machine)},\n"summary": {text(summarise(rows))}'
    missing = json.dumps(notes, indent=0)
    path.write_text(f'{{{head},\n"missing": {missing},\n"rows": [\n{lines}\n]}}\n')
