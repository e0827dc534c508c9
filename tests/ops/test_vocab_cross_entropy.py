"""What the table of cases leaves out: torch's meaning, the routes of backward, and bad input."""

from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fastrnn import vocab_cross_entropy
from fastrnn._comparison import placed, relative_error, results_and_gradients, verify
from fastrnn.ops import vocab_cross_entropy as op
from tests.support.backends import CPU_BACKENDS, GPU_BACKEND, HAS_GPU, Backend
from tests.support.calls import assert_agree
from tests.support.cases.vocab_cross_entropy import inputs, loss
from tests.support.libraries import watching


def small(device="cpu", dtype=torch.float32):
    return placed(inputs(9, 6, 13, ignored=0.3)(), dtype, device)


def plain(hidden, weight, target, bias, **options):
    return F.cross_entropy(F.linear(hidden, weight, bias), target, **options)


@pytest.fixture
def passes():
    """For each run of the kernel, the gradients that it took."""
    found = []

    def record(_, params):
        found.append([name for name in op._LEAVES if params[f"grad_{name}"] is not None])

    with watching(record):
        yield found


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_means_what_torch_means(reduction, smoothing):
    args, options = small(), {"reduction": reduction, "label_smoothing": smoothing}
    expected = results_and_gradients(lambda *a: plain(*a, **options), args, torch.float32)
    assert_agree(results_and_gradients(loss(**options), args, torch.float32), expected)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_reduced_loss_computes_the_logits_once(kernel_backend, passes, reduction):
    (3 * vocab_cross_entropy(*small(kernel_backend.device), reduction=reduction)).backward()
    assert passes == [["hidden", "weight", "bias"]]


def test_token_losses_take_their_gradients_in_the_backward_pass(passes):
    (vocab_cross_entropy(*small(), reduction="none") @ torch.arange(9.0)).backward()
    assert passes == [[], ["hidden", "weight", "bias"]]


def test_with_the_hint_they_compute_the_logits_again_only_for_unequal_weights(passes):
    args = small()
    live = args[2] != -100
    (vocab_cross_entropy(*args, reduction="none", equal_weights=True) * live).mean().backward()
    assert passes == [["hidden", "weight", "bias"]]
    (
        vocab_cross_entropy(*args, reduction="none", equal_weights=True) @ torch.arange(9.0)
    ).backward()
    assert passes[2:] == [["weight", "bias"]]


def test_no_gradient_is_taken_in_vain(passes):
    hidden, weight, target, bias = small()
    with torch.no_grad():
        vocab_cross_entropy(hidden, weight, target, bias)
    vocab_cross_entropy(hidden, weight.detach(), target, bias.detach()).backward()
    assert passes == [[], ["hidden"]]


def test_the_early_gradient_becomes_the_weights_without_a_copy():
    args = small()
    result = vocab_cross_entropy(*args)
    address = result.grad_fn.saved_tensors[5].data_ptr()
    result.backward()
    assert args[1].grad.data_ptr() == address


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_a_retained_graph_survives_changes_to_its_gradients(kernel_backend, reduction):
    args = small(kernel_backend.device)
    result = vocab_cross_entropy(*args, reduction=reduction).sum()
    (expected,) = torch.autograd.grad(plain(*args, reduction="sum"), args[1])
    for factor, retain in ((1, True), (2, True), (3, False)):
        (grad,) = torch.autograd.grad(factor * result, args[1], retain_graph=retain)
        assert_agree(grad, factor * expected)
        grad.zero_()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    args = small()
    (2 * checkpoint(vocab_cross_entropy, *args, use_reentrant=reentrant)).backward()
    assert_agree([args[0].grad, args[1].grad], torch.autograd.grad(2 * plain(*args), args[:2]))


def test_nan_stays_with_its_token(kernel_backend):
    args = small(kernel_backend.device)
    hidden, weight, target, bias = args
    ignored = target == -100
    poisoned = torch.arange(9, device=hidden.device) == 1
    clean = vocab_cross_entropy(*args, reduction="none")
    losses = vocab_cross_entropy(
        hidden + torch.where(poisoned, torch.nan, 0)[:, None],
        weight,
        target,
        bias,
        reduction="none",
    )
    upstream = torch.where(ignored, torch.nan, 1)
    (grad,), (clean_grad,) = (torch.autograd.grad(y, hidden, upstream) for y in (losses, clean))
    assert losses[1].isnan() and grad[1].isnan().all() and not grad[ignored].any()
    assert torch.equal(losses[~poisoned], clean[~poisoned])
    assert torch.equal(grad[~poisoned], clean_grad[~poisoned])


