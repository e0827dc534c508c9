"""The benchmarks' command line."""

import argparse
import os
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.cases import Case, Selection
from benchmarks.lengths import read_corpus
from benchmarks.measure import machine_rates, warm_up
from benchmarks.runner import Row, Settings, run_named_case
from fastrnn._backend import reason_unavailable
from fastrnn._worker import Worker, WorkerError

# The longest wait for a row, beyond the time that it is given. After that it counts as hung.
ROW_SECONDS = {"cpu": 900, "cuda": 45}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Time each op beside stock PyTorch."
    )
    add = parser.add_argument
    add("--quick", action="store_true", help="a few cases of each op")
    add(
        "--only",
        metavar="TEXT",
        nargs="+",
        default=[""],
        help="cases whose group or name has a TEXT",
    )
    add("--skip", metavar="TEXT", nargs="+", default=[], help="leave out such cases")
    add("--corpus", type=Path, metavar="FILE", help="take lengths from text or SQuAD JSON (or .gz)")
    add("--random", type=int, default=0, metavar="N", help="N rounds of random, awkward sizes")
    add("--seed", type=int, default=0, help="of --random")
    add("--compiled", action="store_true", help="also race both sides under torch.compile")
    add("--scaling", action="store_true", help="also time fastrnn on one CPU thread")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    add("--threads", type=int, default=torch.get_num_threads(), help="CPU threads")
    add("--seconds", type=float, default=0.25, help="the least time spent on a row")
    add("--time-limit", type=float, default=torch.inf, metavar="S", help="start no case after S s")
    add("--json", type=Path, metavar="FILE", default=Path("benchmark-results.json"))
    return parser


def _mentions(case: Case, texts: list[str]) -> bool:
    return any(text.lower() in f"{case.group} {case.name}".lower() for text in texts)


def main(argv: list[str] | None = None) -> int:
    started, parser = time.monotonic(), make_parser()
    options = parser.parse_args(argv)
    device, dtype = torch.device(options.device), getattr(torch, options.dtype)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no GPU")
    if reason := reason_unavailable(device, needs_cuda_build=True):
        parser.error(f"the benchmarks need the native build: {reason}")
    if options.threads < 1:
        parser.error("--threads must be at least 1")
    try:
        report.check_replaceable(options.json)
    except ValueError as error:
        parser.error(f"--json {options.json}: {error}")
    try:
        corpus = read_corpus(options.corpus) if options.corpus else None
    except (OSError, EOFError, ValueError) as error:
        parser.error(f"--corpus {options.corpus}: {error}")
    selection = Selection(corpus, options.random, options.seed)
    cases = [
        case
        for case in selection.cases()
        if (case.quick or not options.quick)
        and _mentions(case, options.only)
        and not _mentions(case, options.skip)
    ]
    if not cases:
        parser.error(f"--only {' '.join(options.only)}: no case matches")
    groups = [case.group for case in cases]
    # Under a time limit the quick cases, which are the most telling, go first.
    hurried = options.time_limit < torch.inf
    cases.sort(key=lambda case: (hurried and not case.quick, groups.index(case.group)))

    torch.set_num_threads(options.threads)
    rates = machine_rates(device, dtype)
    machine = report.describe_machine(device, dtype, rates)
    print("; ".join(f"{name}: {value}" for name, value in machine.items()), end="\n\n")
    print(report.HEADER)
    seconds = options.seconds
    scaling = options.scaling and device.type == "cpu"
    settings = Settings(device, dtype, rates, seconds, options.compiled, scaling)
    rows: list[Row] = []
    notes: dict[str, None] = {}  # In order, and each once.
    failures = unstarted = 0
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # The ONNX exporter is talkative.
    patience = (ROW_SECONDS[device.type] + 2 * seconds) * (10 if options.compiled else 1)
    with Worker(patience, partial(warm_up, options.threads)) as worker:
        for _, together in groupby(cases, key=lambda case: case.module):
            if device.type == "cpu":
                worker.stop()  # The heap that one op leaves changes the next one's times.
            for case in together:
                title = f"{case.group}: {case.name}"
                if time.monotonic() - started > options.time_limit:
                    unstarted += 1
                    continue
                print(title, flush=True)
                job = (selection, case.group, case.name, settings)
                try:
                    for found in worker.stream(run_named_case, *job):
                        if isinstance(found, str):
                            notes[f"{case.group}: {found}"] = None
                            continue
                        rows.append(found)
                        print(report.format_row(found), flush=True)
                        report.write_json(options.json, machine, rows, [*notes])
                except WorkerError as error:
                    failures += 1
                    print(f"   FAILED: {error}", flush=True)
                    notes[f"{title}: FAILED: {str(error).splitlines()[0]}"] = None
    if not options.quick and not hurried:  # The first reading may have met a busy moment.
        gains = {k: max(1, rate / rates[k]) for k, rate in machine_rates(device, dtype).items()}
        rows = [replace(row, utilisation=row.utilisation / gains[row.bound]) for row in rows]
        machine = report.describe_machine(device, dtype, {k: rates[k] * gains[k] for k in rates})
    if unstarted:
        notes[f"{unstarted} of {len(cases)} cases were not started: out of time"] = None
    report.write_json(options.json, machine, rows, [*notes])
    print("", *notes, "", report.format_summary(rows), sep="\n")
    print(f"\nWrote {options.json} after {time.monotonic() - started:.0f} s")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
