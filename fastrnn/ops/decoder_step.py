"""One step of the attentional decoder in a beam search, with the logits that follow it."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastrnn._native_op import NativeOp
from fastrnn._storage import check_storage
from fastrnn._validation import check_tensor
from fastrnn.ops.masked_attention import masked_attention
from fastrnn.ragged import Ragged
from fastrnn.reference.decoder_step import FrozenWeights, Weights, decode_rows, slots_and_offsets

# It writes the first rows of `logits`, and returns the next `Hypotheses`.
_native = NativeOp(
    "decoder_step(Tensor state, Tensor offsets, Tensor parents, Tensor tokens, Tensor keys, "
    "Tensor values, Tensor source_offsets, Tensor embedding, Tensor? weight_ih, Tensor? weight_hh, "
    "Tensor bias_ih, Tensor bias_hh, Tensor weight_combine, Tensor? weight_vocab, Tensor logits, "
    "Tensor[] packed) -> (Tensor, Tensor)"
).call_eagerly


class Decoder(NamedTuple):
    """What stays the same through a search of B sentences."""

    weights: Weights | FrozenWeights
    keys: Ragged  # B rows over [source tokens, H].
    values: Ragged

    def check(self) -> None:
        (words, embed), (tokens, hidden) = self.weights.embedding.shape, self.keys.values.shape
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
        }
        tensors = self.weights._asdict() | {"keys": self.keys.values, "values": self.values.values}
        tensors.pop("packed", None)
        for name, tensor in tensors.items():
            check_tensor(name, tensor, shapes[name], tensor.dtype, self.keys.device)
            check_storage(name, tensor)


class Hypotheses(NamedTuple):
    state: Tensor  # [rows, 3, H]: each one's o, h and c.
    offsets: Tensor  # [B + 1], of each sentence's rows.


def decoder_step(
    decoder: Decoder, earlier: Hypotheses, parents: Tensor, tokens: Tensor, room: Tensor
) -> tuple[Tensor, Hypotheses]:
    """Gives a row to each slot that has a token. Returns the rows' logits, and their states.

    `parents` and `tokens` are a `Beams`'s, so spare slots come last. The CPU's float32 kernel
    writes the logits into `room`, which is `[at least the rows, V]`. A GPU would synchronise.
    """
    weights, keys, values = decoder
    if not is_dynamo_compiling():
        sources = keys.values, values.values, keys.offsets
        rest: tuple[Any, ...] = (*weights, room, ())
        if isinstance(weights, FrozenWeights):
            rest = (weights.embedding, None, None, *weights[1:4], None, room, weights.packed)
        found = _native(*earlier, parents, tokens, *sources, *rest)
        if type(found) is tuple:
            return room[: found[0].shape[0]], Hypotheses(*found)
    return decode_slots(decoder, earlier, parents, tokens, *slots_and_offsets(tokens >= 0))


def decode_slots(
    decoder: Decoder,
    earlier: Hypotheses,
    parents: Tensor,
    tokens: Tensor,
    slots: Tensor,
    offsets: Tensor,
) -> tuple[Tensor, Hypotheses]:
    """The same for chosen slots, without synchronising. A spare one's logits mean nothing."""

    def attend(h: Tensor) -> Tensor:
        return masked_attention(Ragged(h, offsets), decoder.keys, decoder.values).values

    rows = (parents + earlier.offsets[:-1, None]).take(slots)
    logits, state = decode_rows(decoder.weights, earlier.state[rows], tokens.take(slots), attend)
    return logits, Hypotheses(state, offsets)
