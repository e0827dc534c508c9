"""One layer of each cell as an op. `reference.rnn.Layer` describes the arguments."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrnn import _backend
from fastrnn._op import Gradient, Op, Outputs, reference_gradients, spread
from fastrnn._torch_internals import autograd_inside_an_op
from fastrnn._validation import check_tensor
from fastrnn.ops._buffers import empty_gradients
from fastrnn.ops._inputs import check_needs
from fastrnn.ops.rnn.checks import check_shapes, check_values_and_cache
from fastrnn.ops.rnn.fallback import layer_without_kernels
from fastrnn.reference import rnn as reference
from fastrnn.reference.cells import CELLS, Cell
from fastrnn.reference.rnn import Layer, has_projection

_ARGUMENTS = (
    "Tensor x, Tensor? h0, Tensor? c0, Tensor? peepholes, Tensor[] weights, Tensor? lengths, "
    "Tensor? offsets, Tensor? batch_sizes, Tensor? resets, Tensor? state_mask, SymInt batch, "
    "SymInt? steps, bool batch_first, int directions, bool reverse, bool return_cells, "
    "SymInt cached_tokens"
)
_COUNT = len(Layer._fields)
_FIRST_WEIGHT, _FIRST_SETTING = Layer._fields.index("weights"), Layer._fields.index("batch")
_DIRECTIONS = Layer._fields.index("directions")
_GRADIENTS = ("grad_out", "grad_cells", "grad_hn", "grad_cn")


def _result_shapes(cell: Cell, layer: Layer) -> list[tuple[int, ...]]:
    """Of out, cells, h_n, c_n and the cache."""
    directions, (gates, units) = layer.directions, layer.weights[1].shape
    hidden, parts, rows = gates // cell.gates, cell.cached_parts, layer.x.shape[:-1]
    if layer.projected:
        parts += (units + hidden - 1) // hidden
    sequences = (layer.batch,) if layer.is_step else (directions, layer.batch)
    return [
        (0,) if layer.is_step else (*rows, directions * units),
        (*rows, directions * hidden) if layer.return_cells else (0,),
        (*sequences, units),
        (*sequences, hidden) if cell.has_cell_state else (0,),
        (directions, layer.cached_tokens, parts, hidden),
    ]


def _allocate(cell: Cell, layer: Layer) -> Outputs:
    *shapes, cache = _result_shapes(cell, layer)
    empty = layer.x.new_empty
    return *[empty(shape) for shape in shapes], empty(cache, dtype=torch.float32)


def _used_gradients(cell: Cell, layer: Layer, grads: Sequence[Any]) -> list[Any]:
    """With None for the results that are absent, and so empty."""
    present = (not layer.is_step, layer.return_cells, True, cell.has_cell_state)
    return [grad if used else None for grad, used in zip(grads, present, strict=True)]


def _leaves(layer: Sequence[Any]) -> list[Any]:
    return [*layer[:_FIRST_WEIGHT], *layer[_FIRST_WEIGHT]]


def _check_backward_shapes(cell: Cell, *args: Any) -> None:
    layer, (cache, *grads, needs) = Layer(*args[:_COUNT]), args[_COUNT:]
    check_shapes(cell, layer)
    *shapes, cache_shape = _result_shapes(cell, layer)
    check_tensor("cache", cache, cache_shape, torch.float32, layer.x.device)
    for name, grad, shape in zip(_GRADIENTS, grads, shapes, strict=True):
        check_tensor(name, grad, shape, layer.x.dtype, layer.x.device)
    check_needs(_leaves(layer), needs)


def _fake_backward(*args: Any) -> Outputs:
    found = empty_gradients(_leaves(Layer(*args[:_COUNT])), args[-1], args[0].dtype)
    return ([grad for grad in found if grad is not None],)


def _with_leaves(layer: Layer, x: Any, h0: Any, c0: Any, peepholes: Any, *weights: Any) -> Layer:
    return layer._replace(x=x, h0=h0, c0=c0, peepholes=peepholes, weights=list(weights))


def _reference_backward(cell: Cell, *args: Any) -> Outputs:
    layer, (_, *grads, needs) = Layer(*args[:_COUNT]), args[_COUNT:]
    found = reference_gradients(
        lambda *leaves: reference.run_layer(cell, _with_leaves(layer, *leaves)),
        _leaves(layer),
        grads,
    )
    return ([grad for grad, needed in zip(found, needs, strict=True) if needed],)


def _fallback(cell: Cell, *args: Any) -> Outputs:
    layer = Layer(*args)
    with torch.no_grad():
        results = [result.contiguous() for result in layer_without_kernels(cell, layer)]
    return *results, layer.x.new_zeros(_result_shapes(cell, layer)[-1], dtype=torch.float32)


def _fallback_backward(cell: Cell, *args: Any) -> Outputs:
    """Runs the forward pass again, since what torch's op saves cannot leave it."""
    layer, (_, *grads, needs) = Layer(*args[:_COUNT]), args[_COUNT:]
    grads = _used_gradients(cell, layer, grads)
    with autograd_inside_an_op():
        leaves = [
            None if leaf is None else leaf.detach().requires_grad_(needed)
            for leaf, needed in zip(_leaves(layer), needs, strict=True)
        ]
        wanted = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
        results = layer_without_kernels(cell, _with_leaves(layer, *leaves))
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
    return spread(backward(*layer, cache, *grads, list(needs))[0], needs)


