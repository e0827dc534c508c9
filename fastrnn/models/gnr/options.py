"""The reader's options. `--help` lists them, so nothing here imports torch."""

from dataclasses import dataclass

from fastrnn.models.files import InputError
from fastrnn.models.options import Options, Settings, option

MAX_BEAM, MAX_UNPRUNED_BEAM = 1024, 64
UNSPACED_ANSWER_WORDS = 120


@dataclass(frozen=True)
class Config(Options):
    """The reader's shape."""

    embed_size: int = option(50, "width of the embeddings, if they are learned", 1, 16_384)
    hidden_size: int = option(64, "width of the question's and the passage's LSTMs", 1, 4096)
    span_size: int = option(32, "width of the LSTM over a candidate span", 1, 4096)
    question_layers: int = option(1, "depth of the question's BiLSTM", 1, 16)
    passage_layers: int = option(2, "depth of the passage's BiLSTM", 1, 16)
    dropout: float = option(0.25, "dropout on the embeddings and the encoders' outputs", 0, 0.99)
    max_answer_words: int = option(
        30,
        f"longest answer, in words and punctuation marks; unless given, {UNSPACED_ANSWER_WORDS} "
        "for a script without spaces, in which each character is a word",
        1,
        256,
    )


@dataclass(frozen=True)
class Search(Options):
    """How wide the search is."""

    beam_size: int = option(32, "paths kept at each step", 1, MAX_BEAM)
    prune: bool = option(
        True, "keep the best paths overall, not the best continuations of every path"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.prune and self.beam_size > MAX_UNPRUNED_BEAM:
            raise InputError(
                f"without pruning, beam_size must be at most {MAX_UNPRUNED_BEAM}, "
                f"got {self.beam_size}"
            )


SETTINGS = Settings(
    epochs=12, learning_rate=4e-3, weight_decay=0.05, decay=1.0, cooldown=0.5, average=0.998
)
TRAINING_SEARCH = Search(beam_size=16)
