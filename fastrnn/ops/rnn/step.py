"""One step of any cell, as one call of its layer op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from fastrnn import _backend
from fastrnn._op import Outputs, autocasts, spread, wants_reference
from fastrnn._storage import any_freed, check_storages, check_storages_in_backward
from fastrnn._torch_internals import bare_function, is_tracing
from fastrnn._validation import check_floating, check_tensor
from fastrnn.ops.rnn.checks import check_shapes
from fastrnn.ops.rnn.forms import as_hx, given_states, needs_gradient
from fastrnn.ops.rnn.inference import infer
from fastrnn.ops.rnn.layer import BACKWARD_OPS, LAYER_OPS
from fastrnn.reference._precision import without_autocast
from fastrnn.reference.cells import CELLS, Cell
from fastrnn.reference.rnn import Layer


def run_step(cell: Cell, x: Tensor, weights: list[Tensor], hx: Any) -> Any:
    """The state after `hx`: h, or (h, c). `x` is [B, I] or [I], and `weights` are one layer's."""
    found = infer(cell, x, hx, weights, 1, 1, False, False, True)
    if type(found) is tuple:
        return found[1]
    if (
        found
        and x.dim() == 2
        and weights[0].numel()
        and (cell.has_gpu_kernel or not _backend.on_gpu(x))
    ):
        first = (None, None) if hx is None else hx if len(cell.states) == 2 else (hx, None)
        return _TRAINING_STEPS[cell.name](x, *first, *weights)
    states = given_states(cell, hx)
    if type(x) is not Tensor:
        check_floating("input", x)
    if x.dim() != 2:
        return _unbatched(cell, x, weights, states)
    if autocasts(x):
        return _in_the_weights_dtype(cell, x, weights, states)
    foreign_graph = _backend.exporting_to_onnx() if is_compiling() else is_tracing()
    if not foreign_graph and weights[0].numel() == 0:  # The op would take `x` as preprojected.
        return run_step(cell, *_with_a_zero_input(x, weights), hx)
    h0, c0 = (*states, None, None)[:2]
    step = _as_layer(x, h0, c0, weights, needs_gradient((*weights, x, h0, c0)))
    to_torch = foreign_graph or _backend.prefers_torch(x, not cell.has_gpu_kernel)
    if to_torch and not wants_reference():
        return _on_torch(cell, Layer(*step), states)
    results = LAYER_OPS[cell.name](*step)
    return results[2:4] if len(cell.states) == 2 else results[2]


def _as_layer(x: Tensor, h0: Any, c0: Any, weights: Sequence[Tensor], cached: bool) -> Outputs:
    """The fields of a `Layer`, whose constructor would cost a tenth of a small step."""
    batch = x.shape[0]
    return (
        x, h0, c0, None, weights, None, None, None, None, None, batch, 1, False, 1, False, False,
        batch if cached else 0,
    )  # fmt: skip


def _training_step(cell: Cell) -> Callable[..., Any]:
    """Both passes of the layer op, for plain tensors: (x, h0, c0, *weights) -> the next state.

    A loop over a small cell is bound by Python, and a step has few of a layer's arguments and
    results. This takes a fifth less time than the op's own `autograd.Function`.
    """
    op, backward_op = LAYER_OPS[cell.name], BACKWARD_OPS[cell.name]
    call, paired = op.native.call, cell.has_cell_state

    def forward(ctx: Any, x: Tensor, h0: Any, c0: Any, *weights: Tensor) -> Any:
        step = _as_layer(x, h0, c0, weights, True)
        _, _, h, c, cache = call(*step) or op.explain(*Layer(*step)._replace(weights=[*weights]))
        ctx.save_for_backward(x, h0, c0, cache, *weights)
        if paired:
            ctx.set_materialize_grads(False)
        return (h, c) if paired else h

    def backward(ctx: Any, grad_h: Any, grad_c: Any = None) -> Outputs:
        x, h0, c0, cache, *weights = ctx.saved_tensors
        needs = ctx.needs_input_grad
        if grad_h is None and grad_c is None:
            return (None,) * len(needs)
        step, marks = _as_layer(x, h0, c0, weights, True), [*needs[:3], False, *needs[3:]]
        found = backward_op(*step, cache, None, None, grad_h, grad_c, marks)[0]
        return tuple(spread(found, needs))

    return bare_function(op.name, forward, backward)


_TRAINING_STEPS = {cell.name: _training_step(cell) for cell in CELLS.values()}


def _unbatched(cell: Cell, x: Tensor, weights: list[Tensor], states: Sequence[Tensor]) -> Any:
    if x.dim() != 1:
        raise ValueError(f"input must have 1 or 2 axes, got shape {list(x.shape)}")
    for name, state in zip(cell.states, states, strict=False):
        check_tensor(name, state, (None,), state.dtype, state.device)
    found = run_step(cell, x.unsqueeze(0), weights, as_hx([s.unsqueeze(0) for s in states]))
    return as_hx([state.squeeze(0) for state in given_states(cell, found)])


def _with_a_zero_input(x: Tensor, weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    if len(weights[0]) == 0:
        raise ValueError("hidden_size must be at least 1, got 0")
    check_tensor("input", x, (x.shape[0], 0), x.dtype, x.device)
    return pad(x, (0, 1)), [pad(weights[0], (0, 1)), *weights[1:]]


def _in_the_weights_dtype(
    cell: Cell, x: Tensor, weights: list[Tensor], states: Sequence[Tensor]
) -> Any:
    """The rule under autocast. A narrower step would copy the weights and round c on every call."""
    if not is_compiling():
        check_storages(dict(zip(cell.states, states, strict=False), input=x))
    dtype = weights[0].dtype
    x, *states = [t.to(dtype) if t.dtype in _backend.KERNEL_DTYPES else t for t in (x, *states)]
    with without_autocast(x):
        return run_step(cell, x, weights, as_hx(states))


def _on_torch(cell: Cell, step: Layer, states: Sequence[Tensor]) -> Any:
    x, weights, tracing = step.x, step.weights, not is_compiling() and is_tracing()
    if not tracing:  # There sizes are tensors, and comparing one gives a warning.
        check_shapes(cell, step)
    named = {}
    if not (tracing or is_compiling()) and (
        step.cached_tokens or any_freed([x, *states, *weights])
    ):
        named = {f"weights[{i}]": weight for i, weight in enumerate(weights)}
        named.update(zip(cell.states, states, strict=False), input=x)
        check_storages(named)
    states = states or [x.new_zeros(step.batch, weights[1].shape[1])] * len(cell.states)
    found = getattr(torch, f"{cell.name}_cell")(x, as_hx(states), *weights)
    if named:
        check_storages_in_backward(given_states(cell, found), named)
    return found
