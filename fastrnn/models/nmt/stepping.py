"""The translator's decoder, one token at a time, for hypotheses that branch and end."""

from typing import Any

import torch
from torch import Tensor

from fastrnn import _backend
from fastrnn.models.vocab import START
from fastrnn.ops.decoder_step import Decoder, Hypotheses, decode_slots, decoder_step
from fastrnn.ops.rnn.forms import State
from fastrnn.ragged import Ragged
from fastrnn.reference.decoder_step import FrozenWeights, Weights, slots_and_offsets

# A GPU learns which sentences are over only this often, since that synchronises.
_STEPS_BETWEEN_READS = 8


class Stepper:
    """Decodes up to `width` hypotheses of each sentence, which share its keys and values."""

    def __init__(
        self,
        weights: Weights | FrozenWeights,
        keys: Ragged,
        values: Ragged,
        first: State,
        width: int,
    ) -> None:
        self.weights, self.keys, self.width = weights, keys, width
        self._decoder = Decoder(weights, keys, values)
        self._decoder.check()
        state = torch.stack([torch.zeros_like(first[0]), *first], 1)
        self._on_gpu, self._steps = _backend.on_gpu(state), 0
        if not self._on_gpu and state.dtype in _backend.KERNEL_DTYPES:
            parts: list[Any] = [w if type(w) is list else w.float().contiguous() for w in weights]  # type: ignore[union-attr]
            wide = type(weights)(*parts)
            self._decoder = Decoder(wide, keys.to(torch.float32), values.to(torch.float32))
            state = state.float()
        self.hypotheses = Hypotheses(state, torch.arange(len(keys) + 1, device=keys.device))
        # Reused, since fresh logits would be faulted in again at every step.
        rows = 0 if self._on_gpu else len(keys) * width
        self._room = state.new_empty(rows, len(weights.embedding))

    def start(self) -> Ragged | None:
        """The logits of each sentence's first token."""
        parents = self.hypotheses.offsets.new_zeros(len(self.keys), 1)
        return self.advance(parents, parents + START)

    def advance(self, parents: Tensor, tokens: Tensor) -> Ragged | None:
        """The logits that follow the `parents` and `tokens` of a `Beams`, until the next step.

        None means that no hypothesis is left. A GPU finds that out a few steps late.
        """
        step = self._decoder, self.hypotheses, parents, tokens
        if self._on_gpu:
            self._choose_slots(tokens)
            if len(self._slots[0]) == 0:
                return None
            logits, self.hypotheses = decode_slots(*step, *self._slots)
        else:
            logits, self.hypotheses = decoder_step(*step, self._room)
        return Ragged(logits, self.hypotheses.offsets) if logits.shape[0] else None

    def _choose_slots(self, tokens: Tensor) -> None:
        """Until the next read, a sentence that goes on may fill any of its slots."""
        batch, width = tokens.shape
        if self._steps and self._steps % _STEPS_BETWEEN_READS == 0:
            self._slots = slots_and_offsets(tokens[:, :1].expand(batch, width) >= 0)
        elif self._steps < 2:
            slots = torch.arange(batch * width, device=tokens.device)
            self._slots = slots, torch.arange(0, (batch + 1) * width, width, device=tokens.device)
        self._steps += 1
