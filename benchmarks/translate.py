"""Times a trained translator's beam search beside the course's, on a file of source sentences.

python -m benchmarks.translate DIR FILE
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.cases import Contender
from benchmarks.course_nmt import CourseNMT
from benchmarks.measure import warm_up
from benchmarks.onednn import also_on_onednn
from fastrnn.beams import WIDEST_BEAM
from fastrnn.models import NMT, Hypothesis, InputError
from fastrnn.models.files import read_lines


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.translate", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="from `fastrnn nmt train`")
    parser.add_argument("source", type=Path, help="a sentence on each line")
    parser.add_argument("--beam-size", type=int, default=5)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    try:
        model = NMT.load(options.checkpoint).to(options.device)
        lines = map(model.vocab.tokenizer.split_source, read_lines(options.source))
        sentences = [tokens for tokens in lines if tokens]
    except (InputError, OSError) as error:
        parser.error(str(error))
    if not 1 <= options.beam_size <= min(len(model.vocab.tgt), WIDEST_BEAM):
        parser.error(
            f"--beam-size must be from 1 to the vocabulary's size, and {WIDEST_BEAM} at most"
        )
    if not sentences:
        parser.error(f"{options.source} holds no text")
    course, width = CourseNMT(model), options.beam_size
    stock = {"course": Contender(lambda text: [course.beam_search(s, width, 70) for s in text])}
    baselines = also_on_onednn(stock, torch.device(options.device), torch.float32)
    ours: dict[str, Callable[[list[list[str]]], list[list[Hypothesis]]]] = {
        "fastrnn": lambda text: model.translate(text, width, 70, 0.0),
        "  n_best=1": lambda text: model.translate(text, width, 70, 0.0, n_best=1),
        "  one at a time": lambda text: [model.translate([s], width, 70, 0.0)[0] for s in text],
        "  length_penalty=1": lambda text: model.translate(text, width, 70, 1.0),
        "  length_penalty=1, n_best=1": lambda text: model.translate(text, width, 70, n_best=1),
    }
    warm_up(torch.get_num_threads())
    print(f"{len(sentences)} sentences, width {width}, {options.device}")
    print(f"{'':<30}{'sentences/s':>12}{'ratio':>8}{'same best':>11}")
    rates, best = {}, {}
    for name, way in (baselines | {name: Contender(call) for name, call in ours.items()}).items():
        if isinstance(way, str):
            print(f"{name} is left out: {way}")
            continue
        with way.setting():
            way.call(sentences[:8])
            start = time.perf_counter()
            best[name] = [found[0].tokens for found in way.call(sentences)]
            rates[name] = len(sentences) / (time.perf_counter() - start)
        same = sum(map(list.__eq__, best[name], best["course"])) / len(sentences)
        ratio = rates[name] / max(rates[other] for other in rates if other in baselines)
        print(f"{name:<30}{rates[name]:>12.1f}{ratio:>7.1f}x{same:>11.1%}")


if __name__ == "__main__":
    main()