def _define(cell: Cell, name: str, capturable: bool) -> tuple[Op, Op]:
    def cpu_only(*args: Any) -> bool:
        weights, directions = args[_FIRST_WEIGHT], max(args[_DIRECTIONS], 1)  # Not checked yet.
        return cell.cpu_only(has_projection(weights[: len(weights) // directions]))

    # Returns the gradients that `needs` marks among x, h0, c0, peepholes and the weights.
    backward = Op(
        f"{name}_backward({_ARGUMENTS}, Tensor cache, Tensor? grad_out, Tensor? grad_cells, "
        "Tensor? grad_hn, Tensor? grad_cn, bool[] needs) -> Tensor[]",
        fake=_fake_backward,
        fallback=partial(_fallback_backward, cell),
        reference=partial(_reference_backward, cell),
        check_shapes=partial(_check_backward_shapes, cell),
        check_values=lambda *args: check_values_and_cache(Layer(*args[:_COUNT])),
        needs_cuda_build=True,
        cpu_only=cpu_only,
        capturable=capturable,
        native=f"{cell.name}_layer_backward",
    )
    forward = Op(
        f"{name}({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        fallback=partial(_fallback, cell),
        fake=lambda *args: _allocate(cell, Layer(*args)),
        reference=lambda *args: (*reference.run_layer(cell, Layer(*args)), None),
        check_shapes=lambda *args: check_shapes(cell, Layer._make(args)),
        check_values=lambda *args: check_values_and_cache(Layer(*args)),
        gradient=Gradient(_FIRST_WEIGHT + 1, 4, _save, partial(_gradients, backward)),
        needs_cuda_build=True,
        cpu_only=cpu_only,
        capturable=capturable,
        native=f"{cell.name}_layer",
    )
    return forward, backward


# By the cell's name.
_PASSES = {cell.name: _define(cell, f"{cell.name}_layer", True) for cell in CELLS.values()}
LAYER_OPS = {name: passes[0] for name, passes in _PASSES.items()}
BACKWARD_OPS = {name: passes[1] for name, passes in _PASSES.items()}
# For layouts that the host reads: a replayed CUDA graph would keep those of its capture.
_HOST_PLANNED_OPS = {
    cell.name: _define(cell, f"{cell.name}_layer_host_planned", False)[0] for cell in CELLS.values()
}


def run_layer(cell: Cell, layer: Layer) -> Outputs:
    """(out, cells, h_n, c_n, cache). Each back end orders the cache's tokens as it likes."""
    host_planned = layer.batch_sizes is not None or layer.steps is None
    return (_HOST_PLANNED_OPS if host_planned else LAYER_OPS)[cell.name](*layer)


def layer_in_graph(cell: Cell, layer: Layer) -> Outputs:
    """The same for a graph. Without kernels the host plans each call, and no cache is filled."""
    if _backend.prefers_torch(layer.x, cell.cpu_only(layer.projected)):
        return _HOST_PLANNED_OPS[cell.name](*layer._replace(cached_tokens=0))
    return run_layer(cell, layer)
