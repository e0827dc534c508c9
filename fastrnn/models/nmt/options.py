"""The translator's options. `--help` lists them, so nothing here imports torch."""

from dataclasses import dataclass

from fastrnn._limits import LARGEST_PENALTY, LONGEST_HYPOTHESIS, WIDEST_BEAM
from fastrnn.models.options import Options, Settings, option

SETTINGS = Settings(
    epochs=7,
    batch_size=64,
    bucket=4,
    learning_rate=3e-3,
    weight_decay=0.05,
    cooldown=0.4,
    average=0.995,
)
# How a solution of the course joins the attention's output and the decoder's state.
ORDERS = ("attention-first", "hidden-first")


@dataclass(frozen=True)
class Config(Options):
    """The translator's shape, vocabulary and loss."""

    embed_size: int = option(256, "width of the embeddings", 1, 16_384)
    hidden_size: int = option(256, "width of the LSTMs", 1, 16_384)
    dropout: float = option(0.3, "dropout on the decoder's output", 0, 0.99)
    embedding_dropout: float = option(0.2, "dropout on both embeddings", 0, 0.99)
    encoder_dropout: float = option(0.1, "dropout on the encoder's output", 0, 0.99)
    tie_embeddings: bool = option(
        True, "use the target embedding as the output matrix, if both widths agree"
    )
    label_smoothing: float = option(0.1, "share of the target spread over all words", 0, 1)
    subwords: int = option(0, "learn this many SentencePiece subwords; 0 for words", 0, 10**6)
    vocab_size: int = option(50_000, "most words kept for each language", 1)
    min_count: int = option(2, "rarer words become <unk>", 1)
    max_tokens: int = option(250, "leave out pairs with a longer side", 1, 10_000)


@dataclass(frozen=True)
class Search(Options):
    """How lines are translated."""

    beam_size: int = option(5, "hypotheses kept at each step; 1 is greedy", 1, WIDEST_BEAM)
    length_penalty: float = option(
        1.0, "a score is the log-probability over length ** X", -LARGEST_PENALTY, LARGEST_PENALTY
    )
    max_length: int = option(
        0,
        "most tokens in a translation; 0 for at least twice the source's, plus 10",
        0,
        LONGEST_HYPOTHESIS,
    )
