"""Races `fastrnn.freeze` against torch, ONNX Runtime and OpenVINO, for docs/serving.md.

    pip install onnx onnxruntime openvino      # Whichever is missing is left out.
    python -m benchmarks.serving --json benchmarks/results/cpu-serving.json

Each format is scored against the fastest baseline at that precision or a wider one. The speech
models join when what `benchmarks.speech` needs is installed.
"""

import random
import re
import statistics
import sys
import time
import warnings
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fastrnn
from benchmarks import runtimes, speech
from benchmarks.measure import machine_rates, race, warm_up
from benchmarks.report import check_replaceable, describe_machine, rounded_json
from benchmarks.runtimes import OURS, PRECISIONS, Way
from benchmarks.serving_tables import Record, print_tables, rival
from fastrnn.models import GNR, NMT
from fastrnn.models.files import read_lines
from fastrnn.models.flaws import Flaws
from fastrnn.models.gnr.options import Search
from fastrnn.models.gnr.squad import read_squad
from fastrnn.models.gnr.task import answerable

_CPU = torch.device("cpu")
# Of our outputs, against torch in float32. They lie within [-1, 1]. A baseline's is only reported.
_MOST_ERROR = {"float32": 1e-4, "bfloat16": 0.03, "int8": 0.1}


class Shape(NamedTuple):
    cell: str
    inputs: int
    hidden: int
    layers: int
    directions: int
    batch: int
    steps: int

    def __str__(self) -> str:
        return "{} {}>{} {}x{} B{} T{}".format(*self)


# From public programs.
SHAPES = [
    Shape("LSTM", 128, 128, 1, 1, 1, 1),
    Shape("LSTM", 640, 640, 2, 1, 1, 1),
    Shape("LSTM", 640, 640, 2, 1, 32, 1),
    Shape("LSTM", 256, 256, 1, 2, 1, 100),
    Shape("LSTM", 512, 512, 2, 1, 1, 200),
    Shape("LSTM", 60, 128, 2, 2, 32, 200),
    Shape("LSTM", 512, 256, 2, 2, 16, 100),
    Shape("LSTM", 1, 25, 1, 1, 32, 24),
    Shape("GRU", 256, 256, 2, 1, 1, 1),
    Shape("GRU", 256, 256, 1, 2, 1, 200),
    Shape("GRU", 64, 128, 2, 1, 64, 100),
    Shape("GRU", 384, 256, 1, 2, 16, 100),
    Shape("GRU", 8, 32, 1, 1, 32, 48),
]


def random_shapes(count: int, seed: int) -> list[Shape]:
    """A third are streaming steps. None has over 2 billion multiplications, to keep a run short."""
    chance, shapes = random.Random(seed), list[Shape]()

    def between(low: int, high: int) -> int:
        return round(low * (high / low) ** chance.random())

    while len(shapes) < count:
        streams = len(shapes) % 3 == 0
        sizes = between(16, 768), between(24, 768), chance.choice([1, 1, 2, 3])
        calls = (
            (1, between(1, 8), 1)
            if streams
            else (chance.randint(1, 2), between(1, 64), between(10, 300))
        )
        shape = Shape(chance.choice(["LSTM", "GRU"]), *sizes, *calls)
        weights = 4 * shape.hidden * (shape.inputs + shape.hidden) * shape.layers * shape.directions
        if weights * shape.batch * shape.steps < 2e9:
            shapes.append(shape)
    return shapes


def latency(step: Callable[[Any], tuple[Any, Any]], state: Any, seconds: float) -> list[float]:
    """The median and 99th percentile of at least 300 steps, each fed the state of the last."""
    times, deadline = list[float](), time.perf_counter() + seconds
    while len(times) < 320 or time.perf_counter() < deadline:
        start = time.perf_counter()
        state = step(state)[1]
        times.append(time.perf_counter() - start)
    percentiles = statistics.quantiles(times[20:], n=100)
    return [percentiles[49], percentiles[98]]


