"""The translator's decoder and vocabulary projection, packed for the search step."""

from typing import Any

import torch
from torch import Tensor, nn

from fastrnn import _backend
from fastrnn.modules import LSTMCell
from fastrnn.modules.packed import Frozen, Matrix, hold_packed
from fastrnn.reference.decoder_step import FrozenWeights


class FrozenDecoder(Frozen, LSTMCell):
    """It holds `weight_ih` in two parts, for the embedding and for the output that is fed back."""

    @property
    def weight_ih(self) -> Tensor:  # type: ignore[override]
        return torch.cat([self.weight_embedded, self.weight_fed], 1)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        whole = state.get(f"{prefix}weight_ih")
        if isinstance(whole, Tensor) and whole.shape == (4 * self.hidden_size, self.input_size):
            parts = _split(state.pop(f"{prefix}weight_ih"), self.hidden_size)
            state.update({prefix + name: part for name, part in parts.items()})
        super()._load_from_state_dict(state, prefix, *others)


class FrozenProjection(Frozen, nn.Linear):
    pass


def _split(weight_ih: Tensor, hidden: int) -> dict[str, Tensor]:
    return {"weight_embedded": weight_ih[:, :-hidden], "weight_fed": weight_ih[:, -hidden:]}


def freeze_decoder(cell: nn.LSTMCell, projection: nn.Linear, format: torch.dtype) -> None:
    """In place."""
    weights = _split(cell.weight_ih, cell.hidden_size) | {"weight_hh": cell.weight_hh}
    matrices = {
        name: Matrix.of(name, weight, 4, raw=name == "weight_embedded")
        for name, weight in weights.items()
    }
    cell._parameters.pop("weight_ih", None)
    hold_packed(cell, FrozenDecoder, format, weights, matrices)
    weight = projection.weight
    matrices = {"weight": Matrix.of("weight", weight)}
    hold_packed(projection, FrozenProjection, format, {"weight": weight}, matrices)


def frozen_weights(
    embedding: Tensor, cell: Any, weight_combine: Tensor, projection: Any
) -> FrozenWeights | None:
    """None unless the search step can read packed weights."""
    readable = embedding.is_cpu and embedding.dtype in _backend.KERNEL_DTYPES
    if not isinstance(cell, FrozenDecoder) or not readable or _backend.on_gpu(embedding):
        return None
    packed = [cell.packed_embedded, cell.packed_fed, cell.packed_hh, projection.packed]
    return FrozenWeights(embedding, cell.bias_ih, cell.bias_hh, weight_combine, packed)
