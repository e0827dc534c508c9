"""The reader's network: from a batch of word ids to the three steps of a search."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fastrnn.models.gnr.batch import PASSAGE_FEATURES, QUESTION_FEATURES, Batch, Layout
from fastrnn.models.gnr.indices import Integers, lengths_of, longest, runs, upload
from fastrnn.models.gnr.options import Config, Search
from fastrnn.models.gnr.search import Choice, Step, fetch
from fastrnn.modules import LSTM
from fastrnn.ops._dropout import Dropout
from fastrnn.ops.masked_attention import masked_attention
from fastrnn.ops.rnn.functional import lstm
from fastrnn.ragged import Ragged

# Vectors barely tell "who" from "when", so the commonest words get a few learned numbers as well.
COMMON_WORDS, COMMON_SIZE = 1000, 14
ALIGNMENT_SCALE = 0.5


class _Spans(NamedTuple):
    """The kept starts, in rising order. Words are counted over the whole batch."""

    start: Integers
    after: Integers  # The word after its sentence's last.
    example: Integers


class Network(nn.Module):
    """Scores sentences, start words and end words, each by a vector drawn from the question."""

    def __init__(self, words: int, config: Config) -> None:
        super().__init__()
        self.config = config
        hidden, state = config.hidden_size, 2 * config.hidden_size
        word = config.embed_size + COMMON_SIZE
        self.vectors = nn.Embedding(words, config.embed_size)
        self.common = nn.Embedding(COMMON_WORDS + 1, COMMON_SIZE, padding_idx=COMMON_WORDS)
        self.dropout = Dropout(config.dropout)
        self.question_encoder = Stack(word + QUESTION_FEATURES, config.question_layers, config)
        self.pool = nn.Parameter(torch.zeros(state))
        self.align_key = nn.Linear(word, hidden)
        self.align_value = nn.Linear(state + word, state)
        self.word_input = nn.Linear(word + PASSAGE_FEATURES, state)
        self.question_input = nn.Linear(2 * state, state)
        self.passage_encoder = Stack(state, config.passage_layers, config)
        self.scorer_sizes = [state, state, config.span_size, config.span_size]
        self.scorers = nn.Linear(2 * state, sum(self.scorer_sizes))
        self.span_encoder = LSTM(state, config.span_size, bidirectional=True)
        with torch.no_grad():  # The few features say more than the many numbers of a vector.
            self.word_input.weight[:, word:] *= 4

    def forward(self, batch: Batch, search: Search) -> list[Step]:
        """On a GPU this synchronises twice: for sentences' and starts' scores, then ends'."""
        layout, width = batch.layout, search.beam_size
        question, states = self.encode(batch)
        sizes = [sum(self.scorer_sizes[:2]), sum(self.scorer_sizes[2:])]
        for_text, for_ends = _widened(self.scorers(question)).split_with_sizes(sizes, 1)
        scores = _score_text(states, for_text, layout)
        sizes = [len(layout.sentences) - 1, states.shape[0]]
        sentence_scores, word_scores = scores.split_with_sizes(sizes)

        read, nothing = fetch(scores), Choice.start(len(layout.passages) - 1)
        sentences = nothing.advance(read[: sizes[0]], layout.passages, width, prune=False)
        first, after = (layout.sentences[side:][sentences.entries] for side in (0, 1))
        words, offsets = runs(first, after - first)
        starts = sentences.advance(read[sizes[0] :][words], offsets, width, search.prune)

        spans = _Spans(words[starts.entries], after[starts.rows], starts.example())
        end_scores, offsets = self.score_ends(states, spans, for_ends)
        ends = starts.advance(fetch(end_scores), offsets, width, search.prune)
        return [
            Step(sentence_scores, sentences),
            Step(word_scores, starts, layout.sentences),
            Step(end_scores, ends),
        ]

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each question's vector, and a state for each word of `batch.passages`."""
        layout, ids = batch.layout, [batch.questions.values, batch.passages.values.values]
        bounds = [layout.questions, layout.sentences[layout.passages]]
        example = np.arange(len(layout.questions) - 1).repeat(lengths_of(layout.questions))
        *offsets, question_of = upload([*bounds, example], ids[0].device)
        questions, passages = map(Ragged, ids, offsets, map(longest, bounds))

        sizes = [part.shape[0] for part in ids]
        words, compared = self.embed(torch.cat(ids))
        asked, read = words.split_with_sizes(sizes)
        keys, queries = compared.split_with_sizes(sizes)
        asked_input = torch.cat([asked, batch.question_features.to(asked.dtype)], 1)
        states, last = self.question_encoder(questions.with_values(asked_input))
        pooled = masked_attention(self.pool.expand(len(states), -1), states, states)
        question = self.dropout(torch.cat([*last.unbind(), pooled], 1))

        # One layer joins a passage word with its features, its alignment and the question's
        # vector. The last two are projected before they are spread over the passage: the weights of
        # an alignment sum to one, so whatever is added to all its values reaches every word.
        values = self.align_value(torch.cat([states.values, asked], 1)).tanh()
        values = values + _repeated(self.question_input(question), question_of)
        aligned = masked_attention(
            passages.with_values(queries),
            questions.with_values(keys),
            questions.with_values(values),
            scale=ALIGNMENT_SCALE,
        )
        joined = self.word_input(torch.cat([read, batch.passage_features.to(read.dtype)], 1))
        joined = joined.add_(aligned.values).relu_()
        del words, compared, asked, read, keys, queries, aligned  # A long passage's peak is next.
        return question, self.passage_encoder(passages.with_values(joined))[0].values

    def embed(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The words' embeddings, and what alignment compares them by."""
        words = torch.cat([self.vectors(ids), self.common(ids.clamp(max=COMMON_WORDS))], -1)
        return self.dropout(words), self.align_key(words).relu_()

    def score_ends(self, states: Tensor, spans: _Spans, scorers: Tensor) -> tuple[Tensor, Integers]:
        """A BiLSTM runs from each start to the end of its sentence. Its first words are scored.

        Returns the scores and their offsets. A sentence's suffixes share their input projection,
        and the whole of the reverse direction, over its *tail*: the suffix from its earliest start.
        """
        lengths = spans.after - spans.start
        earliest = np.ones(len(lengths), bool)
        earliest[1:] = spans.after[1:] != spans.after[:-1]
        words, tail_bounds = runs(spans.start[earliest], lengths[earliest])
        lengths = np.minimum(lengths, self.config.max_answer_words)
        places, bounds = runs(words.searchsorted(spans.start), lengths)
        ahead_scorer = (2 * spans.example).repeat(lengths)
        behind_scorer = (2 * spans.example[earliest] + 1).repeat(lengths_of(tail_bounds))
        arrays = [words, tail_bounds, places, bounds, np.concatenate([ahead_scorer, behind_scorer])]
        word, tail_offsets, place, offsets, scorer = upload(arrays, states.device)

        (w_ih, w_hh, b_ih, b_hh), reverse_weights = self.span_encoder.all_weights
        tails = Ragged(states.index_select(0, word), tail_offsets, longest(tail_bounds))
        gates = _repeated(linear(tails.values, w_ih, b_ih + b_hh), place)
        ahead = lstm(Ragged(gates, offsets, int(lengths.max())), [[None, w_hh]])[0].values
        del gates  # The largest tensor of an inference.
        behind = lstm(tails, [reverse_weights], reverse=True)[0].values
        both = _dot(torch.cat([ahead, behind]), scorers, scorer)
        ahead, behind = both.split_with_sizes([len(places), len(words)])
        return ahead + behind.index_select(0, place), bounds


class Stack(nn.Module):
    """BiLSTM layers. Each but the first adds its input to its output."""

    def __init__(self, input_size: int, layers: int, config: Config) -> None:
        super().__init__()
        hidden = config.hidden_size
        sizes = [input_size, *[2 * hidden] * (layers - 1)]
        self.layers = nn.ModuleList(LSTM(size, hidden, bidirectional=True) for size in sizes)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Ragged) -> tuple[Ragged, Tensor]:
        """Every state, and the top layer's last ones, `[2, B, hidden]`."""
        for depth, layer in enumerate(self.layers):
            out, (last, _) = layer(x)
            x = x.with_values(self.dropout(out.values.add_(x.values) if depth else out.values))
        return x, last


