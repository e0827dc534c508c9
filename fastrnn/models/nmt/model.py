"""The attentional translator of Stanford's CS224n, assignment 4, on fused ops."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fastrnn._saved_indices import mark_private
from fastrnn._validation import (
    check_lengths,
    check_number,
    check_offsets,
    check_tensor,
    first_true,
    host_can_read,
    move,
)
from fastrnn.beams import Hypothesis, check_search
from fastrnn.models.checkpoint import Saveable
from fastrnn.models.nmt.frozen import freeze_decoder, frozen_weights
from fastrnn.models.nmt.search import batches, never_blank, search
from fastrnn.models.nmt.stepping import Stepper
from fastrnn.models.vocab import PAD, START, Vocab, VocabEntry
from fastrnn.modules import LSTM
from fastrnn.ops._dropout import dropout
from fastrnn.ops.attention_decoder import attention_decoder
from fastrnn.ops.masked_softmax import masked_softmax
from fastrnn.ops.rnn.forms import State
from fastrnn.ops.vocab_cross_entropy import vocab_cross_entropy
from fastrnn.ragged import Ragged
from fastrnn.reference.decoder_step import Weights

Sentence = Sequence[str]

_EMPTY_TARGET = "target {} is empty, but a target starts with <s>"
_SETTINGS = (
    "embed_size",
    "hidden_size",
    "dropout_rate",
    "embedding_dropout",
    "encoder_dropout",
    "tie_embeddings",
)


def pad_sents(sents: Sequence[Sequence[Any]], pad_token: Any) -> list[list[Any]]:
    """Copies of the sentences, each padded at its end to the length of the longest."""
    longest = max(map(len, sents), default=0)
    return [[*sent, *[pad_token] * (longest - len(sent))] for sent in sents]


class ModelEmbeddings(nn.Module):
    def __init__(self, embed_size: int, vocab: Vocab) -> None:
        super().__init__()
        self.embed_size = embed_size
        self.source = nn.Embedding(len(vocab.src), embed_size, padding_idx=PAD)
        self.target = nn.Embedding(len(vocab.tgt), embed_size, padding_idx=PAD)


class NMT(Saveable):
    """A BiLSTM encoder and an LSTM decoder with multiplicative attention and input feeding.

    It has the course's parameter names, so the course's state dicts load.
    `combined_output_projection` takes the context first and the decoder's state second.

    Args:
        dropout_rate: of the decoder's combined output, which is also the vector fed back.
        embedding_dropout: of both embeddings' outputs.
        encoder_dropout: of the encoder's outputs.
        tie_embeddings: use one matrix as the target embedding and the vocabulary projection.
    """

    kind = "nmt"

    def __init__(
        self,
        embed_size: int,
        hidden_size: int,
        vocab: Vocab,
        dropout_rate: float = 0.2,
        *,
        embedding_dropout: float = 0.0,
        encoder_dropout: float = 0.0,
        tie_embeddings: bool = False,
    ) -> None:
        super().__init__()
        self.embed_size, self.hidden_size, self.vocab = embed_size, hidden_size, vocab
        self.dropout_rate, self.tie_embeddings = dropout_rate, tie_embeddings
        self.embedding_dropout, self.encoder_dropout = embedding_dropout, encoder_dropout
        self._check_settings()
        self.model_embeddings = ModelEmbeddings(embed_size, vocab)
        self.encoder = LSTM(embed_size, hidden_size, bidirectional=True)
        self.decoder = nn.LSTMCell(embed_size + hidden_size, hidden_size)
        self.h_projection = nn.Linear(2 * hidden_size, hidden_size, bias=False)
        self.c_projection = nn.Linear(2 * hidden_size, hidden_size, bias=False)
        self.att_projection = nn.Linear(2 * hidden_size, hidden_size, bias=False)
        self.combined_output_projection = nn.Linear(3 * hidden_size, hidden_size, bias=False)
        self.target_vocab_projection = nn.Linear(hidden_size, len(vocab.tgt), bias=False)
        if tie_embeddings:
            self.model_embeddings.target.weight = self.target_vocab_projection.weight

    def describe(self) -> dict[str, Any]:
        return {**{name: getattr(self, name) for name in _SETTINGS}, "vocab": self.vocab.to_json()}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        settings = {name: description[name] for name in _SETTINGS}
        return cls(vocab=Vocab.from_json(description["vocab"]), **settings)

    @property
    def device(self) -> torch.device:
        return self.h_projection.weight.device

    def forward(self, source: Sequence[Sentence], target: Sequence[Sentence]) -> Tensor:
        """`[B]`, each target's log-likelihood. Targets come wrapped in `<s>` and `</s>`."""
        source_ids = self._as_ragged(_indices("source", source, self.vocab.src))
        rows = _indices("target", target, self.vocab.tgt)
        if [] in rows:  # On a GPU, nothing later could name it.
            raise ValueError(_EMPTY_TARGET.format(rows.index([])))
        target_ids = self._as_ragged(rows)
        outputs, gold = self._teacher_forced(source_ids, target_ids)
        weight = self.target_vocab_projection.weight
        losses = vocab_cross_entropy(
            outputs.values, weight, gold, reduction="none", ignore_index=PAD, equal_weights=True
        )
        return -outputs.with_values(losses).to_padded().sum(1)

    def loss(self, source: Ragged, target: Ragged, label_smoothing: float = 0.0) -> Tensor:
        """The cross-entropy summed over all tokens, from rows of ids. Targets have their markers.

        This is the faster way to train. On a GPU it never synchronises, and a CUDA graph
        can hold it, as long as both arguments know their `max_length`.
        """
        outputs, gold = self._teacher_forced(source, target)
        return vocab_cross_entropy(
            outputs.values,
            self.target_vocab_projection.weight,
            gold,
            reduction="sum",
            label_smoothing=label_smoothing,
            ignore_index=PAD,
        )

    @torch.no_grad()
    def translate(
        self,
        sentences: Iterable[Sentence],
        beam_size: int = 5,
        max_length: int = 70,
        length_penalty: float = 1.0,
        *,
        n_best: int | None = None,
        allow_empty: bool = False,
    ) -> list[list[Hypothesis]]:
        """Each sentence's best translations, best first, by beam search and without dropout.

        The arguments are those of `Beams.start`. `<pad>` and `<s>` are never chosen, and no
        translation is blank unless `allow_empty`. Any number of sentences may be given: they are
        decoded in batches of bounded size.
        """
        n_best = beam_size if n_best is None else n_best
        check_search(beam_size, max_length, length_penalty, n_best)
        sources, words = _indices("sentences", sentences, self.vocab.src), self.vocab.tgt

        def run(rows: list[list[int]], not_first: list[int]) -> list[list[Hypothesis]]:
            results: list[list[Hypothesis]] = [[] for _ in rows]
            for batch in batches(list(map(len, rows)), beam_size, len(words), self.device):
                decoder = self._stepper([rows[i] for i in batch], beam_size)
                found = search(decoder, max_length, length_penalty, n_best, not_first)
                for i, some in zip(batch, found, strict=True):
                    results[i] = [h._replace(tokens=words.indices2words(h.tokens)) for h in some]
            return results

        return run(sources, []) if allow_empty else never_blank(run, sources, self.vocab)

    @torch.no_grad()
    def attention(self, source_tokens: Sentence, target_tokens: Sentence) -> Tensor:
        """`[len(target_tokens) + 1, len(source_tokens)]`, the attention's weights without dropout.

        The target has no markers. Row t belongs to its token t, and the last row to `</s>`.
        """
        decoder = self._stepper(_indices("source_tokens", [source_tokens], self.vocab.src), 1)
        (target,) = _indices("target_tokens", [target_tokens], self.vocab.tgt)
        tokens, queries = torch.tensor([START, *target], device=self.device).view(-1, 1, 1), []
        for token in tokens:
            decoder.advance(torch.zeros_like(token), token)
            queries.append(decoder.hypotheses.state[:, 1])
        return linear(torch.cat(queries).to(decoder.keys.dtype), decoder.keys.values).softmax(1)

    # The course's own steps, on padded tensors.

    def encode(self, source_padded: Tensor, source_lengths: Sequence[int]) -> tuple[Tensor, State]:
        """From ids `[S, B]`: the encoder's outputs `[B, S, 2H]`, and the decoder's first state."""
        source = Ragged.from_padded(source_padded.T, source_lengths)
        source.known_max_length = len(source_padded)
        encoded, state = self._encode(source, self.training)
        return encoded.to_padded(), state

    def decode(
        self, enc_hiddens: Tensor, enc_masks: Tensor, dec_init_state: State, target_padded: Tensor
    ) -> Tensor:
        """The combined outputs `[T - 1, B, H]` for ids `[T, B]`, their padding included."""
        real = enc_masks == 0
        encoded = Ragged.from_lengths(enc_hiddens[real], real.sum(1))
        fed = target_padded[:-1].T
        inputs = Ragged.from_lengths(fed.flatten(), [fed.shape[1]] * len(fed))
        outputs = self._decode(encoded, dec_init_state, inputs).values
        return outputs.unflatten(0, fed.shape).transpose(0, 1).contiguous()

    def step(
        self,
        Ybar_t: Tensor,
        dec_state: State,
        enc_hiddens: Tensor,
        enc_hiddens_proj: Tensor,
        enc_masks: Tensor | None,
    ) -> tuple[State, Tensor, Tensor]:
        """One step: the state, the combined output, and the attention's scores, -inf at padding."""
        h, c = self.decoder(Ybar_t, dec_state)
        e_t = (enc_hiddens_proj @ h[:, :, None]).squeeze(2)
        if enc_masks is not None:
            e_t = e_t.masked_fill(enc_masks.bool(), -torch.inf)
        context = (masked_softmax(e_t)[:, None] @ enc_hiddens).squeeze(1)
        combined = self.combined_output_projection(torch.cat([context, h], 1))
        output = nn.functional.dropout(combined.tanh(), self.dropout_rate, self.training)
        return (h, c), output, e_t

    def generate_sent_masks(self, enc_hiddens: Tensor, source_lengths: Sequence[int]) -> Tensor:
        """`[B, S]` float32: 1 at padding, 0 elsewhere."""
        lengths = move(torch.as_tensor(source_lengths), enc_hiddens.device)
        positions = torch.arange(enc_hiddens.shape[1], device=enc_hiddens.device)
        return (positions >= lengths[:, None]).float()

    def _fastrnn_freeze(self, format: torch.dtype) -> None:
        freeze_decoder(self.decoder, self.target_vocab_projection, format)

    def _check_settings(self) -> None:
        for name in ("embed_size", "hidden_size"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, got {getattr(self, name)}")
        for name in ("dropout_rate", "embedding_dropout", "encoder_dropout"):
            check_number(name, getattr(self, name), 0, 1)
        if self.tie_embeddings and self.embed_size != self.hidden_size:
            raise ValueError(
                f"tie_embeddings needs embed_size and hidden_size to be equal, got "
                f"{self.embed_size} and {self.hidden_size}"
            )

    def _as_ragged(self, rows: Sequence[Sequence[int]]) -> Ragged:
        ids = torch.tensor([index for row in rows for index in row], dtype=torch.int64)
        offsets = list(accumulate(map(len, rows), initial=0))
        return Ragged(move(ids, self.device), offsets, max(map(len, rows), default=0))

    def _embed(self, table: nn.Embedding, ids: Ragged, training: bool) -> Ragged:
        return ids.with_values(dropout(table(ids.values), self.embedding_dropout, training))

    def _encode(self, source: Ragged, training: bool) -> tuple[Ragged, State]:
        encoded, last = self.encoder(self._embed(self.model_embeddings.source, source, training))
        h, c = (torch.cat(part.unbind(), 1) for part in last)
        encoded = encoded.with_values(dropout(encoded.values, self.encoder_dropout, training))
        return encoded, (self.h_projection(h), self.c_projection(c))

    def _memory(self, encoded: Ragged) -> tuple[Ragged, Ragged, Tensor]:
        """The attention's keys and values, and what remains of the combine matrix.

        The context is a weighted sum, so its block of that matrix is applied to the terms, once.
        """
        sizes = [2 * self.hidden_size, self.hidden_size]
        for_context, for_state = self.combined_output_projection.weight.split(sizes, 1)
        keys = linear(encoded.values, self.att_projection.weight)
        values = linear(encoded.values, for_context)
        return encoded.with_values(keys), encoded.with_values(values), for_state

    def _cell_weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        cell = self.decoder
        return cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh

    def _decode(self, encoded: Ragged, state: State, inputs: Ragged) -> Ragged:
        keys, values, weight_combine = self._memory(encoded)
        return attention_decoder(
            self._embed(self.model_embeddings.target, inputs, self.training),
            keys,
            values,
            state,
            *self._cell_weights(),
            weight_combine,
            dropout=self.dropout_rate,
            training=self.training,
        )

    def _teacher_forced(self, source: Ragged, target: Ragged) -> tuple[Ragged, Tensor]:
        """The combined output after each target token but the last, and the token that follows."""
        _check_ids("source", source, len(self.vocab.src), self.device)
        _check_ids("target", target, len(self.vocab.tgt), self.device)
        if len(source) != len(target):
            raise ValueError(f"source has {len(source)} sentences, but target has {len(target)}")
        inputs, gold = _shifted(target)
        return self._decode(*self._encode(source, self.training), inputs), gold

    def _stepper(self, sources: Sequence[Sequence[int]], width: int) -> Stepper:
        encoded, state = self._encode(self._as_ragged(sources), training=False)
        keys, values, weight_combine = self._memory(encoded)
        embedding, projection = self.model_embeddings.target.weight, self.target_vocab_projection
        weights = frozen_weights(embedding, self.decoder, weight_combine, projection) or Weights(
            embedding, *self._cell_weights(), weight_combine, projection.weight
        )
        return Stepper(weights, keys, values, state, width)


def _indices(name: str, sentences: Iterable[Sentence], words: VocabEntry) -> list[list[int]]:
    rows = []
    for sentence in sentences:
        if isinstance(sentence, str):
            raise TypeError(f"{name}: a sentence must be a list of tokens, not a string; split it")
        rows.append([words[word] for word in sentence])
    return rows


def _check_ids(name: str, ids: Ragged, words: int, device: torch.device) -> None:
    if not isinstance(ids, Ragged) or not isinstance(ids.values, Tensor):
        raise TypeError(f"{name} must be a Ragged of ids with one level of rows")
    check_tensor(f"{name}.values", ids.values, (None,), torch.int64, device)
    if host_can_read(ids.values):
        check_offsets(f"{name}.offsets", ids.offsets, len(ids.values))
        check_lengths(ids.values, words - 1, f"{name}.values")


def _shifted(target: Ragged) -> tuple[Ragged, Tensor]:
    """The rows without their last tokens, and all tokens but each row's first."""
    if host_can_read(target.offsets) and (at := first_true(target.lengths == 0)):
        raise ValueError(_EMPTY_TARGET.format(at[0]))
    ids, device = target.values, target.device
    offsets = mark_private(target.offsets - torch.arange(len(target) + 1, device=device))
    kept = torch.arange(ids.shape[0] - len(target), device=device)
    kept += torch.searchsorted(offsets[1:], kept, right=True)  # Each row before has lost a token.
    fed, gold = ids.index_select(0, kept), mark_private(ids[1:].index_select(0, kept))
    longest = target.known_max_length
    return Ragged(fed, offsets, longest and longest - 1), gold
