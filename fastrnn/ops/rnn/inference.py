"""Inference through all the layers of a module, in one native call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastrnn._native_op import NativeOp
from fastrnn._torch_internals import any_autocast_enabled
from fastrnn.reference.cells import Cell

# As `Stack::Slot` in csrc/torch/ops/rnn_stack.h. Padded input and its states may be unbatched. With
# `one_step` they have no axis of time or of layers, and there is no `out`. Only ragged input needs
# `steps`. The results are out, h_n and c_n.
STACK_ARGUMENTS = (
    "Tensor x, Tensor? h0, Tensor? c0, Tensor? lengths, Tensor? offsets, Tensor? batch_sizes, "
    "Tensor? resets, int? steps, bool batch_first, bool one_step, int cell, int layers, "
    "int directions, bool reverse"
)
STACK_RESULTS = "(Tensor?, Tensor, Tensor?)"

_stack = NativeOp(f"rnn_stack({STACK_ARGUMENTS}, Tensor[] weights) -> {STACK_RESULTS}").call_eagerly


def infer(
    cell: Cell,
    x: Tensor,
    hx: Any,
    weights: Sequence[Any],
    layers: int = 1,
    directions: int = 1,
    reverse: bool = False,
    batch_first: bool = False,
    one_step: bool = False,
    lengths: Any = None,
    resets: Any = None,
    offsets: Tensor | None = None,
    batch_sizes: Tensor | None = None,
    steps: int | None = None,
) -> Any:
    """(out, the last state), or None for any call that is not plain, valid inference.

    True says that the tensors are plain and have kernels, but that one needs a gradient.

    Nothing need be checked first. `hx` and the last state are as a user has them, and `weights` is
    a flat list.
    """
    if is_dynamo_compiling() or any_autocast_enabled():
        return None
    h0, c0, paired = hx, None, len(cell.states) == 2
    if paired and hx is not None:
        if type(hx) not in (tuple, list) or len(hx) != 2:
            return None
        h0, c0 = hx
        if h0 is None or c0 is None:
            return None
    found = _stack(
        x, h0, c0, lengths, offsets, batch_sizes, resets, steps, batch_first, one_step, cell.code,
        layers, directions, reverse, weights,
    )  # fmt: skip
    if type(found) is not tuple:
        return found
    return found[0], found[1:] if paired else found[1]