def _score_text(states: Tensor, scorers: Tensor, layout: Layout) -> Tensor:
    """Every sentence's score, then every word's as a start. `scorers` has a vector for each kind.

    A sentence is the forward state at its last word and the reverse one at its first.
    """
    sentences, passages, size = layout.sentences, layout.passages, states.shape[1]
    halves = np.empty((len(sentences) - 1, 2), np.int64)
    halves[:, 0], halves[:, 1] = 2 * sentences[1:] - 2, 2 * sentences[:-1] + 1
    own = np.arange(2 * len(passages) - 2)
    counts = np.concatenate([lengths_of(passages), lengths_of(sentences[passages])])
    arrays = [halves, np.concatenate([own[::2], own[1::2]]).repeat(counts)]
    half, scorer = upload(arrays, states.device)
    summaries = states.view(-1, size // 2).index_select(0, half).view(-1, size)
    return _dot(torch.cat([summaries, states]), scorers, scorer)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.itemsize < 4 else x


def _repeated(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]`. The backward pass sums a term for each copy, and bfloat16 would lose most."""
    return _widened(x).index_select(0, rows).to(x.dtype)


def _dot(x: Tensor, vectors: Tensor, which: Tensor) -> Tensor:
    """Each row of `x` times the vector that `which` names. An example has two, side by side."""
    named = vectors.reshape(-1, x.shape[1]).index_select(0, which)
    return (named * x if torch.is_grad_enabled() else named.mul_(x)).sum(1)