def measure(shape: Shape, seconds: float) -> Record:
    torch.manual_seed(0)
    module = getattr(nn, shape.cell)(*shape[1:4], bidirectional=shape.directions == 2).eval()
    x = torch.randn(shape.steps, shape.batch, shape.inputs)
    size = shape.layers * shape.directions, shape.batch, shape.hidden
    states = [torch.randn(size).tanh() for _ in range(1 + (shape.cell == "LSTM"))]
    ways = {way.name: way for way in runtimes.ways(module, x, states)}

    def output(way: Way) -> Tensor:
        return torch.as_tensor(way.step(way.state)[0]).float()

    expected = output(ways["torch float32"])
    errors = {name: (output(way) - expected).abs().max().item() for name, way in ways.items()}
    for name, way in ways.items():
        if way.runtime == OURS and not errors[name] <= _MOST_ERROR[way.precision]:
            raise SystemExit(f"{shape}: {name} is off by {errors[name]:.1e}")
    jobs = {name: partial(way.step, way.state) for name, way in ways.items()}
    apart = [name for name, way in ways.items() if way.has_own_threads]
    timings = race(jobs, _CPU, seconds, apart if torch.get_num_threads() > 1 else ())
    found = {name: timing.seconds for name, timing in timings.items()}
    record = {"shape": str(shape), "threads": torch.get_num_threads(), "seconds": found}
    record["public"] = shape in SHAPES
    record |= {"errors": errors, "bytes": {name: way.weight_bytes for name, way in ways.items()}}
    if shape.steps == 1 and shape.batch == 1 and shape in SHAPES and torch.get_num_threads() == 1:
        names = [name for p in PRECISIONS for name in (f"{OURS} {p}", rival(found, p))]
        record["latency"] = {
            name: latency(ways[name].step, ways[name].state, seconds)
            for name in dict.fromkeys(names)
        }
    return record


def speaker_encoder(weights: Path, recordings: list[Tensor], seconds: float) -> Record:
    """Each way's least cosine to the float32 embedding, and its time for one window of 1.6 s."""
    model = speech.SpeakerEncoder(weights).eval()
    windows = torch.cat([speech.utterance_windows(samples) for samples in recordings]).split(1)
    ways: dict[str, Callable[[Tensor], Any]] = {"torch float32": model}
    ways |= {f"{OURS} {p}": fastrnn.freeze(model, getattr(torch, p)) for p in PRECISIONS}
    if find_spec("torch.ao.quantization"):
        with warnings.catch_warnings(action="ignore"):
            quantise = import_module("torch.ao.quantization").quantize_dynamic
            ways["torch int8"] = quantise(model, {nn.LSTM})
    if find_spec("onnx") and find_spec("onnxruntime"):
        exported = runtimes.to_onnx(model, windows[:1])
        for name, file in (("float32", exported), ("int8", runtimes.quantised_onnx(exported))):
            run = runtimes.onnx_session(file).run
            ways[f"ONNX Runtime {name}"] = lambda x, run=run: run(None, {"x": x.numpy()})[0]  # type: ignore[misc]
    found = {n: torch.cat([torch.as_tensor(way(x)) for x in windows]) for n, way in ways.items()}
    timings = race({name: partial(way, windows[0]) for name, way in ways.items()}, _CPU, seconds)
    return {
        name: {
            "cosine": torch.cosine_similarity(found[name], found["torch float32"]).min().item(),
            "seconds": timings[name].seconds,
        }
        for name in ways
    }


def voice_detector(data: Path, recordings: list[Tensor], seconds: float) -> Record:
    """Each way's largest change in the probability of speech, and its latency for 32 ms of it."""
    model = speech.VoiceDetector(data / "silero_vad_16k.safetensors").eval()
    chunks = torch.cat(recordings).unfold(0, 576, 512).contiguous().split(1)
    ways: dict[str, Callable[[Tensor, Any], Any]] = {"torch float32": model}
    ways |= {f"{OURS} {p}": fastrnn.freeze(model, getattr(torch, p)) for p in PRECISIONS}
    if find_spec("onnxruntime"):
        run = runtimes.onnx_session((data / "silero_vad_16k_op15.onnx").read_bytes()).run
        rate, zeros = torch.tensor(speech.RATE).numpy(), torch.zeros(2, 1, 128).numpy()
        ways["its ONNX file"] = lambda x, state: run(
            None, {"input": x.numpy(), "state": zeros if state is None else state, "sr": rate}
        )

    def stream(way: Callable[[Tensor, Any], Any]) -> Tensor:
        state, found = None, []
        for chunk in chunks:
            probability, state = way(chunk, state)
            found.append(probability.item())
        return torch.tensor(found)

    expected = stream(model)
    return {
        name: {
            "error": (stream(way) - expected).abs().max().item(),
            "latency": latency(partial(way, chunks[0]), None, seconds),
        }
        for name, way in ways.items()
    }


