"""The translator's decoder, one token at a time, for hypotheses that branch and end."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from fastrnn import _backend
from fastrnn._op import wants_reference
from fastrnn._storage import check_storage
from fastrnn._validation import check_tensor
from fastrnn.models.vocab import START
from fastrnn.ops.masked_attention import masked_attention
from fastrnn.ops.rnn.forms import State
from fastrnn.ragged import Ragged

# A GPU learns which sentences are over only this often, since that makes the host wait.
_STEPS_BETWEEN_WAITS = 8

_kernel = _backend.Kernel("decoder_step", "forward")


class Weights(NamedTuple):
    embedding: Tensor  # [V, E]
    weight_ih: Tensor  # [4H, E + H]
    weight_hh: Tensor  # [4H, H]
    bias_ih: Tensor  # [4H]
    bias_hh: Tensor  # [4H]
    weight_combine: Tensor  # [H, H]
    weight_vocab: Tensor  # [V, H]


class Stepper:
    """Decodes up to `width` hypotheses of each sentence, which share its keys and values."""

    def __init__(
        self, weights: Weights, keys: Ragged, values: Ragged, first: State, width: int
    ) -> None:
        self.weights, self.keys, self.values, self.width = weights, keys, values, width
        self.state = torch.stack([torch.zeros_like(first[0]), *first], 1)  # Each row's o, h and c.
        self._offsets = torch.arange(len(keys) + 1, device=keys.device)  # Of the rows.
        self._steps = 0

    def start(self) -> Ragged | None:
        """The logits of each sentence's first token."""
        parents = self._offsets.new_zeros(len(self.keys), 1)
        return self.advance(parents, parents + START)

    def advance(self, parents: Tensor, tokens: Tensor) -> Ragged | None:
        """The logits that follow the `parents` and `tokens` of a `Beams`, for its next step.

        None means that no hypothesis is left. A GPU finds that out a few steps late.
        """
        parents = parents + self._offsets[:-1, None]
        self._choose_slots(tokens)
        if len(self._slots) == 0:
            return None
        embedding, *cell, weight_combine, weight_vocab = self.weights
        # A spare slot's -1 picks some row and some token, whose logits are never read.
        output, h, c = self.state[parents.take(self._slots)].unbind(1)
        fed = torch.cat([embedding[tokens.take(self._slots)], output], 1)
        h, c = torch.lstm_cell(fed, [h, c], *cell)
        context = masked_attention(Ragged(h, self._offsets), self.keys, self.values).values
        output = context.addmm(h, weight_combine.T).tanh()
        self.state = torch.stack([output, h, c], 1)
        return Ragged(linear(output, weight_vocab), self._offsets)

    def _choose_slots(self, tokens: Tensor) -> None:
        """Decides which slots have a row."""
        (batch, width), waits = tokens.shape, _backend.on_gpu(tokens)
        if not waits or (self._steps and self._steps % _STEPS_BETWEEN_WAITS == 0):
            # Until the next wait, a sentence that goes on may fill any of its slots.
            busy = (tokens[:, :1].expand(batch, width) if waits else tokens) >= 0
            self._slots = busy.flatten().nonzero()[:, 0]
            self._offsets = pad(busy.sum(1).cumsum(0), (1, 0))
        elif self._steps < 2:
            self._slots = torch.arange(batch * width, device=tokens.device)
            self._offsets = torch.arange(0, (batch + 1) * width, width, device=tokens.device)
        self._steps += 1


class CpuStepper(Stepper):
    """The same in one kernel, in float32. Each step overwrites the logits of the last."""

    def __init__(
        self, weights: Weights, keys: Ragged, values: Ragged, first: State, width: int
    ) -> None:
        super().__init__(weights, keys, values, first, width)
        (words, embed), (tokens, hidden) = weights.embedding.shape, keys.values.shape
        gates = 4 * hidden
        shapes = {
            "embedding": (words, embed),
            "weight_ih": (gates, embed + hidden),
            "weight_hh": (gates, hidden),
            "bias_ih": (gates,),
            "bias_hh": (gates,),
            "weight_combine": (hidden, hidden),
            "weight_vocab": (words, hidden),
            "keys": (tokens, hidden),
            "values": (tokens, hidden),
            "state": (len(keys), 3, hidden),
        }
        tensors = (*weights, keys.values, values.values, self.state)
        self._params: dict[str, Any] = {
            "source_offsets": keys.offsets.contiguous(),
            "source_rows": tokens,
            "batch": len(keys),
            "capacity": len(keys) * width,
            "words": words,
            "embed": embed,
            "hidden": hidden,
        }
        for (name, shape), tensor in zip(shapes.items(), tensors, strict=True):
            check_tensor(name, tensor, shape, tensor.dtype, keys.device)
            check_storage(name, tensor)
            self._params[name] = tensor.float().contiguous()
        self.state = pad(self._params["state"], (0, 0, 0, 0, 0, len(keys) * (width - 1)))
        self._spare = torch.empty_like(self.state), torch.empty_like(self._offsets)
        self._logits = self.state.new_empty(len(self.state), words)

    def advance(self, parents: Tensor, tokens: Tensor) -> Ragged | None:
        (self.state, self._offsets), self._spare = self._spare, (self.state, self._offsets)
        self._params.update(
            width=tokens.shape[1],
            parents=parents,
            tokens=tokens,
            earlier=self._spare[0],
            earlier_offsets=self._spare[1],
            state=self.state,
            offsets=self._offsets,
            logits=self._logits,
        )
        rows = _kernel.run(self.state, self._params)
        return Ragged(self._logits[:rows], self._offsets) if rows else None


def stepper(weights: Weights, keys: Ragged, values: Ragged, first: State, width: int) -> Stepper:
    """The fastest one for these tensors."""
    native = _backend.has_kernels(keys.device, keys.dtype, False) and not wants_reference()
    kind = CpuStepper if native and not _backend.on_gpu(keys.values) else Stepper
    return kind(weights, keys, values, first, width)
