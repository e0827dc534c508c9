"""Every op fits PyTorch: the dispatcher, the compiler, export, transforms and autocast."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

import fastrnn
from fastrnn._comparison import placed, results_and_gradients
from tests.support import THOROUGH
from tests.support.backends import DEVICE
from tests.support.calls import (
    CORE,
    FROZEN,
    Recorder,
    as_function_of_leaves,
    assert_agree,
    defined_ops,
    loss_of,
    recorded_calls,
)
from tests.support.cases import first_of_each_op


@pytest.fixture(params=CORE)
def case(request):
    return CORE[request.param]


def test_core_cases_reach_every_op():
    reached = {op.name() for case in (CORE | FROZEN).values() for op, _ in recorded_calls(case)}

    def with_one_rnn(names):  # Its two nonlinearities differ only inside the kernels.
        return {name.replace("rnn_relu", "rnn_tanh") for name in names}

    assert with_one_rnn(reached) == with_one_rnn(defined_ops())


@pytest.mark.parametrize("name", CORE | FROZEN)
def test_opcheck(name):
    for op, args in recorded_calls((CORE | FROZEN)[name]):
        forward = "backward" not in op.name() and name in CORE
        args = pytree.tree_map_only(
            torch.Tensor,
            lambda t, forward=forward: t.detach().requires_grad_(forward and t.requires_grad),
            args,
        )
        # Its remaining check traces both passes with dynamic sizes, as the test of compiling does.
        quick = {"test_utils": ("test_schema", "test_autograd_registration", "test_faketensor")}
        report = torch.library.opcheck(op, args, **({} if THOROUGH else quick))
        assert set(report.values()) == {"SUCCESS"}


def test_dispatcher_route_equals_direct_route(case):
    args = placed(case.args(), torch.float32, DEVICE)
    direct = results_and_gradients(case.function, args, torch.float32)
    with Recorder():
        dispatched = results_and_gradients(case.function, args, torch.float32)
    torch.testing.assert_close(dispatched, direct, rtol=0, atol=0)


def test_gradcheck_of_reference(case):
    function, leaves = as_function_of_leaves(case, torch.float64, "cpu")
    assert torch.autograd.gradcheck(loss_of(function), leaves, fast_mode=True)


def test_second_derivative(case):
    function, leaves = as_function_of_leaves(case)

    def curvature():
        options = {"materialize_grads": True}
        first = torch.autograd.grad(
            loss_of(function)(*leaves), leaves, create_graph=True, **options
        )
        return torch.autograd.grad(sum(g.square().sum() for g in first), leaves, **options)

    actual = curvature()
    with fastrnn.backend("reference"):
        assert_agree(actual, curvature())


def test_forward_mode_and_func_grad_agree_with_backward(case):
    function, leaves = as_function_of_leaves(case)
    loss = loss_of(function)
    grads = torch.autograd.grad(loss(*leaves), leaves, materialize_grads=True)
    plain = tuple(leaf.detach() for leaf in leaves)
    assert_agree(torch.func.grad(loss, tuple(range(len(plain))))(*plain), grads)
    slope = sum(grad.square().sum() for grad in grads)
    assert_agree(torch.func.jvp(loss, plain, grads)[1], slope)
    with forward_ad.dual_level():
        dual = loss(*map(forward_ad.make_dual, plain, grads))
        assert_agree(forward_ad.unpack_dual(dual).tangent, slope)


def test_vmap(case):
    function, leaves = as_function_of_leaves(case)
    stacked = [torch.stack([leaf, -leaf]).detach() for leaf in leaves]
    batched = torch.func.vmap(function)(*stacked)
    for i in range(2):
        assert_agree([y[i] for y in batched], function(*(leaf[i] for leaf in stacked)))


def test_backward_twice_through_one_graph(case):
    function, leaves = as_function_of_leaves(case)
    loss = loss_of(function)(*leaves)
    first = torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
    second = torch.autograd.grad(loss, leaves, materialize_grads=True)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_each_gradient_alone(case):
    function, leaves = as_function_of_leaves(case)
    together = torch.autograd.grad(loss_of(function)(*leaves), leaves, materialize_grads=True)
    for i, leaf in enumerate(leaves):
        loss = loss_of(function)(*(t if t is leaf else t.detach() for t in leaves))
        if loss.requires_grad:
            assert_agree(torch.autograd.grad(loss, leaf, materialize_grads=True), together[i])
        else:
            assert not together[i].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(case, dtype):
    args = placed(case.args(), torch.float32, DEVICE)
    # Values that the narrow type holds exactly, so that rounding the inputs changes no choice.
    args = placed(placed(args, dtype, DEVICE), torch.float32, DEVICE)
    expected = results_and_gradients(case.function, args, dtype)
    with torch.autocast(DEVICE.type, dtype):
        actual = results_and_gradients(case.function, args, dtype)
    assert_agree(actual, expected, dtype)
    assert all(value.dtype == torch.float32 for key, value in actual.items() if "gradient" in key)


@pytest.mark.compile
def test_compile_fullgraph(case):
    torch.compiler.reset()
    args = placed(case.args(), torch.float32, DEVICE)
    # Inductor sees the same op in each of its cases, and takes seconds to build what surrounds it.
    lowered = THOROUGH or case in first_of_each_op(lambda case: case.core).values()
    compiler = "inductor" if lowered else "aot_eager"
    compiled = torch.compile(case.function, fullgraph=True, dynamic=True, backend=compiler)
    actual = results_and_gradients(compiled, args, torch.float32)
    assert_agree(actual, results_and_gradients(case.function, args, torch.float32))


@pytest.mark.compile
def test_export_keeps_gradients(case):
    class Wrapper(torch.nn.Module):
        def forward(self, args):
            return case.function(*args)

    args = placed(case.args(), torch.float32, DEVICE)
    frozen = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
    exported = torch.export.export(Wrapper(), (frozen,)).module()
    assert "fastrnn" in exported.code
    actual = results_and_gradients(exported, (args,), torch.float32)
    assert_agree(actual, results_and_gradients(case.function, args, torch.float32))


@pytest.mark.parametrize(
    ("name", "capturable"),
    [
        ("lstm-lengths", True),
        ("lstm-packed", False),
        ("attention_decoder-unsorted", True),
        ("attention_decoder-host-planned", False),
    ],
)
def test_layouts_that_the_host_reads_stay_out_of_cuda_graphs(name, capturable):
    calls = recorded_calls(CORE[name], DEVICE)
    assert [torch.Tag.cudagraph_unsafe not in op.tags for op, _ in calls] == [capturable] * 2


@pytest.mark.compile
def test_the_compiler_follows_the_chosen_backend():
    torch.compiler.reset()
    fused = []

    def record(graph, _):
        fused.append("fastrnn.masked_softmax" in graph.code)
        return graph

    compiled = torch.compile(fastrnn.masked_softmax, fullgraph=True, backend=record)
    for name in ("reference", "auto"):
        with fastrnn.backend(name):
            compiled(torch.randn(2, 3, device=DEVICE))
    assert fused == [False, True]
