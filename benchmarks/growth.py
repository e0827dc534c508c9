"""How time and memory grow when one size grows tenfold: `python -m benchmarks.growth`."""

from collections.abc import Callable

import torch

import fastrnn
from benchmarks.cases import (
    Case,
    attention_decoder,
    beam_step,
    cross_entropy_over_beam,
    kmax_seq_score,
    masked_attention,
    masked_softmax,
    reader,
    selection,
    translator,
    vocab_cross_entropy,
)
from benchmarks.lengths import MULTI30K, SQUAD_SENTENCE, Lengths, uniform
from benchmarks.measure import peak_memory, race, warm_up
from benchmarks.recurrent import Shape, ragged
from benchmarks.runner import MODES, job_for

CPU = torch.device("cpu")


def _up_to(longest: int) -> Lengths:
    return uniform(longest // 2, longest)


def _lstm(batch: int, steps: int) -> Case:
    return ragged("", Shape(128, 128, 1, 2, batch), _up_to(steps))


# Each takes the factor by which its size grows.
GROWN: dict[str, Callable[[int], Case]] = {
    "LSTM, length": lambda n: _lstm(32, 40 * n),
    "LSTM, batch": lambda n: _lstm(32 * n, 40),
    "Softmax, length": lambda n: masked_softmax.case(_up_to(200 * n), 32, 100),
    "Attention, keys": lambda n: masked_attention.case("", _up_to(50 * n), 32, 50, 128, 128),
    "Attention, batch": lambda n: masked_attention.case("", _up_to(50), 32 * n, 50, 128, 128),
    "kmax, length": lambda n: kmax_seq_score.case("", 256, _up_to(500 * n), 8),
    "kmax, k": lambda n: kmax_seq_score.case("", 256, _up_to(5000), 32 * n),
    "Selection, batch": lambda n: selection.case(False, 32 * n, SQUAD_SENTENCE, 4, 400),
    "Beam loss, batch": lambda n: cross_entropy_over_beam.case(32 * n, SQUAD_SENTENCE, 32, True),
    "Beam loss, beam": lambda n: cross_entropy_over_beam.case(32, SQUAD_SENTENCE, 32 * n, True),
    "Decoder, target length": lambda n: attention_decoder.decoder(
        "", 256, 256, 32, _up_to(20 * n), MULTI30K
    ),
    "Decoder, batch": lambda n: attention_decoder.decoder("", 256, 256, 32 * n, MULTI30K),
    "Vocabulary loss, words": lambda n: vocab_cross_entropy.case(450, 256, 6000 * n),
    "Vocabulary loss, tokens": lambda n: vocab_cross_entropy.case(450 * n, 256, 6000),
    "Beam step, words": lambda n: beam_step.case(64, 5, 6000 * n),
    "Beam step, beam": lambda n: beam_step.case(64, 5 * n, 6000),
    "Translator, words": lambda n: translator.training("loss", MULTI30K, (6000 * n, 6000 * n)),
    "Translator's search, batch": lambda n: translator.search(16 * n, MULTI30K, (6000, 6000)),
    "Reader, batch": lambda n: reader.case("default", 16 * n),
}


def _row(name: str, case_for: Callable[[int], Case]) -> str:
    torch.manual_seed(0)
    problems = [case_for(factor).build(CPU, torch.float32) for factor in (1, 10)]
    mode = MODES[len(problems[0].work) - 1]
    with torch.set_grad_enabled(mode == "training"):
        jobs = {str(i): job_for(problem.ours, problem, mode) for i, problem in enumerate(problems)}
        small, large = (timing.seconds for timing in race(jobs, CPU, 0.5).values())
        memory = " to ".join(f"{peak_memory(job, CPU) / 1e6:.1f}" for job in jobs.values())
    work = problems[1].work[-1] / problems[0].work[-1]
    return f"| {name} | {work:.1f}x | {large / small:.1f}x | {memory} |"


@torch.no_grad()
def _long_inference(steps: int) -> str:
    module, x = fastrnn.LSTM(32, 64, bidirectional=True), torch.randn(steps, 1, 32)
    return f"{peak_memory(lambda: module(x), CPU) / 1e6:.1f} MB at {steps:,} steps"


def main() -> None:
    warm_up(torch.get_num_threads())
    print("| Tenfold | Work | Time | Memory, MB |\n|---|---|---|---|")
    for name, case_for in GROWN.items():
        print(_row(name, case_for), flush=True)
    print("\nLSTM inference:", ", ".join(map(_long_inference, (10**4, 10**5, 10**6))))


if __name__ == "__main__":
    main()
