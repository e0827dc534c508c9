"""All the layers of a frozen module as one op. `FrozenStack` describes the arguments."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from fastrnn import _backend
from fastrnn._native_op import NativeOp
from fastrnn._op import Op, Outputs, autocasts
from fastrnn._torch_internals import in_dual_level
from fastrnn._validation import Indices, check_floating, check_tensor
from fastrnn.ops.rnn.checks import check_rows, check_values
from fastrnn.ops.rnn.forms import (
    Sequences,
    describe_rows,
    first_states,
    given_states,
    in_form_of,
    needs_gradient,
    reordered,
    reset_flags,
    tokens_of,
)
from fastrnn.ops.rnn.inference import STACK_ARGUMENTS
from fastrnn.ops.rnn.layer import layer_in_graph
from fastrnn.reference import frozen_rnn as reference
from fastrnn.reference._precision import without_autocast
from fastrnn.reference.cells import Cell
from fastrnn.reference.formats import DEEPEST_INT8, FORMATS, packed_shape
from fastrnn.reference.frozen_rnn import CELLS_BY_CODE, FrozenStack
from fastrnn.reference.rnn import Layer

# The fields of a `FrozenStack` from `code` on.
Settings = tuple[
    int, int, int, bool, list[Tensor], list[Tensor], Tensor | None, bool, int, int, int
]


def refuse_int8_on(device: torch.device) -> NoReturn:
    raise ValueError(
        f"int8 runs on CPU only, but the model is on {device}; move it to the CPU, or freeze it to "
        "torch.bfloat16"
    )


def _refuse_gradients(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a frozen module has no gradients, but its input, its state or a bias requires one; call "
        "it under torch.no_grad(), or differentiate the model that it was frozen from"
    )


def _check_shapes(*args: Any) -> None:
    stack = FrozenStack(*args)
    x, count = stack.x, stack.layers * stack.directions
    check_floating("input", x)
    _check_settings(stack)
    _check_weights(stack)
    flat = stack.one_step or stack.offsets is not None or stack.batch_sizes is not None
    check_tensor("input", x, (*[None] * (1 if flat else 2), stack.input_size), x.dtype, x.device)
    for name, indices in (("offsets", stack.offsets), ("batch_sizes", stack.batch_sizes)):
        if indices is not None:
            check_tensor(name, indices, (None,), torch.int64, indices.device)
    if stack.batch_sizes is not None and (stack.h0 is None or stack.h0.dim() != 3):
        raise ValueError("input with batch_sizes needs an h_0 of 3 axes")
    layer = stack.first_layer()
    check_rows(layer, stack.input_size)
    sequences = (layer.batch,) if stack.one_step else (count, layer.batch)
    check_tensor("h_0", stack.h0, (*sequences, stack.h_size), x.dtype, x.device)
    check_tensor("c_0", stack.c0, (*sequences, stack.hidden_size), x.dtype, x.device)
    check_tensor("peepholes", stack.peepholes, (count, 3, stack.hidden_size), x.dtype, x.device)


def _check_settings(stack: FrozenStack) -> None:
    sizes = stack.layers, stack.input_size, stack.hidden_size, stack.h_size
    if stack.code not in CELLS_BY_CODE or stack.directions not in (1, 2) or min(sizes) < 1:
        raise ValueError(
            f"no module has cell {stack.code}, {stack.layers} layers, {stack.directions} "
            f"directions and the sizes {list(stack[-3:])}"
        )
    extras = stack.proj_size or stack.return_cells or stack.peepholes is not None
    if not stack.cell.has_cell_state and (extras or stack.c0 is not None):
        raise ValueError("only an LSTM takes c_0, peepholes, proj_size and return_cells")
    indexed = stack.offsets is not None or stack.batch_sizes is not None
    if stack.one_step and (extras or indexed or stack.layers * stack.directions > 1):
        raise ValueError("one step takes one plain layer, and neither offsets nor batch_sizes")


def _check_weights(stack: FrozenStack) -> None:
    x, count, each = stack.x, stack.layers * stack.directions, len(stack.shapes(0))
    if len(stack.matrices) != count * each or len(stack.biases) not in (0, 2 * count):
        raise ValueError(
            f"got {len(stack.matrices)} matrices and {len(stack.biases)} biases for {count} layers "
            "and directions"
        )
    for i, packed in enumerate(stack.matrices):
        name = f"packed weight_{('ih', 'hh', 'hr')[i % each]}"
        shape, gates = stack.shapes(i // each // stack.directions)[i % each]
        if packed.dtype not in FORMATS:
            raise TypeError(f"{name} must be torch.int32, int16 or int8, got {packed.dtype}")
        wanted = packed_shape(FORMATS[packed.dtype], shape, gates)
        check_tensor(name, packed, wanted, packed.dtype, x.device)
        if packed.dtype == torch.int8 and not x.is_meta and (_backend.on_gpu(x) or not x.is_cpu):
            refuse_int8_on(x.device)
        if packed.dtype == torch.int8 and shape[1] > DEEPEST_INT8:
            raise ValueError(
                f"{name} has {shape[1]} columns, but int8 holds {DEEPEST_INT8} at most"
            )
    for bias in stack.biases:
        check_tensor("bias", bias, (stack.cell.gates * stack.hidden_size,), x.dtype, x.device)


def _allocate(*args: Any) -> Outputs:
    stack = FrozenStack(*args)
    rows, directions, batch = stack.x.shape[:-1], stack.directions, stack.first_layer().batch
    sequences = (batch,) if stack.one_step else (stack.layers * directions, batch)
    shapes = (
        ((*rows, directions * stack.h_size), not stack.one_step),
        ((*sequences, stack.h_size), True),
        ((*sequences, stack.hidden_size), stack.cell.has_cell_state),
        ((*rows, directions * stack.hidden_size), stack.return_cells),
    )
    return ([stack.x.new_empty(shape) for shape, present in shapes if present],)


def _fallback(*args: Any) -> Outputs:
    """The usual layers on unpacked weights, in float32. Only on CPU are the rows rounded too."""
    stack = FrozenStack(*args)
    exact = all(packed.dtype == torch.int32 for packed in stack.matrices)
    if not exact and stack.x.is_cpu and not _backend.on_gpu(stack.x):
        return ([result.contiguous() for result in reference.frozen_rnn(stack)],)

    def run(_: int, layer: Layer) -> Sequence[Tensor]:
        x, h0, c0, peepholes = [None if tensor is None else tensor.float() for tensor in layer[:4]]
        weights = [weight.float() for weight in layer.weights]
        found = layer_in_graph(stack.cell, Layer(x, h0, c0, peepholes, weights, *layer[5:]))  # type: ignore[arg-type]
        return [result.to(stack.x.dtype) for result in found[:4]]

    with torch.no_grad(), without_autocast(stack.x):
        return (reference.layer_by_layer(stack, run),)


_SIGNATURE = (
    f"({STACK_ARGUMENTS.replace('int? steps', 'SymInt? steps')}, Tensor[] matrices, "
    "Tensor[] biases, Tensor? peepholes, bool return_cells, int input_size, int hidden_size, "
    "int proj_size) -> Tensor[]"
)
_op = Op(
    f"frozen_rnn{_SIGNATURE}",
    fake=_allocate,
    reference=lambda *args: (reference.frozen_rnn(FrozenStack(*args)),),
    check_shapes=_check_shapes,
    check_values=lambda *args: check_values(FrozenStack(*args).first_layer()),
    fallback=_fallback,
    cpu_only=lambda *_: True,
    capturable=False,
)
torch.library.register_autograd(_op.overload, _refuse_gradients)  # For exported programs.
_call_eagerly = NativeOp(f"frozen_stack{_SIGNATURE}").call_eagerly


def run_frozen(
    cell: Cell,
    input: Sequences,
    hx: Any,
    frozen: Settings,
    like: Tensor,
    one_step: bool = False,
    batch_first: bool = False,
    lengths: Indices | None = None,
    resets: Sequences | None = None,
) -> list[Any]:
    """The op's results, for a user's call of a module that has the dtype and device of `like`."""
    states = given_states(cell, hx)
    if type(input) is Tensor and input.dtype is like.dtype and not is_dynamo_compiling():
        h0, c0 = states if len(states) == 2 else (hx, None)
        found = _call_eagerly(
            input, h0, c0, lengths, None, None, resets, None, batch_first, one_step, *frozen
        )
        if type(found) is tuple:
            return found[0]
    if _backend.exporting_to_onnx():
        raise RuntimeError("a frozen module has no ONNX form; export the model before freezing it")
    if one_step:
        return _step(cell, input, states, frozen, like)  # type: ignore[arg-type]
    return _sequences(cell, input, states, frozen, like, batch_first, lengths, resets)


def _step(
    cell: Cell, x: Tensor, states: Sequence[Tensor], frozen: Settings, like: Tensor
) -> list[Any]:
    check_floating("input", x)
    if x.dim() == 1:
        for name, state in zip(cell.states, states, strict=False):
            check_tensor(name, state, (None,), state.dtype, state.device)
        found = _step(cell, x[None], [state[None] for state in states], frozen, like)
        return [state[0] for state in found]
    h0, c0 = (*states, None, None)[:2]
    return _call(FrozenStack(x, h0, c0, None, None, None, None, None, False, True, *frozen), like)


def _sequences(
    cell: Cell,
    input: Sequences,
    states: Sequence[Tensor],
    frozen: Settings,
    like: Tensor,
    batch_first: bool,
    lengths: Indices | None,
    resets: Sequences | None,
) -> list[Any]:
    x, h0 = tokens_of(input), states[0] if states else None
    check_floating("input", x)
    unbatched, count = isinstance(input, Tensor) and x.dim() == 2, frozen[1] * frozen[2]
    flags = None if resets is None else reset_flags(resets, input, x)
    if unbatched:
        rows = describe_rows(x.unsqueeze(1), lengths, h0, False, None)
        flags = None if flags is None else flags.unsqueeze(1)
    else:
        rows = describe_rows(input, lengths, h0, batch_first, None)
    if states:
        states = first_states(cell, states, input, rows, count, unbatched)
    elif isinstance(input, PackedSequence):
        states = [x.new_zeros(count, rows.batch, frozen[-1] or frozen[-2])]
    h0, c0 = (*states, None, None)[:2]
    layout = rows.lengths, rows.offsets, rows.batch_sizes, flags, rows.steps, rows.batch_first
    arguments: tuple[Any, ...] = (rows.x, h0, c0, *layout, False, *frozen)
    out, *others = _call(FrozenStack(*arguments), like)
    states, cells = others[: len(cell.states)], others[len(cell.states) :]
    if unbatched:
        states = [state.squeeze(1) for state in states]
    elif isinstance(input, PackedSequence):
        states = reordered(states, input, "unsorted_indices")
    return [in_form_of(input, out), *states, *[in_form_of(input, rows) for rows in cells]]


def _call(stack: FrozenStack, like: Tensor) -> list[Tensor]:
    """Under autocast it runs in the model's dtype. A float64 model runs in float32."""
    floats = [*stack[:3], stack.peepholes, *stack.biases]
    if needs_gradient(floats) or in_dual_level():
        _refuse_gradients()
    dtype = torch.float32 if like.dtype == torch.float64 else like.dtype
    accepted = (like.dtype, *_backend.KERNEL_DTYPES) if autocasts(stack.x) else (like.dtype,)
    for name, tensor in zip(("input", "h_0", "c_0"), stack[:3], strict=True):
        if tensor is not None and (tensor.dtype not in accepted or tensor.device != like.device):
            raise (ValueError if tensor.dtype in accepted else TypeError)(
                f"{name} is {tensor.dtype} on {tensor.device}, but the model is {like.dtype} on "
                f"{like.device}"
            )
    x, h0, c0, peepholes, *biases = [
        t if t is None or t.dtype == dtype else t.to(dtype) for t in floats
    ]
    stack = stack._replace(x=x, h0=h0, c0=c0, peepholes=peepholes, biases=biases)  # type: ignore[arg-type]
    # An exported program would keep `no_grad`, and then give wrong gradients rather than refuse.
    with nullcontext() if is_compiling() else torch.no_grad():
        (results,) = _op(*stack)
    return results if dtype == like.dtype else [result.to(like.dtype) for result in results]
