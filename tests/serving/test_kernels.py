"""Each format's kernels against its reference, with and without dot instructions."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import fastrnn
from fastrnn import _backend
from fastrnn._comparison import tensors_in
from fastrnn.reference import rnn as rnn_reference
from tests.support.backends import CPU_BACKENDS, GPU_BACKEND, Backend
from tests.support.translators import random_model, random_sentences

FORMATS = pytest.mark.parametrize("format", [torch.float32, torch.bfloat16, torch.int8], ids=str)
LENGTHS = [5, 0, 3, 5, 1, 4, 2]


@pytest.fixture(params=[(name, native) for name in CPU_BACKENDS for native in (1, 0)], ids=str)
def kernels(request):
    name, native = request.param
    with Backend(name).active():
        choose = _backend.cpu_extension().choose_frozen_dots
        if not choose({"native": native}) and native:
            pytest.skip("this build has no dot instruction on this processor")
        yield
        choose({"native": 1})


def assert_matches_reference(call, format):
    """A value on a rounding boundary may fall either way, so a few results move by a step."""
    found = call()
    with fastrnn.backend("reference"):
        expected = call()
    pairs = list(zip(tensors_in(found), tensors_in(expected), strict=True))
    assert [(a.shape, a.dtype) for a, _ in pairs] == [(b.shape, b.dtype) for _, b in pairs]
    errors = torch.cat([((a - b).abs() / (1 + b.abs())).flatten() for a, b in pairs])
    assert errors.quantile(0.7) < 1e-6
    assert errors.max() < (1e-5 if format == torch.float32 else 3e-3)


def padded(module):
    x = torch.randn(7, 5, module.input_size)
    x[2, :, 0] = 40  # Rows that take a second term.
    x[3, :, 9:] = 0  # And sparse ones, which do not.
    return (x if module.batch_first else x.transpose(0, 1)), first_state(module, 7)


def first_state(module, *batch):
    count = len(module.all_weights)
    h = torch.randn(count, *batch, module.proj_size or module.hidden_size)
    return (h, torch.randn(count, *batch, module.hidden_size)) if module.mode == "LSTM" else h


def calls(format):
    def frozen(module):
        for name, parameter in module.named_parameters():
            if "peephole" in name:
                parameter.data.normal_()
        return fastrnn.freeze(module, format)

    lstm = frozen(fastrnn.LSTM(129, 17, 2, bidirectional=True, peepholes=True, batch_first=True))
    gru = frozen(nn.GRU(131, 40, 2, bidirectional=True))
    projected = frozen(nn.LSTM(3, 33, 2, proj_size=21, bidirectional=True))
    relu = frozen(fastrnn.RNN(130, 71, 2, "relu", bias=False, reverse=True))
    tanh = frozen(nn.RNN(1, 1))
    for layer in (lstm, gru, projected, relu, tanh):
        x, state = padded(layer)
        options = {"lengths": torch.tensor(LENGTHS), "resets": torch.rand(x.shape[:2]) < 0.2}
        yield layer, (x, state), options | ({"return_cells": True} if layer is lstm else {})
    x, state = padded(gru)
    yield gru, (pack_padded_sequence(x, [5, 1, 3, 5, 1, 4, 2], enforce_sorted=False), state), {}
    yield gru, (pack_padded_sequence(x, [5, 5, 4, 3, 2, 1, 1]),), {}
    yield lstm, (fastrnn.Ragged.from_lengths(torch.randn(20, 129), LENGTHS),), {}
    yield projected, (torch.randn(4, 3), first_state(projected)), {}
    for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell):
        cell, x = frozen(kind(128, 9)), torch.randn(3, 128)
        yield cell, (x, cell(x)), {}


@FORMATS
def test_layers_and_cells_match_the_reference(kernels, format):
    for module, args, options in calls(format):
        assert_matches_reference(lambda: module(*args, **options), format)  # noqa: B023


def test_the_float32_reference_is_the_usual_layer():
    for frozen, args, options in calls(torch.float32):
        kind = next(k for k in type(frozen).__mro__ if k.__module__ == "fastrnn.modules")
        usual = kind.__new__(kind)
        vars(usual).update(vars(frozen), _buffers={})
        vars(usual).update({name: getattr(frozen, name) for name in frozen._fastrnn_matrices})
        if isinstance(usual, nn.RNNBase):
            usual._init_flat_weights()
        with fastrnn.backend("reference"):
            found = frozen(*args, **options)
        assert_close(tensors_in(found), tensors_in(usual(*args, **options)))


@FORMATS
def test_every_tile_gives_a_row_the_same_bits(kernels, format):
    for hidden in (16, 32, 48, 79):
        cell, x = fastrnn.freeze(nn.RNNCell(128, hidden), format), torch.randn(13, 128)
        x[1] *= 1e3
        x[3, 0] = 40
        assert_matches_reference(lambda: cell(x[2:]), format)  # noqa: B023
        together = cell(x)
        for rows in range(1, 7):
            assert cell(x[2 : 2 + rows]).equal(together[2 : 2 + rows])


def test_no_int8_sum_saturates(kernels):
    cell, signs = nn.RNNCell(1 << 17, 2, False, "relu"), torch.tensor([[1.0], [-1.0]])
    cell.weight_ih.data[:] = signs
    frozen = fastrnn.freeze(cell, torch.int8)
    assert frozen.packed_ih.dtype == torch.int8
    assert_close(frozen(signs.expand(2, 1 << 17)), torch.eye(2) * 2**17, rtol=1e-3, atol=0)


@FORMATS
@pytest.mark.parametrize("plan", [(1, 1, 3), (3, 3, 1), (1, 2, 2)], ids=str)
def test_threads_do_not_change_a_bit(kernel_backend_on_cpu, format, plan, threads):
    force = _backend.cpu_extension().rnn_force_plan
    for module in (nn.GRU(130, 40, 2), nn.LSTM(5, 70, proj_size=20, bidirectional=True)):
        frozen, args = fastrnn.freeze(module, format), padded(module)
        threads(1)
        expected = frozen(*args)
        threads(4)
        force(dict(zip(("groups", "teams", "members"), plan, strict=True)))
        try:
            found = frozen(*args)
        finally:
            uses = force({"groups": 0, "teams": 0, "members": 0})
        assert uses
        assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture(params=[name for name in CPU_BACKENDS if name != "cpu-arm"])
def kernel_backend_on_cpu(request):
    with Backend(request.param).active():
        yield


@FORMATS
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_chunks_with_carried_state_give_the_whole_sequence(kind, format):
    frozen, x = fastrnn.freeze(kind(128, 20, 2), format), torch.randn(450, 2, 128)
    outputs, state = [], None
    for chunk in x.split([1, 1, 7, 441]):
        output, state = frozen(chunk, state)
        outputs.append(output)
    assert_close((torch.cat(outputs), state), frozen(x), rtol=0, atol=1e-6)


@FORMATS
def test_the_translators_step_matches_the_reference(kernels, format):
    model = fastrnn.freeze(random_model(128, 37, hidden_size=24).cpu(), format)
    parents, tokens = torch.zeros(2, 3).long(), torch.tensor([[5, 6, 5], [7, -1, -1]])

    def steps():
        stepper = model._stepper([[4, 5, 6], [7]], 3)
        return stepper.start().values.clone(), stepper.advance(parents, tokens).values

    assert_matches_reference(steps, format)


def test_a_frozen_translator_keeps_its_results_and_follows_a_checkpoint(tmp_path, threads):
    threads(2)
    model, sentences = (
        random_model(6, 200, hidden_size=72).cpu().eval(),
        random_sentences([3, 1, 5]),
    )
    frozen = fastrnn.freeze(fastrnn.freeze(random_model(6, 200, 1, hidden_size=72), torch.int8))
    frozen.load_state_dict(model.state_dict())
    found, expected = (m.translate(sentences, max_length=4) for m in (frozen, model))
    assert [[h.tokens for h in row] for row in found] == [[h.tokens for h in r] for r in expected]
    assert_close(frozen(sentences, sentences), model(sentences, sentences))
    with pytest.raises(TypeError, match="before freezing"):
        frozen.save(tmp_path)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.LSTMCell])
def test_a_gpu_runs_the_usual_kernels_and_refuses_int8(kind):
    layers = issubclass(kind, nn.RNNBase)
    module = kind(5, 8, *[2] * layers).bfloat16().float()
    x, backend = torch.randn(*[3] * layers, 2, 5), Backend(GPU_BACKEND)
    options = {"lengths": [3, 1]} if layers else {}
    *frozen, int8 = [fastrnn.freeze(module, f) for f in (torch.float32, torch.bfloat16, torch.int8)]
    expected, x = frozen[0](x, **options), x.to(backend.device)
    with backend.active(), patch.object(rnn_reference, "run_layer", side_effect=AssertionError):
        for layer in frozen:
            assert_close(layer.to(backend.device)(x, **options), expected, check_device=False)
        with pytest.raises(ValueError, match="int8 runs on CPU only"):
            int8.to(backend.device)(x)


def test_a_frozen_translator_searches_on_a_gpu():
    model, sentences = random_model(6, 20).bfloat16().float().eval(), random_sentences([3, 1])
    frozen = fastrnn.freeze(model, torch.bfloat16)
    with Backend(GPU_BACKEND).active():
        found, expected = (m.translate(sentences, 2, 3) for m in (frozen, model))
    assert [[h.tokens for h in row] for row in found] == [[h.tokens for h in r] for r in expected]
