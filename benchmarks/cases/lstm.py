"""The LSTM against `nn.LSTM`, on packed and on padded input."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

from benchmarks.cases import Case
from benchmarks.lengths import SQUAD_QUESTION, SQUAD_SENTENCE, TED, Lengths, uniform
from benchmarks.recurrent import Shape, dense, drawn_pair, ragged


def on_text(lengths: Lengths) -> Iterator[Case]:
    short = lengths.population.median() < 50
    yield ragged(lengths.name, Shape(256, 256, 1, 2, 32), lengths, quick=True)
    yield ragged(lengths.name, Shape(100, 128, 2, 2, 64 if short else 16), lengths)


def fixed() -> Iterator[Case]:
    """The two bundled models' encoders, then the shapes of public programs.

    Runs that would take many seconds have fewer layers or steps than in those programs.
    """
    yield ragged("TED", Shape(256, 256, 1, 2, 32), TED)
    yield ragged("SQuAD questions", Shape(300, 200, 3, 2, 32), SQUAD_QUESTION)
    yield ragged("SQuAD sentences", Shape(400, 200, 3, 2, 96), SQUAD_SENTENCE)
    yield ragged("Flair tagger", Shape(4196, 256, 1, 2, 32), uniform(5, 60))
    yield ragged("Stanza parser", Shape(2400, 400, 1, 2, 150), uniform(5, 60))
    yield ragged("Stanza lemmatiser", Shape(50, 100, 1, 2, 50), uniform(3, 20), quick=True)
    yield ragged("StyleTTS2", Shape(640, 256, 1, 2, 16), uniform(50, 512))
    yield ragged("Characters", Shape(50, 64, 1, 2, 512), uniform(1, 8))

    yield ragged("Stanza characters", Shape(100, 1024, 1, 1, 100), uniform(25, 50))
    yield ragged("pytorch-forecasting", Shape(16, 16, 1, 1, 64), uniform(1, 100))
    for steps in (250, 1000):
        yield ragged(f"Up to {steps} steps", Shape(32, 64, 1, 1, 16), uniform(steps // 2, steps))
    yield dense("Flair characters", Shape(100, 1024, 1, 1, 100), 50)
    yield dense("Flair characters", Shape(100, 2048, 1, 1, 100), 15)
    yield dense("pyannote", Shape(60, 128, 2, 2, 32), 589)
    yield dense("Kokoro", Shape(640, 256, 1, 2, 1), 256)
    yield dense("Silero VAD", Shape(128, 128, 1, 1, 1), 1, quick=True)
    yield dense("Open-Unmix", Shape(512, 256, 3, 2, 16), 259)
    yield dense("Hybrid Demucs", Shape(192, 192, 2, 2, 16), 200)
    yield dense("Hybrid Demucs", Shape(384, 384, 2, 2, 16), 200)
    yield dense("EnCodec", Shape(512, 512, 2, 1, 1), 750)
    yield dense("EasyOCR", Shape(256, 256, 1, 2, 1), 100, quick=True)
    yield dense("NeMo transducer", Shape(640, 640, 2, 1, 32), 1)
    yield dense("neuralhydrology", Shape(32, 128, 1, 1, 256), 365)
    yield dense("darts", Shape(1, 25, 1, 1, 32), 24, quick=True)
    yield dense("CleanRL", Shape(512, 128, 1, 1, 2), 128)
    yield dense("AWD-LSTM", Shape(400, 1152, 1, 1, 64), 72)
    yield dense("AWD-LSTM", Shape(1152, 400, 1, 1, 64), 72)
    yield dense("Bonito", Shape(1024, 1024, 1, 1, 96), 50)

    for steps in (4, 16, 64, 256, 1024):
        case = ragged(f"{steps} steps", Shape(128, 128, 1, 2, 16), uniform(steps // 2, steps))
        yield replace(case, group="BiLSTM by length")
    for hidden in (16, 32, 64, 128, 256, 512):
        case = ragged(f"{hidden} units", Shape(hidden, hidden, 1, 2, 16), uniform(32, 64))
        yield replace(case, group="BiLSTM by hidden size")


def drawn(draw: Random) -> Iterator[Case]:
    yield from drawn_pair(draw, "LSTM")
