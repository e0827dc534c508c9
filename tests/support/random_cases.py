"""For each op, a function from a `random.Random` to a small valid case."""

from functools import partial

from fastrnn import masked_softmax
from tests.support.cases import (
    Case,
    attention_decoder,
    beam_step,
    cross_entropy_over_beam,
    kmax_seq_score,
    masked_attention,
    selection,
    vocab_cross_entropy,
)
from tests.support.cases import masked_softmax as softmax
from tests.support.layers import layer_case, step_case


def size(draw, most, least=0):
    """Often tiny, or beside a multiple of a vector's width."""
    edges = [edge + step for edge in (4, 8, 16, 32, 64, 128, 256) for step in (-1, 0, 1)]
    choice = draw.choice([draw.randint(0, 3), draw.choice(edges), draw.randint(least, most)])
    return choice if least <= choice <= most else draw.randint(least, most)


def lengths(draw, rows, longest, least=0):
    return [size(draw, longest, least) for _ in range(rows)]


def flip(draw):
    return draw.random() < 0.5


def groups(draw, rows):
    cuts = sorted(draw.randint(0, rows) for _ in range(draw.randint(0, 3)))
    return [end - start for start, end in zip([0, *cuts], [*cuts, rows], strict=True)]


def draw_layer(cell, draw):
    """ReLU is left to the table: a unit that rounding moves across zero gets another gradient."""
    hidden = size(draw, 70, 1)
    if draw.random() < 0.15:
        sizes = (size(draw, 40, 1), hidden, size(draw, 19))
        return step_case(cell, "step", *sizes, bias=flip(draw), state_scale=int(flip(draw)))
    form = draw.choice(["dense", "lengths", "packed", "ragged"])
    least = int(form == "packed")
    counts = lengths(draw, size(draw, 19, least), 5, least)
    directions = draw.choice([1, 2])
    options = {name: flip(draw) for name in ("bias", "state", "resets", "batch_first")}
    if cell == "lstm":
        options |= {name: flip(draw) for name in ("peepholes", "return_cells")}
        options["projection"] = draw.choice([0, 0, size(draw, hidden - 1)])
    return layer_case(
        cell,
        form,
        size(draw, 40, 1),
        hidden,
        counts[:1] * len(counts) if form == "dense" else counts,
        form,
        directions=directions,
        reverse=directions == 1 and flip(draw),
        **options,
    )


def draw_softmax(draw):
    rows, width = size(draw, 9), size(draw, 300)
    counts, shape = lengths(draw, rows, width), (rows, *lengths(draw, draw.randint(0, 2), 3), width)
    if flip(draw):
        return Case("ragged", masked_softmax, lambda: (softmax.ragged(counts),))
    mask_shape = (rows, *[1] * (len(shape) - 2), width)
    masked = softmax.with_mask(shape, mask_shape, counts if flip(draw) else None)
    build = draw.choice([softmax.with_lengths(shape, counts), masked])
    return Case("padded", softmax.padded, build)


def draw_attention(draw):
    rows = size(draw, 6)
    queries = draw.choice([None, size(draw, 70), lengths(draw, rows, 20)])
    sizes = (queries, lengths(draw, rows, 70), size(draw, 70, 1), size(draw, 70, 1))
    padded = masked_attention.padded(*sizes, holes=flip(draw))
    function = partial(masked_attention.attend, return_weights=flip(draw))
    return Case("attention", function, draw.choice([padded, masked_attention.ragged(*sizes)]))


def draw_kmax(draw):
    fill = draw.choice([{}, {"fill": kmax_seq_score.specials}, {"fill": kmax_seq_score.rising}])
    counts = lengths(draw, size(draw, 6), draw.choice([40, 1500]))
    return kmax_seq_score.case("kmax", counts, size(draw, 130, 1), **fill)


def draw_selection(draw):
    counts, k = lengths(draw, size(draw, 9), 20), size(draw, 9)
    nesting, trailing = groups(draw, len(counts)), lengths(draw, draw.randint(0, 2), 17)
    if flip(draw):
        return selection.rows_case("rows", counts, nesting, trailing, k)
    omit = draw.choice([None, "starts", "ends"])
    return selection.slices_case("slices", counts, draw.choice([None, nesting]), trailing, k, omit)


def draw_beam_loss(draw):
    return cross_entropy_over_beam.case(
        "beam loss",
        size(draw, 5),
        lengths(draw, draw.randint(1, 3), 5),
        draw.choice(["none", "sum"]),
        longest=size(draw, 40, 1),
        nested=flip(draw),
    )


def draw_decoder(draw):
    rows = size(draw, 17)
    sizes = (size(draw, 20), size(draw, 40, 1), lengths(draw, rows, 4), lengths(draw, rows, 35))
    dropout = flip(draw)
    return attention_decoder.case(
        "decoder", *sizes, dropout=dropout, state=dropout or flip(draw), bias=flip(draw)
    )


def draw_vocabulary_loss(draw):
    function = vocab_cross_entropy.loss(
        reduction=draw.choice(["none", "sum", "mean"]), label_smoothing=draw.choice([0.0, 0.1])
    )
    sizes = (size(draw, 40), size(draw, 70), size(draw, 300, 1))
    build = vocab_cross_entropy.inputs(*sizes, bias=flip(draw), ignored=draw.choice([0.0, 0.3]))
    return Case("vocabulary loss", function, build)


def draw_beam_step(draw):
    shape = (size(draw, 4), size(draw, 9, 1), size(draw, 300, 2))
    rules = {
        "end": draw.choice([1, [1, 0]]),
        "max_length": draw.choice([3, [draw.randint(1, 4) for _ in range(shape[0])] or 3]),
        "early_stopping": draw.choice([None, None, True, False, "never"]),
    }
    if isinstance(rules["max_length"], list):
        rules["max_length"][0] = 3
    return beam_step.case(
        "beam step",
        shape,
        steps=draw.randint(1, 3),
        ban=draw.choice([0.0, 0.5]),
        n_best=size(draw, 5, 1) if rules["early_stopping"] is None else None,
        rules=draw.choice([(), rules]),
        penalty=draw.choice([0.0, 0.6, 1.0]),
    )


DRAWS = {
    "attention_decoder": draw_decoder,
    "beam_step": draw_beam_step,
    "cross_entropy_over_beam": draw_beam_loss,
    "gru": partial(draw_layer, "gru"),
    "kmax_seq_score": draw_kmax,
    "lstm": partial(draw_layer, "lstm"),
    "masked_attention": draw_attention,
    "masked_softmax": draw_softmax,
    "rnn": partial(draw_layer, "rnn_tanh"),
    "selection": draw_selection,
    "vocab_cross_entropy": draw_vocabulary_loss,
}
