"""One LSTM layer as an op. `reference.rnn.Layer` describes its arguments."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrnn import _backend
from fastrnn._op import Gradient, Op, Outputs, reference_gradients
from fastrnn._torch_internals import autograd_inside_an_op
from fastrnn._validation import (
    check_floating,
    check_lengths,
    check_offsets,
    check_tensor,
    first_true,
    host_can_read,
)
from fastrnn.ops._buffers import dense, dense_as, empty_gradients, kernel_dtype
from fastrnn.ops._inputs import check_needs
from fastrnn.ops.rnn.fallback import layer_without_kernels
from fastrnn.ops.rnn.rows import Rows
from fastrnn.reference import rnn as reference
from fastrnn.reference.rnn import Layer

_ARGUMENTS = (
    "Tensor x, Tensor? h0, Tensor? c0, Tensor? peepholes, Tensor[] weights, Tensor? lengths, "
    "Tensor? offsets, Tensor? batch_sizes, Tensor? resets, Tensor? state_mask, SymInt batch, "
    "SymInt? steps, bool batch_first, int directions, bool reverse, bool return_cells, "
    "SymInt cached_tokens"
)
_COUNT = len(Layer._fields)
_FIRST_WEIGHT, _FIRST_SETTING = Layer._fields.index("weights"), Layer._fields.index("batch")
_GRADIENTS = ("grad_out", "grad_cells", "grad_hn", "grad_cn")
_LEAF_GRADIENTS = ("grad_x", "grad_h0", "grad_c0", "grad_peepholes")

_forward_kernel = _backend.Kernel("rnn", "forward")
_backward_kernel = _backend.Kernel("rnn", "backward")


def check_shapes(layer: Layer, projections: Sequence[Tensor] = ()) -> None:
    x, weights, directions, batch = layer.x, layer.weights, layer.directions, layer.batch
    dtype, device = x.dtype, x.device
    if not dtype.is_floating_point:
        check_floating("input", x)
    if directions not in (1, 2) or len(weights) not in (2 * directions, 4 * directions):
        raise ValueError(f"got {len(weights)} weights for {directions} directions")
    if weights[0].dtype != dtype or weights[0].device != device:
        raise (TypeError if weights[0].dtype != dtype else ValueError)(
            f"input is {dtype} on {device}, but the weights are {weights[0].dtype} on "
            f"{weights[0].device}"
        )
    shape = weights[0].shape
    if len(shape) != 2 or shape[0] % 4 or shape[0] == 0:
        raise ValueError(f"weight_ih must have shape [4 * hidden, input], got {list(shape)}")
    gates, width = shape
    if width == 0 and (projections or len(weights) > 2 * directions):
        raise ValueError("a layer without weight_ih takes weight_hh alone: no bias, no weight_hr")
    hidden = state = gates // 4
    for projection in projections:
        state = projections[0].shape[0]
        check_tensor("weight_hr", projection, (state, hidden), dtype, device)
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    shapes = ((gates, width), (gates, state), (gates,), (gates,))
    count = len(weights) // directions
    for i, weight in enumerate(weights[1:], 1):  # The first gave the sizes.
        if weight.shape != shapes[i % count] or weight.dtype != dtype or weight.device != device:
            check_tensor(names[i % count], weight, shapes[i % count], dtype, device)
    if layer.h0 is not None or layer.c0 is not None:
        check_tensor("h_0", layer.h0, (directions, batch, state), dtype, device)
        check_tensor("c_0", layer.c0, (directions, batch, hidden), dtype, device)
    if layer.peepholes is not None or layer.state_mask is not None:
        check_tensor("peepholes", layer.peepholes, (directions, 3, hidden), dtype, device)
        check_tensor("state_mask", layer.state_mask, (directions, batch, state), dtype, device)

    rows: tuple[int | None, ...] = (None,)
    given = (layer.lengths is not None) + (layer.offsets is not None)
    if given + (layer.batch_sizes is not None) > 1:
        raise ValueError("only one of lengths, offsets and batch_sizes may be given")
    if isinstance(batch, int) and batch < 0:
        raise ValueError(f"batch must not be negative, got {batch}")
    if layer.offsets is not None:
        check_tensor("offsets", layer.offsets, (batch + 1,), torch.int64, device)
    elif layer.steps is None:
        raise ValueError("only ragged input may leave out steps")
    elif layer.batch_sizes is not None:
        host = torch.device("cpu")
        check_tensor("batch_sizes", layer.batch_sizes, (layer.steps,), torch.int64, host)
    else:
        rows = (batch, layer.steps) if layer.batch_first else (layer.steps, batch)
        if layer.lengths is not None:
            check_tensor("lengths", layer.lengths, (batch,), torch.int64, device)
    if x.shape != (wanted := (*rows, width or directions * gates)):
        check_tensor("input", x, wanted, dtype, device)
    if layer.resets is not None:
        check_tensor("resets", layer.resets, x.shape[:-1], torch.bool, device)


def check_values(layer: Layer | Rows) -> None:
    if layer.lengths is not None:
        check_lengths(layer.lengths, layer.steps or 0)
    elif layer.offsets is not None:
        check_offsets("offsets", layer.offsets, len(layer.x), layer.steps)
    elif (sizes := layer.batch_sizes) is not None:
        before = torch.cat([sizes.new_tensor([layer.batch]), sizes[:-1]])
        if at := first_true((sizes < 0) | (sizes > before)):
            raise ValueError(f"batch_sizes{list(at)} is {sizes[at]}, outside 0 to {before[at]}")
        if sizes.sum() != len(layer.x):
            raise ValueError(f"batch_sizes sum to {sizes.sum()}, but data has {len(layer.x)} rows")


def _result_shapes(layer: Layer) -> list[tuple[int, ...]]:
    """Of out, cells, h_n, c_n and the cache."""
    directions, hidden = layer.directions, layer.weights[1].shape[1]
    *rows, _ = layer.x.shape
    out, state = (*rows, directions * hidden), (directions, layer.batch, hidden)
    cache = (directions, layer.cached_tokens, 5, hidden)
    return [out, out if layer.return_cells else (0,), state, state, cache]


def _allocate(layer: Layer) -> Outputs:
    out, cells, state, _, cache = _result_shapes(layer)
    empty, float32 = layer.x.new_empty, layer.x.dtype == torch.float32
    hn = empty(*state)
    # Naming a dtype slows the allocation.
    kept = empty(*cache) if float32 else empty(*cache, dtype=torch.float32)
    return empty(*out), empty(*cells), hn, torch.empty_like(hn), kept


def _leaves(layer: Sequence[Any]) -> list[Any]:
    return [*layer[:_FIRST_WEIGHT], *layer[_FIRST_WEIGHT]]


def kernel_params(layer: Layer) -> dict[str, Any]:
    """The layer with contiguous tensors, and the sizes that native code cannot read off them."""
    x, weights, offsets = layer.x, layer.weights, layer.offsets
    batch, steps = layer.batch, layer.steps
    shape, (gates, input_size) = x.shape, weights[0].shape
    rows = shape[0] * (shape[1] if len(shape) == 3 else 1)
    if offsets is not None:
        if batch == 0 and host_can_read(offsets):
            check_values(layer)  # No GPU kernel will read the offsets.
        if steps is None and _backend.on_gpu(x) and batch:
            steps = max(int(offsets.diff().max()), 0)
        steps = rows if steps is None else min(steps, rows)
    batch_stride, time_stride = layer.strides
    return {
        "x": x.contiguous(),
        "h0": dense(layer.h0),
        "c0": dense(layer.c0),
        "peepholes": dense(layer.peepholes),
        "weights": [*map(dense, weights)],
        "lengths": dense(layer.lengths),
        "offsets": dense(offsets),
        "batch_sizes": dense(layer.batch_sizes),
        "resets": dense(layer.resets),
        "state_mask": dense(layer.state_mask),
        "batch": batch,
        "steps": steps,
        "rows": rows,
        "batch_stride": batch_stride,
        "time_stride": time_stride,
        "input_size": input_size,
        "hidden_size": gates // 4,
        "cell": 0,
        "proj_size": 0,
        "directions": layer.directions,
        "reverse": layer.reverse,
        "cached_tokens": layer.cached_tokens,
    }


def _run(*args: Any) -> Outputs:
    layer = Layer._make(args)
    out, cells, hn, cn, cache = results = _allocate(layer)
    params = kernel_params(layer)
    params["out"], params["hn"], params["cn"] = out, hn, cn
    params["cells"] = cells if layer.return_cells else None
    params["cache"] = cache if layer.cached_tokens else None
    _forward_kernel.run(layer.x, params)
    return results


def _check_backward_shapes(*args: Any) -> None:
    layer, (cache, *grads, needs) = Layer(*args[:_COUNT]), args[_COUNT:]
    check_shapes(layer)
    *shapes, cache_shape = _result_shapes(layer)
    check_tensor("cache", cache, cache_shape, torch.float32, layer.x.device)
    for name, grad, shape in zip(_GRADIENTS, grads, shapes, strict=True):
        check_tensor(name, grad, shape, layer.x.dtype, layer.x.device)
    check_needs(_leaves(layer), needs)


def _run_backward(*args: Any) -> Outputs:
    layer, (cache, *grads, needs) = Layer(*args[:_COUNT]), args[_COUNT:]
    if layer.cached_tokens == 0:  # As in a module that was exported without gradients.
        layer = layer._replace(cached_tokens=layer.x.shape[:-1].numel())
        cache = _run(*layer)[-1]
    if not layer.return_cells:
        grads[1] = None
    found = empty_gradients(_leaves(layer), needs, kernel_dtype(layer.x))
    params = kernel_params(layer)
    params.update(zip(_GRADIENTS, map(dense, grads), strict=True))
    params.update(zip(_LEAF_GRADIENTS, found, strict=False))
    params.update(cache=cache.contiguous(), grad_weights=found[_FIRST_WEIGHT:])
    _backward_kernel.run(layer.x, params)
    return ([dense_as(grad, layer.x.dtype) for grad in found if grad is not None],)


def _fake_backward(*args: Any) -> Outputs:
    found = empty_gradients(_leaves(Layer(*args[:_COUNT])), args[-1], args[0].dtype)
    return ([grad for grad in found if grad is not None],)


def _with_leaves(layer: Layer, x: Any, h0: Any, c0: Any, peepholes: Any, *weights: Any) -> Layer:
    return layer._replace(x=x, h0=h0, c0=c0, peepholes=peepholes, weights=list(weights))


def _reference_backward(*args: Any) -> Outputs:
    layer, (_, *grads, needs) = Layer(*args[:_COUNT]), args[_COUNT:]
    found = reference_gradients(
        lambda *leaves: reference.lstm_layer(_with_leaves(layer, *leaves)), _leaves(layer), grads
    )
    return ([grad for grad, needed in zip(found, needs, strict=True) if needed],)


def _fallback(*args: Any) -> Outputs:
    layer = Layer(*args)
    with torch.no_grad():
        results = [result.contiguous() for result in layer_without_kernels(layer)]
    return *results, layer.x.new_zeros(_result_shapes(layer)[-1], dtype=torch.float32)


def _fallback_backward(*args: Any) -> Outputs:
    """Runs the forward pass again, since what torch's op saves cannot leave it."""
    layer, (_, *grads, needs) = Layer(*args[:_COUNT]), args[_COUNT:]
    if not layer.return_cells:
        grads[1] = None
    with autograd_inside_an_op():
        leaves = [
            None if leaf is None else leaf.detach().requires_grad_(needed)
            for leaf, needed in zip(_leaves(layer), needs, strict=True)
        ]
        wanted = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
        results = layer_without_kernels(_with_leaves(layer, *leaves))
        pairs = [(y, grad) for y, grad in zip(results, grads, strict=True) if grad is not None]
        outputs, upstream = [y for y, _ in pairs], [grad for _, grad in pairs]
        found = torch.autograd.grad(outputs, wanted, upstream, materialize_grads=True)
    # cuDNN's share one storage, and an op's results must not.
    return ([grad.clone(memory_format=torch.contiguous_format) for grad in found],)