def test_float16_gradients_are_scaled_before_they_are_rounded(kernel_backend):
    hidden, weight, target, _ = inputs(8, 8, 100, spread=0.1)()
    args = placed((hidden / 4096, weight, target, None), torch.float16, kernel_backend.device)
    (grad,) = torch.autograd.grad(2**20 * vocab_cross_entropy(*args), args[1])
    exact = placed(args, torch.float64, "cpu")
    assert relative_error(grad, torch.autograd.grad(2**20 * plain(*exact), exact[1])[0]) < 2e-3


def test_a_large_vocabulary_keeps_its_accuracy():
    verify(loss(label_smoothing=0.1), inputs(20, 8, 250_000)(), torch.float32, "cpu")


@pytest.mark.parametrize("count", [2, 3, 7])
@pytest.mark.parametrize("shape", [(500, 40, 31), (333, 20, 600), (70, 70, 2000), (3, 300, 700)])
def test_every_way_to_share_the_work(threads, count, shape):
    threads(count)
    with Backend(CPU_BACKENDS[-1]).active():
        verify(loss(label_smoothing=0.1), inputs(*shape, ignored=0.1)(), torch.float32, "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gpu_chunks(monkeypatch, dtype):
    kernels = import_module("fastrnn.kernels.vocab_cross_entropy")
    monkeypatch.setattr(kernels, "MOST_LOGITS", 64 * 70)
    assert kernels.chunk_tokens(70, 70, 8) == 64
    with Backend(GPU_BACKEND).active() as backend:
        function = loss(reduction="none", label_smoothing=0.1)
        verify(function, inputs(70, 8, 70, ignored=0.1)(), dtype, backend.device)


def test_gpu_parts_of_several_tiles():
    with Backend(GPU_BACKEND).active() as backend:
        args = placed(inputs(3, 4, 4200)(), torch.float32, backend.device)
        actual = results_and_gradients(loss(label_smoothing=0.1), args, torch.float32)
    expected = results_and_gradients(lambda *a: plain(*a, label_smoothing=0.1), args, torch.float32)
    assert_agree(actual, expected)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_graph_capture(reduction):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        args = small("cuda")

        def step(function):
            return torch.autograd.grad(function(*args, reduction=reduction).sum(), args[:2])

        step(vocab_cross_entropy)
        with torch.cuda.graph(graph, stream=stream):
            grads = step(vocab_cross_entropy)
        args[2].copy_(args[2].flip(0))
        graph.replay()
        assert_agree(grads, step(plain))


@pytest.mark.parametrize("value", [-1, 13, 2**40])
def test_a_bad_target_is_named(host_backend, value):
    args = small()
    args[2][4] = value
    with pytest.raises(ValueError, match=rf"target\[4\] is {value}, but weight has 13 words"):
        vocab_cross_entropy(*args)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"hidden": [[1.0]]}, TypeError, "hidden must be a tensor"),
        ({"hidden": torch.ones(2, 3).long()}, TypeError, "hidden must have a floating-point"),
        ({"hidden": torch.ones(3)}, ValueError, r"hidden must have shape \[\*, \*\]"),
        ({"hidden": torch.ones(1, 2, 3)}, ValueError, r"target must have shape \[1, 2\]"),
        ({"weight": torch.ones(3, 5)}, ValueError, r"weight must have shape \[\*, 3\]"),
        ({"weight": torch.ones(0, 3)}, ValueError, "weight must have a row for each word"),
        ({"weight": torch.ones(5, 3).half()}, TypeError, "weight must have dtype"),
        ({"bias": torch.ones(4)}, ValueError, r"bias must have shape \[5\]"),
        ({"bias": "sum"}, TypeError, "bias must be a tensor"),
        ({"target": [0]}, ValueError, r"target must have shape \[2\]"),
        ({"target": torch.ones(2)}, TypeError, "target must hold integers"),
        ({"reduction": "max"}, ValueError, "reduction must be"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be from 0 to 1"),
        ({"label_smoothing": torch.nan}, ValueError, "label_smoothing must be from 0 to 1"),
        ({"label_smoothing": None}, TypeError, "label_smoothing must be a number"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
        ({"ignore_index": 2**63}, ValueError, "ignore_index must fit"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"hidden": torch.ones(2, 3), "weight": torch.ones(5, 3), "target": [0, 4]}
    with pytest.raises(error, match=message):
        vocab_cross_entropy(**good | change)
