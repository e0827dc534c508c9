"""Checkpointing, hooks and offloading keep every gradient, or raise."""

import copy
import dataclasses

import pytest
import torch
from torch.autograd.graph import save_on_cpu
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastrnn
from fastrnn import Beam, Beams, Ragged
from tests.support.backends import DEVICE, HAS_GPU
from tests.support.calls import CORE, as_function_of_leaves, assert_agree, loss_of

CUT = "use_reentrant=False, or give and return its values as a tensor"


@pytest.fixture
def lstm():
    return fastrnn.LSTM(3, 1, 2, device=DEVICE)


@pytest.fixture
def x():
    return torch.randn(5, 3, device=DEVICE, requires_grad=True)


def rows(x):
    return Ragged.from_lengths(x, [3, 2])


def gradients(loss, x, lstm):
    """By `backward`, since a reentrant checkpoint refuses `torch.autograd.grad`."""
    leaves = [x, *lstm.parameters()]
    for leaf in leaves:
        leaf.grad = None
    loss.backward()
    return [leaf.grad for leaf in leaves]


def as_beam(scores):
    return Beam(scores, fastrnn.kmax_seq_score(scores, 2)[1], scores.offsets.new_zeros(2))


def as_beams(scores):
    beams = Beams.start(2, 1, end=2, max_length=3, device=DEVICE)
    return fastrnn.beam_step(scores.to_padded(-9).mT, beams)


# What a function makes of the LSTM's output, and the loss on that.
RESULTS = {
    "ragged": (lambda y: y, lambda y: y.values.square().sum()),
    "nested": (lambda y: Ragged(y, [0, 2]), lambda y: y.to_padded().square().sum()),
    "beam": (lambda y: [as_beam(y)], fastrnn.cross_entropy_over_beam),
    "beams": (as_beams, lambda beams: beams[0].sum()),
}


@pytest.mark.parametrize("name", RESULTS)
def test_checkpoint_with_containers_in_and_out(lstm, x, name):
    wrap, loss = RESULTS[name]

    def function(tokens):
        return wrap(lstm(tokens)[0])

    expected = gradients(loss(function(rows(x * 2))), x, lstm)
    out = checkpoint(function, rows(x * 2), use_reentrant=False)
    assert_close(gradients(loss(out), x, lstm), expected)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("ragged_in", [False, True])
@pytest.mark.parametrize("name", ["ragged", "nested", "beam"])
def test_a_ragged_that_leaves_a_reentrant_checkpoint_raises(lstm, x, name, ragged_in):
    wrap, loss = RESULTS[name]

    def function(tokens):
        return wrap(lstm(tokens if ragged_in else rows(tokens))[0])

    out = checkpoint(function, rows(x) if ragged_in else x, use_reentrant=True)
    with pytest.raises(RuntimeError, match=CUT):
        loss(out)
    with torch.no_grad():
        assert_close(loss(out), loss(wrap(lstm(rows(x))[0])))


def test_a_reentrant_checkpoint_may_use_a_ragged_inside(lstm, x):
    def function(tokens):
        scores = lstm(rows(tokens))[0]
        return fastrnn.masked_softmax(scores).values, as_beams(scores).scores

    def loss(results):
        return sum(result.square().sum() for result in results)

    expected = gradients(loss(function(x)), x, lstm)
    assert_close(gradients(loss(checkpoint(function, x, use_reentrant=True)), x, lstm), expected)


def test_a_reentrant_checkpoint_takes_a_ragged_beside_a_tensor(lstm, x):
    def function(tokens, scale):
        return lstm(tokens)[0].values * scale

    expected = gradients(function(rows(x * 2), x[0, 0]).sum(), x, lstm)
    out = checkpoint(function, rows(x * 2), x[0, 0], use_reentrant=True)
    assert_close(gradients(out.sum(), x, lstm), expected)


def test_a_reentrant_checkpoint_without_gradients_returns_a_ragged(lstm, x):
    with torch.no_grad():
        out = checkpoint(lambda tokens: lstm(rows(tokens))[0], x, use_reentrant=True)
    assert_close(out.values, lstm(rows(x))[0].values)


def test_a_checkpoint_on_the_reference(lstm, x):
    def function(tokens):
        with fastrnn.backend("reference"):
            return lstm(tokens)[0]

    expected = gradients(lstm(rows(x))[0].values.sum(), x, lstm)
    out = checkpoint(function, rows(x), use_reentrant=False)
    assert_agree(gradients(out.values.sum(), x, lstm), expected)


@pytest.mark.filterwarnings("ignore:.*backward hook")
def test_module_hooks_leave_the_gradients_alone(lstm, x):
    expected = gradients(lstm(rows(x))[0].values.sum(), x, lstm)
    seen = []

    def watch(module, args, output):
        output[0].values.register_hook(seen.append)

    lstm.register_forward_hook(watch)
    lstm.register_full_backward_hook(lambda *_: None)
    lstm.register_full_backward_pre_hook(lambda *_: None)
    assert_close(gradients(lstm(rows(x))[0].values.sum(), x, lstm), expected)
    assert_close(seen, [x.new_ones(5, 1)])


def test_a_ragged_is_a_dataclass_that_keeps_its_bound(x):
    ragged = Ragged(x.detach(), [0, 3, 5], max_length=8)
    for other in (dataclasses.replace(ragged, values=x.detach() * 2), copy.deepcopy(ragged)):
        assert other.to_padded().shape == (2, 8, 3)
    assert len({ragged, dataclasses.replace(ragged)}) == 2
    unbounded = Ragged(x, ragged.offsets)
    assert dataclasses.replace(unbounded).known_max_length is None  # Reading it would synchronise.


@pytest.mark.skipif(not HAS_GPU, reason="only a GPU's driver pins memory")
def test_a_data_loader_pins_a_ragged():
    batch = rows(torch.randn(5, 3))
    (pinned,) = torch.utils.data.DataLoader([batch], batch_size=None, pin_memory=True)
    assert pinned.values.is_pinned()
    assert_close(pinned.to(DEVICE, non_blocking=True).to_padded().cpu(), batch.to_padded())


@pytest.mark.parametrize("name", CORE)
def test_a_gradient_penalty_under_save_on_cpu(name):
    function, leaves = as_function_of_leaves(CORE[name])

    def derivatives():
        loss, options = loss_of(function)(*leaves), {"materialize_grads": True}
        first = torch.autograd.grad(loss, leaves, create_graph=True, **options)
        penalty = sum(grad.square().sum() for grad in first)
        return first, torch.autograd.grad(loss + penalty, leaves, **options)

    expected = derivatives()
    with save_on_cpu():
        assert_agree(derivatives(), expected)


@pytest.mark.parametrize("name", CORE)
def test_a_vectorised_jacobian(name):
    function, leaves = as_function_of_leaves(CORE[name])

    def sums(*leaves):
        return torch.stack([y.nan_to_num(0, 0, 0).sin().sum() for y in function(*leaves)])

    jacobian = torch.autograd.functional.jacobian
    assert_agree(jacobian(sums, leaves, vectorize=True), jacobian(sums, leaves))