def _save(args: Sequence[Any], results: Outputs) -> tuple[list[Any], Any]:
    # The output is not kept: h follows from the cache, so users may change it in place.
    others = args[_FIRST_WEIGHT + 1 : _FIRST_SETTING]
    return [*_leaves(args), *others, results[-1]], args[_FIRST_SETTING:]


def _gradients(
    backward: Op, saved: Sequence[Any], settings: Any, grads: Sequence[Any], needs: Sequence[bool]
) -> list[Tensor | None]:
    weights, (*others, cache) = list(saved[_FIRST_WEIGHT : len(needs)]), saved[len(needs) :]
    layer = (*saved[:_FIRST_WEIGHT], weights, *others, *settings)
    found = iter(backward(*layer, cache, *grads, list(needs))[0])
    return [next(found) if needed else None for needed in needs]


def _define(name: str, capturable: bool) -> tuple[Op, Op]:
    # Returns the gradients that `needs` marks among x, h0, c0, peepholes and the weights.
    backward = Op(
        f"{name}_backward({_ARGUMENTS}, Tensor cache, Tensor? grad_out, Tensor? grad_cells, "
        "Tensor? grad_hn, Tensor? grad_cn, bool[] needs) -> Tensor[]",
        run=_run_backward,
        fake=_fake_backward,
        fallback=_fallback_backward,
        reference=_reference_backward,
        check_shapes=_check_backward_shapes,
        check_values=lambda *args: check_values(Layer(*args[:_COUNT])),
        needs_cuda_build=True,
        capturable=capturable,
    )
    forward = Op(
        f"{name}({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        run=_run,
        fallback=_fallback,
        fake=lambda *args: _allocate(Layer(*args)),
        reference=lambda *args: (*reference.lstm_layer(Layer(*args)), None),
        check_shapes=lambda *args: check_shapes(Layer._make(args)),
        check_values=lambda *args: check_values(Layer(*args)),
        gradient=Gradient(_FIRST_WEIGHT + 1, 4, _save, partial(_gradients, backward)),
        needs_cuda_build=True,
        capturable=capturable,
    )
    return forward, backward


_forward, _backward = _define("lstm_layer", capturable=True)
# For layouts that the host reads: a replayed CUDA graph would keep those of its capture.
_host_forward, _host_backward = _define("lstm_layer_host_planned", capturable=False)


def lstm_layer(layer: Layer) -> Outputs:
    """(out, cells, h_n, c_n, cache). Each back end orders the cache's tokens as it likes."""
    host_planned = layer.batch_sizes is not None or layer.steps is None
    return (_host_forward if host_planned else _forward)(*layer)


def layer_in_graph(layer: Layer) -> Outputs:
    """The same for a graph. Without kernels the host plans each call, and no cache is filled."""
    if _backend.has_kernels(layer.x.device, layer.x.dtype, True):
        return lstm_layer(layer)
    return _host_forward(*layer._replace(cached_tokens=0))