def _by_precision(
    model: nn.Module, job: Callable[[Any], Any], items: int, seconds: float
) -> Record:
    """The items a second of `job(model)`, as it is and frozen."""
    ways = {"not frozen": model} | {p: fastrnn.freeze(model, getattr(torch, p)) for p in PRECISIONS}
    timings = race({name: partial(job, way) for name, way in ways.items()}, _CPU, seconds)
    return {name: items / timing.seconds for name, timing in timings.items()}


def translator(folder: Path, source: Path, seconds: float) -> Record:
    model = NMT.load(folder)
    text = [t for t in map(model.vocab.tokenizer.split_source, read_lines(source)) if t][:300]
    few = text[:50]
    return {
        "Translator, sentences in batches": _by_precision(
            model, lambda way: way.translate(text, n_best=1), len(text), seconds
        ),
        "Translator, one sentence at a time": _by_precision(
            model, lambda way: [way.translate([s], n_best=1) for s in few], len(few), seconds
        ),
    }


def reader(folder: Path, file: Path, seconds: float) -> Record:
    model, questions = GNR.load(folder), answerable(read_squad(file, Flaws(), ids=False))[:500]
    pairs = list(model.encode((question.text, question.passage) for question in questions))
    rates = _by_precision(
        model, lambda way: list(way.answer_encoded(pairs, Search(), 1)), len(pairs), seconds
    )
    return {"Reader, questions in batches": rates}


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    add("--only", default="", metavar="REGEX", help="the shapes and models whose names match")
    add("--threads", type=int, nargs="+", default=sorted({1, torch.get_num_threads()}))
    add("--random", type=int, default=9, metavar="N", help="how many random shapes")
    add("--seed", type=int, default=0, help="of the random shapes")
    add("--seconds", type=float, default=0.5, help="the least time for each race")
    add("--speech", type=Path, default=speech.SPEECH, metavar="DIR", help="of 16 kHz recordings")
    add(
        "--translator", type=Path, nargs=2, metavar=("DIR", "F"), help="a checkpoint, and sentences"
    )
    add("--reader", type=Path, nargs=2, metavar=("DIR", "F"), help="a checkpoint, and SQuAD JSON")
    add("--json", type=Path, metavar="F", help="also write the results here")
    args, wanted = parser.parse_args(argv), lambda name: re.search(args.only, str(name))
    try:
        if args.json:
            check_replaceable(args.json)
    except ValueError as error:
        parser.error(f"--json {args.json}: {error}")

    machine = describe_machine(_CPU, torch.float32, machine_rates(_CPU, torch.float32))
    results: Record = {"machine": machine, "rows": []}
    results["machine"] |= {n: version(n) for n in ("onnxruntime", "openvino") if find_spec(n)}
    for threads in args.threads:
        warm_up(threads)
        for shape in filter(wanted, SHAPES + random_shapes(args.random, args.seed)):
            print(f"{shape}, threads: {threads}", file=sys.stderr)
            results["rows"].append(measure(shape, args.seconds))
    torch.set_num_threads(1)
    recordings = speech.recordings(args.speech)
    for name, run, path in (
        ("speaker encoder", speaker_encoder, speech.package_file("resemblyzer", "pretrained.pt")),
        ("voice detector", voice_detector, speech.package_file("silero_vad", "data")),
    ):
        if path and recordings and wanted(name):
            results[name] = run(path, recordings, args.seconds)
        elif wanted(name):
            print(f"The {name} is left out: see benchmarks/speech.py", file=sys.stderr)
    for time_model, paths in ((translator, args.translator), (reader, args.reader)):
        if paths:
            results.setdefault("models", {}).update(time_model(paths[0], paths[1], args.seconds))
    if args.json:
        args.json.write_text(rounded_json(results, indent=1) + "\n")
    print_tables(results)


if __name__ == "__main__":
    main()
