"""Each private name of torch that fastrnn uses still means what we take it to mean."""

import ast
import re
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from fastrnn import _torch_internals as internals
from tests.support import ROOT

CAN_TRACE = hasattr(torch.jit, "trace")
# The names that change torch's behaviour are tested where they matter.
TESTED_ELSEWHERE = {
    "let_dynamo_trace": "tests/rnn: every module compiles as one graph",
    "restore_in_checkpoints": "test_wrappers.py: a checkpoint recomputes on the same back end",
    "break_graph": "tests/rnn: a list of lengths under torch.compile",
    "FunctionalTensor": "test_private_indices.py: compiled graphs copy their indices",
    "FunctionalTensorMode": "test_boundary.py: a compiled graph calls no Python",
    "compiling_ahead_of_time": "test_boundary.py: AOTInductor calls no Python",
    "current_stream": "every GPU test of the vocabulary loss",
}


class Passive(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def seen_inside(wrapper, probe):
    """What `probe` returns inside `wrapper(function, x)`."""
    seen = []
    wrapper(lambda x: seen.append(probe(x)) or x * 2, torch.ones(2))
    return seen[0]


def during_backward(probe, **options):
    seen, x = [], torch.ones(2, requires_grad=True)
    y = x * 2
    y.register_hook(lambda grad: seen.append(probe(grad)))
    upstream = torch.ones(3, 2) if options.get("is_grads_batched") else torch.ones(2)
    torch.autograd.grad(y, x, upstream, **options)
    return seen[0]


def test_private_names_stand_in_one_file():
    private = re.compile(
        r"\btorch(\.\w+)*\._[A-Za-z]\w*(?<!__)\b|^from torch\S* import .*\b_\w", re.M
    )
    for path in [*ROOT.glob("fastrnn/**/*.py"), *ROOT.glob("kernels/*.py")]:
        # old_format.py names two functions as old checkpoints spell them, and never calls them.
        if path.name not in ("_torch_internals.py", "old_format.py"):
            assert not private.search(path.read_text()), path


def test_each_name_has_a_test():
    tree = ast.parse((ROOT / "fastrnn/_torch_internals.py").read_text())
    names = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    names |= {node.targets[0].id for node in tree.body if isinstance(node, ast.Assign)}
    used_here = re.findall(r"internals\.(\w+)", (ROOT / __file__).read_text())
    assert names - {*used_here} == {*TESTED_ELSEWHERE}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracing_and_transforms():
    assert not internals.is_tracing() and not internals.transforms_active()
    if CAN_TRACE:
        assert seen_inside(torch.jit.trace, lambda _: internals.is_tracing())
    assert seen_inside(lambda f, x: torch.vmap(f)(x), lambda _: internals.transforms_active())
    assert not internals.in_dual_level()
    with forward_ad.dual_level():
        assert internals.in_dual_level()


def test_autocast():
    assert not internals.any_autocast_enabled()
    with torch.autocast("cpu"):
        assert internals.any_autocast_enabled()
        with internals.no_autocast():
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


def test_the_state_of_autograd():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * internals.forward_gradients_enabled()

    assert internals.forward_gradients_enabled() and not Probe.apply(torch.ones(()))
    for keeps in (False, True):
        assert (
            during_backward(lambda _: internals.backward_keeps_graph(), retain_graph=keeps) is keeps
        )
    assert internals.saved_tensor_hooks() is None
    with torch.autograd.graph.save_on_cpu():
        assert internals.saved_tensor_hooks() is not None


def test_autograd_inside_an_op():
    x = torch.ones(2, requires_grad=True)
    with torch._C._AutoDispatchBelowAutograd():
        assert not (x * 2).requires_grad
        with internals.autograd_inside_an_op():
            assert (x * 2).requires_grad


def test_a_bare_function_has_no_python_around_its_methods():
    callers = []

    def double(ctx, x):
        callers.append(sys._getframe(1).f_code.co_filename)
        return 2 * x

    x = torch.ones((), requires_grad=True)
    internals.bare_function("double", double, double)(x).backward()
    assert x.grad == 2 and len(callers) == 2 and torch.autograd.function.__file__ not in callers


def test_a_wrapped_overload():
    library = torch.library.Library("fastrnn_test", "FRAGMENT")
    library.define("negate(Tensor x) -> Tensor")
    library.impl("negate", torch.neg, "CPU")
    op = torch.ops.fastrnn_test.negate.default
    internals.wrap_dispatch(op, lambda dispatch: lambda x: dispatch(x) + 10)
    assert op(torch.ones(())) == 9


def test_kinds_of_tensor():
    x = torch.ones(2)
    assert not internals.is_subclass_like(x) and internals.is_subclass_like(x.to("meta"))
    with Passive():
        assert internals.is_subclass_like(x)
    for batched in (False, True):
        assert during_backward(internals.is_legacy_batched, is_grads_batched=batched) is batched
    assert internals.is_zero_tensor(torch._efficientzerotensor(2))
    assert not internals.is_zero_tensor(x)
    assert internals.base_of(x[1:][:1]) is x and internals.base_of(x) is x


def test_assertions():
    internals.assert_on_device(torch.tensor(True), "never")
    with pytest.raises(RuntimeError, match="our words"):
        internals.assert_on_device(torch.tensor(False), "our words")
    with pytest.raises(RuntimeError):
        internals.assume(False)


def test_operations_on_lists():
    given = [torch.tensor([1, 2]), torch.tensor([3])]
    copies = internals.add_to_each(given, 0)
    given[0][0] = 9
    assert [copy.tolist() for copy in copies] == [[1, 2], [3]]
    averages = [torch.zeros(1)]
    internals.lerp_each(averages, [torch.ones(1)], 0.25)
    assert averages[0] == 0.25


def test_pytrees():
    assert internals.register_namedtuple.__module__ == internals.pytree.__name__
    from fastrnn import Beam

    structure = internals.pytree.tree_structure(Beam(1, 2, 3))
    assert "fastrnn.Beam" in internals.pytree.treespec_dumps(structure)


@pytest.mark.compile
def test_what_the_compiler_leaves_alone():
    calls = []

    @internals.constant_when_compiled
    def constant():
        calls.append(torch.compiler.is_dynamo_compiling())
        return 2

    @internals.never_compiled
    def skipped():
        calls.append(torch.compiler.is_dynamo_compiling())

    torch.compiler.reset()
    compiled = torch.compile(lambda x: (x * constant(), skipped())[0], backend="eager")
    assert [compiled(torch.ones(())).item() for _ in range(2)] == [2, 2]
    assert not any(calls) and len(calls) < 6


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_some_probe_of_the_native_code_sees_each_watcher():
    probes = internals.facts_for_native_code()["probes"]

    def quiet(_=None):
        return all(probe() is expected for probe, expected in probes)

    assert quiet()
    for watcher in (torch.profiler.profile(), torch.device("cpu"), forward_ad.dual_level()):
        with watcher:
            assert not quiet()
    if CAN_TRACE:
        assert not seen_inside(torch.jit.trace, quiet)
    assert not seen_inside(lambda f, x: torch.vmap(f)(x), quiet)
