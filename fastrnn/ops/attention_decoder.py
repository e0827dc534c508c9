"""An LSTM decoder with dot-product attention and input feeding, over all its steps."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrnn._op import Gradient, Op, Outputs, autocast, reference_gradients, spread
from fastrnn._saved_indices import mark_private
from fastrnn._validation import check_number, check_offsets, check_offsets_shape, check_tensor
from fastrnn.ops._buffers import empty_gradients
from fastrnn.ops._dropout import draw_keep, keep_scale
from fastrnn.ops._inputs import check_needs, check_ragged, check_same_rows, step_bound, unpack
from fastrnn.ragged import Ragged
from fastrnn.reference import attention_decoder as reference
from fastrnn.reference.attention_decoder import Decoder

_ARGUMENTS = (
    "Tensor x, Tensor keys, Tensor values, Tensor? h0, Tensor? c0, Tensor weight_ih, "
    "Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh, Tensor weight_combine, "
    "Tensor target_offsets, Tensor source_offsets, Tensor? keep, float keep_scale, SymInt? steps, "
    "bool cached"
)
_COUNT = len(Decoder._fields)
_LEAVES, _TENSORS = Decoder._fields.index("target_offsets"), Decoder._fields.index("keep_scale")
_NAMES = (
    "inputs.values",
    "keys.values",
    "values.values",
    "h_0",
    "c_0",
    *Decoder._fields[5:_LEAVES],
)

# For each token, the four gates, c, and the output before dropout.
_CACHED_PARTS = 6


def attention_decoder(
    inputs: Ragged,
    keys: Ragged,
    values: Ragged,
    state: tuple[Tensor, Tensor] | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    weight_combine: Tensor,
    *,
    dropout: float = 0.0,
    training: bool = True,
) -> Ragged:
    """Runs Luong's attentional decoder over every token of `inputs`. From `o = 0`, a step is

        h, c = LSTMCell(cat(x, o), (h, c))
        o = dropout(tanh(softmax(keys @ h) @ values + weight_combine @ h))

    Rows may come in any order, and may be empty. A row without keys has a context of zero. Under
    autocast the tensors are cast as for a matmul.

    Args:
        inputs: B rows over `[target tokens, E]`.
        keys: B rows over `[source tokens, H]`.
        values: the same rows over `[source tokens, H]`. Where a model has `W [context; h]`, they
            are its encoder states times the context block of W.
        state: the first `(h, c)`, each `[B, H]`, or None for zeros.
        weight_ih: `[4H, E + H]`. This and the next three are those of an `nn.LSTMCell`.
        weight_hh: `[4H, H]`.
        bias_ih: `[4H]` or None.
        bias_hh: `[4H]` or None.
        weight_combine: `[H, H]`, the h block of W.
        dropout: the chance that an entry of `o` is zeroed, drawn from torch's generator.
        training: whether dropout applies.

    Returns:
        Every `o`: the rows of `inputs` over `[target tokens, H]`.
    """
    tokens = []
    for name, rows in (("inputs", inputs), ("keys", keys), ("values", values)):
        check_ragged(name, rows)
        tokens.append(unpack(name, rows)[0])
    if values.offsets is not keys.offsets:
        check_same_rows(keys.offsets, values.offsets, ("keys", "values"))
    if state is not None and not (isinstance(state, (tuple, list)) and len(state) == 2):
        raise TypeError(f"state must be a pair (h, c) or None, got {type(state).__name__}")
    check_number("dropout", dropout, 0, 1)
    weights = (weight_ih, weight_hh, bias_ih, bias_hh, weight_combine)
    leaves = (*tokens, *(state or (None, None)), *weights)
    for name, leaf in zip(_NAMES, leaves, strict=True):
        if not isinstance(leaf, Tensor) and (leaf is not None or name.startswith("weight")):
            raise TypeError(f"{name} must be a tensor, got {type(leaf).__name__}")
    leaves = autocast(*leaves)
    keep, scale = None, 1.0
    if training and dropout > 0:
        shape = (tokens[0].shape[0], weight_hh.shape[-1] if weight_hh.dim() else 0)
        keep = mark_private(draw_keep(shape, dropout, inputs.device))
        scale = keep_scale(dropout)
    cached = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in leaves)
    cached = cached and not torch.jit.is_tracing()  # A trace must not depend on the grad mode.
    steps = step_bound(inputs)
    op = host_planned_op if steps is None else _capturable_op
    out = op(*leaves, inputs.offsets, keys.offsets, keep, scale, steps, cached)[0]
    return inputs.with_values(out)


def _check_shapes(d: Decoder) -> None:
    dtype, device, shape = d.x.dtype, d.x.device, d.weight_hh.shape
    if len(shape) != 2 or shape[0] != 4 * shape[1] or shape[1] == 0:
        raise ValueError(f"weight_hh must have shape [4 * hidden, hidden], got {list(shape)}")
    gates, hidden = shape
    check_tensor(_NAMES[0], d.x, (None, None), dtype, device)
    check_tensor(_NAMES[1], d.keys, (None, hidden), dtype, device)
    check_offsets_shape("inputs.offsets", d.target_offsets, device)
    check_tensor("keys.offsets", d.source_offsets, d.target_offsets.shape, torch.int64, device)
    state = (d.target_offsets.shape[0] - 1, hidden)
    weights = ((gates, d.x.shape[1] + hidden), shape, (gates,), (gates,), (hidden, hidden))
    for i, expected in enumerate((d.keys.shape, state, state, *weights), 2):
        check_tensor(_NAMES[i], d[i], expected, dtype, device)  # type: ignore[arg-type]
    check_tensor("keep", d.keep, (d.x.shape[0], hidden), torch.bool, device)


def _check_values(*args: Any) -> None:
    d = Decoder(*args[:_COUNT])
    check_offsets("inputs.offsets", d.target_offsets, len(d.x), d.steps)
    check_offsets("keys.offsets", d.source_offsets, len(d.keys))


def _cache_shape(d: Decoder) -> tuple[int, ...]:
    return _CACHED_PARTS, d.x.shape[0] if d.cached else 0, d.keys.shape[1]


def _allocate(d: Decoder) -> Outputs:
    out = d.x.new_empty(d.x.shape[0], d.keys.shape[1])
    return out, d.x.new_empty(*_cache_shape(d), dtype=torch.float32)


def _check_backward_shapes(*args: Any) -> None:
    d, (cache, grad_out, needs) = Decoder(*args[:_COUNT]), args[_COUNT:]
    _check_shapes(d)
    check_tensor("cache", cache, _cache_shape(d), torch.float32, d.x.device)
    check_tensor("grad_out", grad_out, (d.x.shape[0], d.keys.shape[1]), d.x.dtype, d.x.device)
    check_needs(d[:_LEAVES], needs)


def _fake_backward(*args: Any) -> Outputs:
    found = empty_gradients(args[:_LEAVES], args[-1], args[0].dtype)
    return ([grad for grad in found if grad is not None],)


def _reference_backward(*args: Any) -> Outputs:
    def forward(*leaves: Any) -> Outputs:
        return reference.attention_decoder(Decoder(*leaves, *args[_LEAVES:_COUNT]))

    grad_out, needs = args[-2:]
    found = reference_gradients(forward, args[:_LEAVES], [grad_out])
    return ([grad for grad, needed in zip(found, needs, strict=True) if needed],)


def _gradients(
    backward: Op, saved: Sequence[Any], settings: Any, grads: Sequence[Any], needs: Sequence[bool]
) -> list[Tensor | None]:
    return spread(backward(*saved[:-1], *settings, saved[-1], grads[0], list(needs))[0], needs)


def _define(name: str, capturable: bool) -> Op:
    # Returns the gradients that `needs` marks.
    backward = Op(
        f"{name}_backward({_ARGUMENTS}, Tensor cache, Tensor grad_out, bool[] needs) -> Tensor[]",
        fake=_fake_backward,
        reference=_reference_backward,
        check_shapes=_check_backward_shapes,
        check_values=_check_values,
        needs_cuda_build=True,
        capturable=capturable,
        native="attention_decoder_backward",
    )
    # Returns (out, cache). Each back end lays the cache out as it likes.
    return Op(
        f"{name}({_ARGUMENTS}) -> (Tensor, Tensor)",
        fake=lambda *args: _allocate(Decoder(*args)),
        reference=lambda *args: (*reference.attention_decoder(Decoder(*args)), None),
        check_shapes=lambda *args: _check_shapes(Decoder(*args)),
        check_values=_check_values,
        gradient=Gradient(
            inputs=_LEAVES,
            outputs=1,
            save=lambda args, results: ((*args[:_TENSORS], results[1]), args[_TENSORS:]),
            backward=partial(_gradients, backward),
        ),
        needs_cuda_build=True,
        capturable=capturable,
        native="attention_decoder",
    )


_capturable_op = _define("attention_decoder", capturable=True)
# Without `steps` the host reads the offsets: a replayed CUDA graph would keep those of its capture.
host_planned_op = _define("attention_decoder_host_planned", capturable=False)
