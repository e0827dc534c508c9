"""sub_nested_seq and seq_slice against index arithmetic followed by one gather of the tokens."""

from collections.abc import Callable, Iterator
from functools import partial
from random import Random

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from benchmarks.cases import Case, Contender, Problem, sizes_within
from benchmarks.lengths import SENTENCES_PER_PASSAGE, SQUAD_SENTENCE, Lengths, uniform
from fastrnn import Ragged, kmax_seq_score, seq_slice, sub_nested_seq

GROUP = "Selection"

Gather = Callable[[Tensor, Tensor], Tensor]
# The same forward pass with different backward kernels.
GATHERS: dict[str, Gather] = {
    "index_select": lambda values, tokens: values.index_select(0, tokens),
    "embedding": lambda values, tokens: embedding(tokens, values),
}


def passages(batch: int, lengths: Lengths, *width: int) -> Ragged:
    sentences = SENTENCES_PER_PASSAGE.sample(batch)
    words = lengths.sample(int(sentences.sum()))
    rows = Ragged.from_lengths(torch.randn(int(words.sum()), *width), words)
    return Ragged.from_lengths(rows, sentences)


def choose(counts: Tensor, k: int) -> Tensor:
    """k different positions below each count, as a beam would keep them."""
    return kmax_seq_score(Ragged.from_lengths(torch.randn(int(counts.sum())), counts), k)[1]


def offsets_of(lengths: Tensor) -> Tensor:
    return pad(lengths.cumsum(0), (1, 0))


def copy_runs(gather: Gather, values: Tensor, begin: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    lengths = end - begin
    offsets = offsets_of(lengths)
    shift = (begin - offsets[:-1]).repeat_interleave(lengths)
    return gather(values, shift + torch.arange(len(shift), device=shift.device)), offsets


def stock_rows(gather: Gather, x: Ragged, indices: Tensor) -> tuple[Tensor, ...]:
    rows, valid = x.values, indices >= 0
    row = (indices + x.offsets[:-1, None]).masked_select(valid)
    copied = copy_runs(gather, rows.values, rows.offsets[row], rows.offsets[row + 1])
    return *copied, offsets_of(valid.sum(1))


def stock_suffixes(gather: Gather, x: Ragged, starts: Tensor) -> tuple[Tensor, ...]:
    rows, valid = x.values, starts >= 0
    begin = (starts + rows.offsets[:-1, None]).masked_select(valid)
    end = rows.offsets[1:, None].masked_select(valid)
    return *copy_runs(gather, rows.values, begin, end), offsets_of(valid.sum(1))[x.offsets]


def padded_rows(rows: Tensor, lengths: Tensor, groups: Tensor, indices: Tensor) -> tuple:
    valid = indices >= 0
    row = (indices + groups[:-1, None]).masked_select(valid)
    return rows.index_select(0, row), lengths[row], valid.sum(1)


PADDED_ROWS = Contender(
    padded_rows,
    prepare=lambda x, indices: (x.values.to_padded(), x.values.lengths, x.offsets, indices),
    finish=lambda out: Ragged.from_lengths(Ragged.from_padded(out[0], out[1]), out[2]),
)


def build(
    whole_rows: bool,
    batch: int,
    lengths: Lengths,
    k: int,
    width: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Problem:
    x = passages(batch, lengths, width)
    positions = choose((x if whole_rows else x.values).lengths, k).to(device)
    x = x.to(device, dtype)
    ours, stock = (sub_nested_seq, stock_rows) if whole_rows else (seq_slice, stock_suffixes)
    baselines = {name: Contender(partial(stock, gather)) for name, gather in GATHERS.items()}
    if whole_rows:
        baselines["index_select, given and giving padded rows"] = PADDED_ROWS
    read, written = x.innermost.values.nbytes, ours(x, positions).innermost.values.nbytes
    # Repeated tokens are read from memory once.
    forward = min(read, written) + written
    return Problem(
        (x, positions), Contender(ours), baselines, "copy", (forward, forward + written + read)
    )


def case(
    whole_rows: bool, batch: int, lengths: Lengths, k: int, width: int, quick: bool = False
) -> Case:
    name = f"{'rows' if whole_rows else 'slices'}, {lengths.name}, B{batch} k{k} W{width}"
    return Case(GROUP, name, partial(build, whole_rows, batch, lengths, k, width), quick)


def on_text(lengths: Lengths) -> Iterator[Case]:
    yield case(False, 32, lengths, 8, 16)


def fixed() -> Iterator[Case]:
    yield case(True, 32, SQUAD_SENTENCE, 4, 400, quick=True)
    yield case(True, 256, SQUAD_SENTENCE, 8, 400)
    yield case(False, 32, SQUAD_SENTENCE, 4, 400)
    yield case(False, 32, SQUAD_SENTENCE, 32, 400, quick=True)


def drawn(draw: Random) -> Iterator[Case]:
    batch, length, k, width = sizes_within(draw, 1e7, (1, 200), (4, 200), (1, 16), (1, 900))
    yield case(draw.random() < 0.5, batch, uniform(length // 4, length), k, width)
