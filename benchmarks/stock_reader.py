"""The reader in stock PyTorch: `nn.LSTM`, padded tensors and `topk`, with no loop over examples.

It saves the work that stock PyTorch lets it save. The question is projected once, and the span
encoder's reverse direction runs once over each sentence that holds a start.
"""

import copy
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, scaled_dot_product_attention
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastrnn
from fastrnn import Ragged
from fastrnn.models.gnr.batch import Batch
from fastrnn.models.gnr.network import ALIGNMENT_SCALE


class Padded(NamedTuple):
    """B questions of up to Q words, and passages of up to T words in up to S sentences."""

    questions: Tensor  # [B, Q]
    question_features: Tensor
    question_lengths: Tensor
    passages: Tensor  # [B, T]
    passage_features: Tensor
    passage_lengths: Tensor
    sentence_of: Tensor  # [B, T], and S at padding.
    firsts: Tensor  # [B, S]: each sentence's first word.
    sizes: Tensor  # [B, S], and 0 at padding.


def padded(batch: Batch) -> Padded:
    questions, nested = batch.questions, batch.passages
    words = Ragged(nested.values.values, nested.values.offsets[nested.offsets])
    sizes = Ragged(nested.values.lengths, nested.offsets).to_padded()
    sentence = nested.coordinates()[1].repeat_interleave(nested.values.lengths)
    return Padded(
        questions.to_padded(),
        questions.with_values(batch.question_features).to_padded(),
        questions.lengths,
        words.to_padded(),
        words.with_values(batch.passage_features).to_padded(),
        words.lengths,
        words.with_values(sentence).to_padded(sizes.shape[1]),
        (sizes.cumsum(1) - sizes).masked_fill(sizes == 0, 0),
        sizes,
    )


def rows_at(x: Tensor, positions: Tensor, example: Tensor | None = None) -> Tensor:
    """`x[example[i], positions[i, j]]`, by whole rows, which is much faster than `gather`."""
    if example is None:
        example = torch.arange(len(x), device=x.device)
    return embedding(positions + example[:, None] * x.shape[1], x.flatten(0, 1))


def run(lstm: nn.LSTM, x: Tensor, lengths: Tensor, pack: bool) -> Tensor:
    if not pack:
        return lstm(x)[0]
    packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(lstm(packed)[0], batch_first=True)[0]


class OneWayPair(nn.ModuleList):
    """A BiLSTM's directions apart. On CPU, padded input runs on oneDNN and packed input cannot."""

    def __init__(self, both: fastrnn.LSTM) -> None:
        sizes = (both.input_size, both.hidden_size)
        super().__init__(nn.LSTM(*sizes, batch_first=True) for _ in range(2))
        for target, source in zip(self.parameters(), both.parameters(), strict=True):
            target.data = source.detach().clone()

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        flip = (lengths[:, None] - 1 - torch.arange(x.shape[1], device=x.device)) % x.shape[1]
        return torch.cat([self[0](x)[0], rows_at(self[1](rows_at(x, flip))[0], flip)], 2)


class PackedBiLSTM(nn.Module):
    def __init__(self, both: fastrnn.LSTM) -> None:
        super().__init__()
        self.lstm = fastrnn.revert(copy.copy(both))
        self.lstm.flatten_parameters()

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        return run(self.lstm, x, lengths, pack=True)


