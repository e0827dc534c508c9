"""The recurrent cells: each one's formulas, and all that the layers need to know about it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

States = tuple[Tensor, ...]  # h, and then c if the cell has one.


class Node(NamedTuple):
    """A cell's ONNX node."""

    kind: str
    gates: tuple[int, ...]  # For each gate in ONNX's order, its place in torch's.
    attributes: Mapping[str, Any] = {}  # A list is repeated for each direction.


@dataclass(frozen=True, eq=False)
class Cell:
    name: str  # Our op is `<name>_layer`. torch's are `torch.<name>` and `torch.<name>_cell`.
    code: int  # Its `CellKind` in csrc/common/rnn_layout.h.
    gates: int  # The weights have gates * H rows, in torch's order.
    states: tuple[str, ...]  # Their names in error messages.
    cached_parts: int  # The kernels keep this many vectors of H floats for each token.
    has_gpu_kernel: bool
    node: Node
    # (W_ih x + b_ih, W_hh h + b_hh, the states, the peepholes) -> the next states.
    update: Callable[[Tensor, Tensor, States, Tensor | None], States]

    @property
    def has_cell_state(self) -> bool:
        """Only such a cell has peepholes, a projection and `cells` to return."""
        return len(self.states) == 2

    def cpu_only(self, projected: bool) -> bool:
        return projected or not self.has_gpu_kernel


def _lstm(inputs: Tensor, recurrent: Tensor, states: States, peepholes: Tensor | None) -> States:
    c = states[1]
    i, f, g, o = (inputs + recurrent).chunk(4, dim=1)
    if peepholes is not None:
        i, f = i + peepholes[0] * c, f + peepholes[1] * c
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return (o if peepholes is None else o + peepholes[2] * c).sigmoid() * c.tanh(), c


def _gru(inputs: Tensor, recurrent: Tensor, states: States, _: Tensor | None) -> States:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = inputs.chunk(3, dim=1), recurrent.chunk(3, dim=1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    return ((1 - z) * (x_n + r * h_n).tanh() + z * states[0],)


def _rnn_tanh(inputs: Tensor, recurrent: Tensor, states: States, _: Tensor | None) -> States:
    return ((inputs + recurrent).tanh(),)


def _rnn_relu(inputs: Tensor, recurrent: Tensor, states: States, _: Tensor | None) -> States:
    return ((inputs + recurrent).relu(),)


LSTM = Cell(
    name="lstm",
    code=0,
    gates=4,
    states=("h_0", "c_0"),
    cached_parts=5,
    has_gpu_kernel=True,
    node=Node("LSTM", (0, 3, 1, 2)),
    update=_lstm,
)
GRU = Cell(
    name="gru",
    code=1,
    gates=3,
    states=("h_0",),
    cached_parts=5,
    has_gpu_kernel=True,
    node=Node("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    update=_gru,
)
RNN_TANH = Cell(
    name="rnn_tanh",
    code=2,
    gates=1,
    states=("h_0",),
    cached_parts=1,
    has_gpu_kernel=False,
    node=Node("RNN", (0,), {"activations": ["Tanh"]}),
    update=_rnn_tanh,
)
RNN_RELU = Cell(
    name="rnn_relu",
    code=3,
    gates=1,
    states=("h_0",),
    cached_parts=1,
    has_gpu_kernel=False,
    node=Node("RNN", (0,), {"activations": ["Relu"]}),
    update=_rnn_relu,
)

# By the `mode` of torch's modules.
CELLS = {cell.name.upper(): cell for cell in (LSTM, GRU, RNN_TANH, RNN_RELU)}


def rnn_cell(nonlinearity: str) -> Cell:
    if nonlinearity == "tanh":
        return RNN_TANH
    if nonlinearity == "relu":
        return RNN_RELU
    raise ValueError(f'nonlinearity must be "tanh" or "relu", got {nonlinearity!r}')
