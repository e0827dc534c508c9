"""The attentional decoder against the CS224n translator's loop over steps, in stock PyTorch.

Both sides start from the encoder's states, so projecting them to keys and values is timed too.
"""

from collections.abc import Iterator
from random import Random
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cases import Case, Contender, Problem, sizes_within
from benchmarks.lengths import MULTI30K, TED, Lengths, uniform
from benchmarks.onednn import also_on_onednn
from fastrnn import Ragged, attention_decoder


def _problem(
    width: int, hidden: int, targets: Tensor, sources: Tensor, device: Any, dtype: Any
) -> Problem:
    where = {"device": device, "dtype": dtype}
    cell = nn.LSTMCell(width + hidden, hidden, **where)
    to_keys = nn.Linear(2 * hidden, hidden, bias=False, **where)
    combine = nn.Linear(3 * hidden, hidden, bias=False, **where)
    parameters = [*cell.parameters(), to_keys.weight, combine.weight]
    x = Ragged.from_lengths(torch.randn(int(targets.sum()), width, **where), targets)
    encoded = Ragged.from_lengths(torch.randn(int(sources.sum()), 2 * hidden, **where) / 2, sources)
    state = tuple(torch.randn(2, len(targets), hidden, **where) / 2)
    padding = (torch.arange(encoded.max_length) >= sources[:, None]).to(device)

    def fused(x: Ragged, encoded: Ragged, state: tuple[Tensor, Tensor]) -> Tensor:
        context_block, h_block = combine.weight.split([2 * hidden, hidden], 1)
        keys = encoded.with_values(to_keys(encoded.values))
        values = encoded.with_values(encoded.values @ context_block.T)
        weights = (cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
        return attention_decoder(x, keys, values, state, *weights, h_block).values

    def loop(x: Tensor, encoded: Tensor, state: tuple[Tensor, Tensor]) -> Tensor:
        keys, outputs = to_keys(encoded), [torch.zeros_like(state[0])]
        for word in x.unbind():
            state = cell(torch.cat([word, outputs[-1]], 1), state)
            scores = torch.bmm(keys, state[0][:, :, None]).squeeze(2)
            weights = scores.masked_fill(padding, -torch.inf).softmax(1)
            context = torch.bmm(weights[:, None], encoded).squeeze(1)
            outputs.append(combine(torch.cat([context, state[0]], 1)).tanh())
        return torch.stack(outputs[1:], 1)

    def padded(x: Ragged, encoded: Ragged, state: Any) -> tuple[Any, ...]:
        return x.to_padded().transpose(0, 1).contiguous(), encoded.to_padded(), state

    baseline = Contender(loop, padded, lambda out: out[x.coordinates()], parameters)
    terms = int(targets.sum()) * (4 * width + 9 * hidden) + int(sources.sum()) * 4 * hidden
    forward = 2.0 * hidden * (terms + 2 * int((targets * sources).sum()))
    ours, work = Contender(fused, parameters=parameters), (forward, 3 * forward)
    baselines = also_on_onednn({"step loop": baseline}, device, dtype)
    return Problem(
        (x, encoded, state), ours, baselines, "matrix", work, x.max_length, compiles=False
    )


def decoder(
    user: str,
    width: int,
    hidden: int,
    batch: int,
    targets: Lengths,
    sources: Lengths | None = None,
    quick: bool = False,
) -> Case:
    def build(*where: Any) -> Problem:
        rows = targets.sample(batch), (sources or targets).sample(batch)
        return _problem(width, hidden, *rows, *where)

    return Case("Attentional decoder", f"{user} {width}>{hidden} B{batch}", build, quick)


def on_text(lengths: Lengths) -> Iterator[Case]:
    """Sentences are translated; from a passage comes a sentence."""
    short = bool(lengths.population.median() < 50)
    yield decoder(lengths.name, 256, 256, 32, lengths if short else TED, lengths, quick=short)


def fixed() -> Iterator[Case]:
    yield decoder("Equal lengths", 256, 256, 32, uniform(14, 14), uniform(13, 13))
    yield decoder("One sentence", 256, 256, 1, uniform(14, 14), uniform(13, 13))
    yield decoder("Large batch", 256, 256, 256, MULTI30K)
    yield decoder("TED", 500, 500, 64, TED)
    yield decoder("Inflection", 50, 100, 50, uniform(3, 20))
    yield decoder("Summaries", 128, 256, 16, uniform(30, 100), uniform(300, 400))


def drawn(draw: Random) -> Iterator[Case]:
    hidden, batch, steps = sizes_within(draw, 2e5, (16, 600), (1, 100), (4, 60))
    lengths = uniform(steps // 4, steps)
    yield decoder(lengths.name, draw.randint(8, hidden), hidden, batch, lengths)