class StockReader(nn.Module):
    """A copy of a `Network`, whose parameters come in the same order."""

    def __init__(self, network: Any, pack_texts: bool, pack_spans: bool) -> None:
        super().__init__()
        self.net = deepcopy(network)
        self.pack_spans = pack_spans
        for stack in (self.net.question_encoder, self.net.passage_encoder):
            kind = PackedBiLSTM if pack_texts else OneWayPair
            stack.layers = nn.ModuleList(kind(layer) for layer in stack.layers)
        self.net.span_encoder = OneWayPair(self.net.span_encoder)
        self.to(network.pool.device)  # Which lays the weights out for cuDNN.

    def stack(self, stack: Any, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        for depth, layer in enumerate(stack.layers):
            out = layer(x, lengths)
            x = stack.dropout(out + x if depth else out)
        return x, out

    def encode(self, b: Padded) -> tuple[Tensor, Tensor]:
        net, lengths = self.net, b.question_lengths
        (asked, keys), (read, queries) = net.embed(b.questions), net.embed(b.passages)
        asked_input = torch.cat([asked, b.question_features], 2)
        states, top = self.stack(net.question_encoder, asked_input, lengths)
        real = (torch.arange(keys.shape[1], device=keys.device) < lengths[:, None])[:, None]
        pooled = (states @ net.pool)[:, None].masked_fill(~real, -torch.inf).softmax(2) @ states
        last = edges(top, torch.zeros_like(lengths)[:, None], lengths[:, None])
        question = net.dropout(torch.cat([last, pooled], 2)[:, 0])
        values = net.align_value(torch.cat([states, asked], 2)).tanh()
        values = values + net.question_input(question)[:, None]
        aligned = scaled_dot_product_attention(queries, keys, values, real, scale=ALIGNMENT_SCALE)
        joined = (net.word_input(torch.cat([read, b.passage_features], 2)) + aligned).relu_()
        return question, self.stack(net.passage_encoder, joined, b.passage_lengths)[0]

    def score_ends(
        self, b: Padded, states: Tensor, starts: Tensor, real: Tensor, for_end: list[Tensor]
    ) -> Tensor:
        """[B, K, L] for the starts [B, K], of which `real` marks those that exist."""
        (ahead, behind), last_word = self.net.span_encoder, states.shape[1] - 1
        sentence = b.sentence_of.gather(1, starts).where(real, 0)
        after = (b.firsts + b.sizes).gather(1, sentence)
        lengths = (after - starts).where(real, 1)
        kept = lengths.clamp(max=self.net.config.max_answer_words)
        offset = torch.arange(int(kept.max()), device=starts.device)
        spans = rows_at(states, (starts[..., None] + offset).clamp(max=last_word).flatten(1))
        spans = run(
            ahead, spans.view(kept.numel(), len(offset), -1), kept.flatten(), self.pack_spans
        )
        scores = spans.reshape(len(starts), -1, spans.shape[2]) @ for_end[0][:, :, None]

        tails = torch.zeros_like(b.sizes).scatter_reduce(1, sentence, lengths, "amax")
        example, live = tails.nonzero().unbind(1)
        back = torch.arange(int(tails.max()), device=starts.device)
        words = ((b.firsts + b.sizes)[example, live, None] - 1 - back).clamp(min=0)
        read = run(behind, rows_at(states, words, example), tails[example, live], self.pack_spans)
        by_word = (read @ for_end[1][example, :, None]).flatten()
        row = ((tails > 0).flatten().cumsum(0) - 1).view_as(tails).gather(1, sentence)
        at = row[..., None] * len(back) + (lengths[..., None] - 1 - offset).clamp(min=0)
        scores = scores.view_as(at) + by_word.take(at)
        return scores.masked_fill(offset >= kept[..., None], -torch.inf)

    def forward(self, b: Padded, width: int, gold: Tensor | None) -> tuple[Tensor | None, Tensor]:
        """Each example's loss, given `gold`, and the score of its best path."""
        question, states = self.encode(b)
        scorers = self.net.scorers(question).split(self.net.scorer_sizes, 1)
        first = edges(states, b.firsts, b.sizes) @ scorers[0][:, :, None]
        first = first[..., 0].masked_fill(b.sizes == 0, -torch.inf)
        sentence_totals, sentences = best(first, width)
        kept = first.new_full((len(first), first.shape[1] + 1), -torch.inf)
        second = kept.scatter(1, sentences, sentence_totals).gather(1, b.sentence_of)
        second = second + (states @ scorers[1][:, :, None])[..., 0]
        start_totals, starts = best(second, width)
        ends = self.score_ends(b, states, starts, start_totals.isfinite(), scorers[2:])
        third = (start_totals[..., None] + ends).flatten(1)
        totals, spans = best(third, width)
        if gold is None:
            return None, totals[:, 0]

        sentence, start, end = gold.split(1, 1)
        start = start + b.firsts.gather(1, sentence)
        span = (starts == start).int().argmax(1, keepdim=True) * ends.shape[2] + end
        steps = [(first, sentences, sentence), (second, starts, start), (third, spans, span)]
        loss, alive = first.new_zeros(len(first)), torch.ones_like(sentence, dtype=torch.bool)
        for scores, chosen, right in steps:
            on_beam = (chosen == right).any(1, keepdim=True)
            own = scores.gather(1, right.where(alive, 0))
            paths = torch.cat([scores.gather(1, chosen), own.masked_fill(on_beam, -torch.inf)], 1)
            loss = (paths.logsumexp(1) - own[:, 0]).where(alive[:, 0], loss)
            alive = alive & on_beam
        return loss, totals[:, 0]


def edges(states: Tensor, firsts: Tensor, sizes: Tensor) -> Tensor:
    """The forward state at the end of each run of words, and the reverse one at its start."""
    halves = states.reshape(len(states), -1, states.shape[2] // 2)
    where = torch.stack([2 * (firsts + sizes - 1).clamp(min=0), 2 * firsts + 1], 2)
    return rows_at(halves, where.flatten(1)).view(*firsts.shape, -1)


def best(scores: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return scores.topk(min(width, scores.shape[1]))
