"""One step of the attentional decoder in a beam search, with the logits that follow it."""

from typing import NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastrnn._native_op import NativeOp
from fastrnn._storage import check_storage
from fastrnn._validation import check_tensor
from fastrnn.ops.masked_attention import masked_attention
from fastrnn.ragged import Ragged
from fastrnn.reference.decoder_step import Weights, decode_rows, slots_and_offsets

# It writes the logits into the first rows of its last argument, and returns the next `Hypotheses`.
_native = NativeOp(
    "decoder_step(Tensor state, Tensor offsets, Tensor parents, Tensor tokens, Tensor keys, "
    f"Tensor values, Tensor source_offsets, {', '.join(f'Tensor {w}' for w in Weights._fields)}, "
    "Tensor logits) -> (Tensor, Tensor)"
).call_eagerly


class Decoder(NamedTuple):
    """What stays the same through a search of B sentences."""

    weights: Weights
    keys: Ragged  # B rows over [source tokens, H].
    values: Ragged

    def check(self) -> None:
        (words, embed), (tokens, hidden) = self.weights.embedding.shape, self.keys.values.shape
        gates = 4 * hidden
        shapes = (
            *((words, embed), (gates, embed + hidden), (gates, hidden), (gates,), (gates,)),
            *((hidden, hidden), (words, hidden), (tokens, hidden), (tokens, hidden)),
        )
        tensors = self.weights._asdict() | {"keys": self.keys.values, "values": self.values.values}
        for (name, tensor), shape in zip(tensors.items(), shapes, strict=True):
            check_tensor(name, tensor, shape, tensor.dtype, self.keys.device)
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
        found = _native(*earlier, parents, tokens, *sources, *weights, room)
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
