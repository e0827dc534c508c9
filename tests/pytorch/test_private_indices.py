"""No gradient changes when the caller edits lengths, offsets, indices or masks after the call."""

import numpy as np
import pytest
import torch
import torch._functorch.config
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fastrnn
from fastrnn import Ragged
from fastrnn._comparison import placed, tensors_in
from tests.support.backends import (
    CPU_BACKENDS,
    DEVICE,
    GPU_BACKEND,
    HAS_GPU,
    Backend,
    backend_fixture,
)
from tests.support.calls import CORE, Recorder
from tests.support.cases import Case, first_of_each_op

each_route = backend_fixture(["reference", CPU_BACKENDS[-1], GPU_BACKEND])


def packing():
    data, *rest = pack_sequence([torch.randn(n, 2) for n in (1, 3, 2)], enforce_sorted=False)
    return data, rest


CASES = CORE | {
    "to_padded": Case("", Ragged.to_padded, lambda: (Ragged(torch.randn(5, 2), [0, 2, 5]),)),
    "from_padded": Case("", Ragged.from_padded, lambda: (torch.randn(2, 4), torch.tensor([3, 2]))),
    "from_packed": Case(
        "",
        lambda data, rest: Ragged.from_packed(PackedSequence(data, rest[0].cpu(), *rest[1:])),
        packing,
    ),
}


def gradients(function, case, device, edit=None):
    """Of the case, after `edit` has had each integer and boolean argument and result."""
    args = placed(case.args(), torch.float32, device)
    args = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, args)
    results = tensors_in(function(*args))
    loss = sum(y.nan_to_num(0, 0, 0).sin().sum() for y in results if y.requires_grad)
    for tensor in (*tensors_in(args), *results):
        if edit and not tensor.is_floating_point():
            edit(tensor)
    leaves = [tensor for tensor in tensors_in(args) if tensor.requires_grad]
    return torch.autograd.grad(loss, leaves, materialize_grads=True)


def unseen(tensor):
    """As a write through NumPy, this leaves autograd's version counter as it is."""
    tensor.data.zero_()


def assert_edits_change_nothing(function, case, device):
    expected = gradients(function, case, device)
    for edit in (unseen, torch.Tensor.zero_):
        assert_close(gradients(function, case, device, edit), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_eager(each_route, name):
    assert_edits_change_nothing(CASES[name].function, CASES[name], each_route.device)


@pytest.mark.parametrize("name", CORE)
def test_through_the_dispatcher(name):
    with Recorder():
        assert_edits_change_nothing(CORE[name].function, CORE[name], DEVICE)


COMPILED = {
    **first_of_each_op(lambda case: case.core),
    **{name: CASES[name] for name in ("lstm-packed", "lstm-ragged", "to_padded", "from_padded")},
}


@pytest.mark.compile
@pytest.mark.parametrize("name", COMPILED)
def test_compiled(name):
    torch.compiler.reset()
    case = COMPILED[name]
    # The partitioner is what decides which tensors backward reads.
    function = torch.compile(case.function, fullgraph=True, backend="aot_eager_decomp_partition")
    assert_edits_change_nothing(function, case, DEVICE)


@pytest.mark.compile
@pytest.mark.parametrize("route", ["auto", "reference"])
@torch._functorch.config.patch(enable_autograd_cache=False)  # Its key ignores an op's gradient.
def test_compiled_by_inductor(route):
    torch.compiler.reset()
    case = CORE["masked_softmax-lengths"]
    with fastrnn.backend(route):
        assert_edits_change_nothing(torch.compile(case.function, fullgraph=True), case, DEVICE)


@pytest.mark.compile
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("route", ["auto", "reference"])
def test_exported(route, strict):
    class Softmax(torch.nn.Module):
        def forward(self, scores, lengths):
            return fastrnn.masked_softmax(scores, lengths=lengths)

    case = CORE["masked_softmax-lengths"]
    with fastrnn.backend(route):
        args = placed(case.args(), torch.float32, DEVICE)
        module = torch.export.export(Softmax(), args, strict=strict).module()
    assert "fastrnn_private" not in module.code
    assert_edits_change_nothing(module, case, DEVICE)


HOLDERS = {
    "list": list,
    "array": np.array,
    "int32 array": lambda n: np.array(n, np.int32),
    "tensor": torch.tensor,
    **({"pinned": lambda n: torch.tensor(n).pin_memory()} if HAS_GPU else {}),
}


@pytest.mark.parametrize("options", [{}, {"num_layers": 2}, {"proj_size": 2}])
@pytest.mark.parametrize("holder", HOLDERS)
def test_lengths_that_are_refilled(holder, options):
    lstm = fastrnn.LSTM(3, 4, **options, device=DEVICE)
    x, lengths = torch.randn(8, 3, 3, device=DEVICE), HOLDERS[holder]([8, 6, 4])
    weights = list(lstm.parameters())
    expected = torch.autograd.grad(lstm(x, lengths=[8, 6, 4])[0].sum(), weights)
    loss = lstm(x, lengths=lengths)[0].sum()
    for row in range(3):
        lengths[row] //= 2
    assert_close(torch.autograd.grad(loss, weights), expected, rtol=0, atol=0)


class Copies(TorchDispatchMode):
    """Counts the calls that copy integers."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op._opname in ("clone", "_foreach_add"):
            self.count += not tensors_in(args)[0].is_floating_point()
        return op(*args, **(kwargs or {}))


def copies(function, *args, **kwargs):
    with Copies() as counter:
        function(*args, **kwargs)
    return counter.count


def test_only_what_backward_needs_is_copied():
    lstm, x = fastrnn.LSTM(2, 2, 3, device=DEVICE), torch.randn(3, 2, 2, device=DEVICE)
    lengths = torch.tensor([3, 1], device=DEVICE)
    assert copies(lstm, x, lengths=lengths) == 1
    assert copies(lstm, x, lengths=[3, 1]) == 0
    assert copies(lstm, x, lengths=lengths.int()) == 0
    assert copies(lstm, x, lengths=lengths.cpu()) == (0 if HAS_GPU else 1)
    with torch.no_grad():
        assert copies(lstm, x, lengths=lengths) == 0
    assert copies(lstm.requires_grad_(False), x, lengths=lengths) == 0


@pytest.mark.parametrize("name", ["cross_entropy_over_beam-nested", "kmax_seq_score-full-rows"])
def test_a_gpu_copies_all_indices_in_one_call(name):
    with Backend(GPU_BACKEND).active() as active:
        args = placed(CORE[name].args(), torch.float32, active.device)
        assert copies(CORE[name].function, *args) == 1
