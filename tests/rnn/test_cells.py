"""`LSTMCell`, `GRUCell` and `RNNCell`."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode

import fastrnn
from fastrnn._comparison import tensors_in
from tests.support.backends import DEVICE
from tests.support.modules import each, each_cell, random_state


class Loop(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, xs, hx=None):
        for x in xs:
            hx = self.cell(x, hx)
        return hx


def outcome(cell, xs, hx=None, loop=None):
    """The last state, and every gradient."""
    xs = xs.to(cell.weight_ih).requires_grad_()
    last = (loop or Loop(cell))(xs, hx)
    leaves = [xs, *(tensors_in(hx) if hx is not None else ()), *cell.parameters()]
    return last, torch.autograd.grad(sum(y.sin().sum() for y in tensors_in(last)), leaves)


@each_cell
@pytest.mark.parametrize(("batch", "bias"), [((4,), True), ((), False)], ids=["batch", "unbatched"])
def test_equals_torchs_cell(kind, backend, batch, bias):
    ours, stock = kind.pair(3, 5, bias, device=backend.device)
    xs = torch.randn(3, *batch, 3)
    for hx in (None, random_state(ours, *batch)):
        assert_close(outcome(ours, xs, hx), outcome(stock, xs, hx))


@each_cell
def test_second_derivatives_of_the_last_state_alone_with_a_weight_held_fixed(kind):
    def curvature(cell):
        cell.weight_hh.requires_grad_(False)
        leaves = [cell.weight_ih, cell.bias_hh]
        loss = tensors_in(Loop(cell)(xs))[-1].sin().sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return first, torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)

    xs = torch.randn(3, 4, 3)
    assert_close(*map(curvature, kind.pair(3, 5)))


@each_cell
def test_a_weight_freed_before_either_pass_is_named(kind):
    cell, x = kind(3, 5), torch.randn(2, 3)
    h = tensors_in(cell(x))[0]
    cell.weight_hh.untyped_storage().resize_(0)
    for run in (h.sum().backward, lambda: cell(x)):
        with pytest.raises(RuntimeError, match=r"storage of weights\[1\].* was freed"):
            run()


@each_cell
def test_a_step_is_one_autograd_node(kind):
    cell = kind(3, 5)
    h = tensors_in(cell(torch.randn(2, 3), random_state(cell, 2)))[0]
    assert not h._is_view()
    assert {node.name() for node, _ in h.grad_fn.next_functions if node} == {
        "torch::autograd::AccumulateGrad"
    }


@each_cell
def test_float64_runs_on_torchs_op(kind):
    ours, stock = kind.pair(3, 5, device=DEVICE, dtype=torch.float64)
    xs = torch.randn(3, 2, 3)
    assert_close(outcome(ours, xs), outcome(stock, xs), rtol=0, atol=0)


@each_cell
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_a_cell_runs_in_its_weights_dtype(kind, dtype):
    cell = kind(3, 5, device=DEVICE)
    xs = torch.randn(3, 2, 3, device=DEVICE).to(dtype)
    hx = tree_map(lambda state: state.to(dtype), random_state(cell, 2))
    expected = Loop(cell)(xs.float(), tree_map(lambda state: state.float(), hx))
    with torch.autocast(DEVICE.type, dtype):
        found = Loop(cell)(xs, hx)
    assert_close(found, expected, rtol=0, atol=0)


@each("lstm_cell", "gru_cell")
def test_a_state_may_be_changed_in_place_between_steps(kind):
    def zero_the_first_row(cell, args, state):
        for tensor in tensors_in(state):
            tensor[0] = 0

    def the_same_on_a_copy(cell, args, state):
        return tree_map(lambda tensor: tensor * torch.tensor([[0], [1]], device=DEVICE), state)

    (ours, stock), xs = kind.pair(3, 5, device=DEVICE), torch.randn(3, 2, 3)
    ours.register_forward_hook(zero_the_first_row)
    stock.register_forward_hook(the_same_on_a_copy)
    assert_close(outcome(ours, xs), outcome(stock, xs))


def normalise(cell):
    parametrizations.weight_norm(cell, "weight_hh")


def drop_a_bias(cell):
    cell.bias_ih = None


@each("gru_cell")
@pytest.mark.parametrize("edit", [normalise, drop_a_bias])
def test_edited_weights_mean_what_they_do_on_torchs_cell(kind, edit):
    cell, xs = kind.stock(3, 5), torch.randn(3, 2, 3)
    edit(cell)
    expected = outcome(cell, xs)
    assert_close(outcome(fastrnn.convert(cell), xs), expected)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@each("lstm_cell", "gru_cell")
def test_a_cell_without_inputs(kind):
    (ours, stock), xs = kind.pair(0, 5), torch.randn(3, 2, 0)
    assert_close(outcome(ours, xs), outcome(stock, xs))


@each("lstm_cell", "gru_cell")
def test_flops_are_torchs(kind):
    counts = []
    for cell in kind.pair(3, 5):
        with FlopCounterMode(display=False) as counter:
            tensors_in(cell(torch.randn(2, 3), random_state(cell, 2)))[0].sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.compile
@each("lstm_cell", "gru_cell", "relu_cell")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_loop_compiles_to_one_graph_for_any_batch(kind, dtype):
    torch.compiler.reset()
    cell = kind(3, 5, device=DEVICE, dtype=dtype)
    loop = torch.compile(Loop(cell), fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, batch in (("default", 4), ("fail_on_recompile", 7)):
        xs = torch.randn(2, batch, 3)
        with torch.compiler.set_stance(stance):
            assert_close(outcome(cell, xs, loop=loop), outcome(cell, xs))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "error::torch.jit.TracerWarning")
@each("lstm_cell", "gru_cell")
def test_a_traced_cell_runs_at_another_batch(kind):
    model, x = nn.Sequential(kind(3, 5)), torch.randn(4, 3)
    for traced in (torch.jit._trace.trace(model, x[:2]), torch.fx.symbolic_trace(model)):
        assert_close(traced(x), model(x))
