"""The reader's network: from a batch of word ids to the three steps of a search."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fastrnn.models.gnr.batch import PASSAGE_FEATURES, QUESTION_FEATURES, Batch
from fastrnn.models.gnr.options import Config, Search
from fastrnn.models.gnr.search import Step, advance, no_steps
from fastrnn.modules import LSTM
from fastrnn.ops.lstm import lstm
from fastrnn.ops.masked_attention import masked_attention
from fastrnn.ops.selection import seq_slice, sub_nested_seq
from fastrnn.ragged import Ragged

# Vectors barely tell "who" from "when", so the commonest words get a few learned numbers as well.
COMMON_WORDS, COMMON_SIZE = 1000, 14
ALIGNMENT_SCALE = 0.5


class Network(nn.Module):
    """Scores sentences, start words and end words, each by a vector drawn from the question."""

    def __init__(self, words: int, config: Config) -> None:
        super().__init__()
        self.config = config
        hidden, state = config.hidden_size, 2 * config.hidden_size
        word = config.embed_size + COMMON_SIZE
        self.vectors = nn.Embedding(words, config.embed_size)
        self.common = nn.Embedding(COMMON_WORDS + 1, COMMON_SIZE, padding_idx=COMMON_WORDS)
        self.dropout = nn.Dropout(config.dropout)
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
        question, passages = self.encode(batch)
        for_sentence, for_start, *for_end = self.scorers(question).split(self.scorer_sizes, 1)
        width, nothing = search.beam_size, no_steps(len(passages), passages.device)
        sentences = advance(nothing, _dot(_summaries(passages), for_sentence), width, prune=False)
        kept = sub_nested_seq(passages, sentences.candidates)
        paths = sentences.paths(len(kept.values))
        starts = advance(paths, _dot(kept, for_start), width, search.prune)
        end_scores = self.score_ends(kept, starts.candidates, *for_end)
        paths = starts.paths(len(end_scores.values))
        return [sentences, starts, advance(paths, end_scores, width, search.prune)]

    def encode(self, batch: Batch) -> tuple[Tensor, Ragged]:
        """Each question's vector, and a state for each word of `batch.passages`."""
        questions, passages = batch.questions, _by_example(batch.passages, batch.longest_passage)
        asked, keys = self.embed(questions.values)
        read, queries = self.embed(passages.values)
        asked_input = torch.cat([asked, batch.question_features.to(asked.dtype)], 1)
        states, last = self.question_encoder(questions.with_values(asked_input))
        pooled = masked_attention(self.pool.expand(len(states), -1), states, states)
        question = self.dropout(torch.cat([last, pooled], 1))

        # One layer joins a passage word with its features, its alignment and the question's
        # vector. The last two are projected before they are spread over the passage: the weights of
        # an alignment sum to one, so whatever is added to all its values reaches every word.
        values = self.align_value(torch.cat([states.values, asked], 1)).tanh()
        values = values + _spread(self.question_input(question), questions)
        aligned = masked_attention(
            passages.with_values(queries),
            questions.with_values(keys),
            questions.with_values(values),
            scale=ALIGNMENT_SCALE,
        )
        joined = self.word_input(torch.cat([read, batch.passage_features.to(read.dtype)], 1))
        joined = joined.add_(aligned.values).relu_()
        encoded, _ = self.passage_encoder(passages.with_values(joined))
        return question, batch.passages.with_values(encoded.values)

    def embed(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The words' embeddings, and what alignment compares them by."""
        words = torch.cat([self.vectors(ids), self.common(ids.clamp(max=COMMON_WORDS))], -1)
        return self.dropout(words), self.align_key(words).relu_()

    def score_ends(
        self, sentences: Ragged, starts: Tensor, for_ahead: Tensor, for_behind: Tensor
    ) -> Ragged:
        """A BiLSTM runs from each start to the end of its sentence. Its first words are scored.

        A sentence's suffixes share their input projection, and the whole of the reverse direction.
        """
        chosen = starts >= 0
        earliest = starts.where(chosen, starts[:, :1]).amin(1, keepdim=True)
        tails = seq_slice(sentences, earliest)  # Nothing of a sentence without a start.
        started = chosen[:, 0].nonzero_static(size=len(tails.values))[:, 0]
        starts = (starts - earliest).where(chosen, -1).index_select(0, started)
        ends = (
            torch.minimum(starts + self.config.max_answer_words, tails.values.lengths[:, None]) - 1
        )

        (w_ih, w_hh, b_ih, b_hh), reverse_weights = self.span_encoder.all_weights
        gates = tails.with_values(linear(tails.values.values, w_ih, b_ih + b_hh))
        ahead = _dot(lstm(seq_slice(gates, starts, ends), [[None, w_hh]])[0], for_ahead)
        behind = _dot(lstm(tails, [reverse_weights], reverse=True)[0], for_behind)
        behind = seq_slice(behind, starts, ends)
        return ahead.with_values(ahead.values.values + behind.values.values)


class Stack(nn.Module):
    """BiLSTM layers. Each but the first adds its input to its output."""

    def __init__(self, input_size: int, layers: int, config: Config) -> None:
        super().__init__()
        hidden = config.hidden_size
        sizes = [input_size, *[2 * hidden] * (layers - 1)]
        self.layers = nn.ModuleList(LSTM(size, hidden, bidirectional=True) for size in sizes)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Ragged) -> tuple[Ragged, Tensor]:
        """Every state, and the top layer's two last ones side by side."""
        for depth, layer in enumerate(self.layers):
            out, (last, _) = layer(x)
            x = x.with_values(self.dropout(out.values.add_(x.values) if depth else out.values))
        return x, torch.cat(last.unbind(), 1)


def _by_example(x: Ragged, longest: int | None = None) -> Ragged:
    """One row for each example of `x`, which may be flat already."""
    return x if x is x.innermost else Ragged(x.values.values, x.values.offsets[x.offsets], longest)


def _summaries(passages: Ragged) -> Ragged:
    """For each sentence, the forward state at its last word and the reverse one at its first."""
    states, offsets = passages.values.values, passages.values.offsets
    halves = torch.stack([2 * offsets[1:] - 2, 2 * offsets[:-1] + 1], 1).flatten()
    found = states.view(2 * len(states), -1).index_select(0, halves).view(-1, states.shape[1])
    return Ragged(found, passages.offsets, passages.known_max_length)


def _spread(per_example: Tensor, x: Ragged) -> Tensor:
    """Each example's vector, for each of its tokens in `x`."""
    rows = _by_example(x)
    example = torch.repeat_interleave(rows.lengths, output_size=len(rows.values))
    # The backward pass sums a term for each token in this dtype, and bfloat16 would lose most.
    wide = per_example.to(torch.promote_types(per_example.dtype, torch.float32))
    return wide.index_select(0, example).to(per_example.dtype)


def _dot(x: Ragged, per_example: Tensor) -> Ragged:
    return x.with_values((x.innermost.values * _spread(per_example, x)).sum(1))
