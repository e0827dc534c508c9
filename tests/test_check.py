"""`fastrnn check`, and what happens when kernels are missing."""

import subprocess
import sys
import threading
import warnings

import pytest
import torch

import fastrnn
from fastrnn import _backend, _selftest
from fastrnn.cli import main
from tests.support.libraries import configure, watching

OPS = ["lstm", "gru", "rnn, relu", "projection", "RNNCell", "frozen cell, int8"]
OPS += ["masked_softmax", "masked_attention", "kmax_seq_score", "sub_nested_seq"]


@pytest.fixture
def no_cpu_extension(monkeypatch):
    def missing():
        raise ImportError("undefined symbol")

    monkeypatch.setattr(_backend, "cpu_extension", missing)
    _backend._ready.cache_clear()
    configure()
    yield
    _backend._ready.cache_clear()
    configure()
    _backend._warn_once.cache_clear()


def test_check_passes_and_names_what_is_in_use(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)  # `make gpu` checks those apart.
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    assert main(["check"]) == 0
    report = capsys.readouterr().out
    assert f"CPU: {_backend.instruction_sets()[-1]} kernels" in report
    assert "float32: fastrnn's kernels" in report
    assert "float64: torch's fused op for RNNs, the reference for the rest, because there" in report
    assert all(name in report for name in [*OPS, "seq_slice", "cross_entropy_over_beam", "GPU"])


def error_with_wrong_kernels(name, dtype, device):
    """Runs in the check's worker."""
    planted = {
        "lstm, 25 units": ("rnn_backward", "grad_x"),
        "the translator's step": ("decoder_step_forward", "logits"),
    }
    other = ("frozen_rnn_forward", "hn") if name.startswith("frozen") else (None, None)
    kernel, result = planted.get(name, other)

    def plant(launched, params):
        if launched == kernel and dtype == torch.float32:
            params[result].mul_(1.001)

    with watching(plant):
        return _selftest.largest_error(name, dtype, device)


def test_check_catches_wrong_kernels_and_covers_the_translators_own(monkeypatch, capsys):
    planted = ("lstm, 25 units", "the translator's step", "frozen")
    samples = [s for s in _selftest.samples(torch.device("cpu")) if s.name.startswith(planted)]
    monkeypatch.setattr(_selftest, "samples", lambda device: samples)
    monkeypatch.setattr(_selftest, "largest_error", error_with_wrong_kernels)
    assert _selftest.check_device(torch.device("cpu")) > 0
    report = capsys.readouterr().out
    assert "PROBLEM: lstm, 25 units in torch.float32" in report
    assert "PROBLEM: the translator's step in torch.float32" in report
    assert report.count("PROBLEM: frozen") == 3


def test_check_reports_a_missing_build(no_cpu_extension, capsys):
    assert _selftest.check_device(torch.device("cpu")) > 0
    report = capsys.readouterr().out
    assert "did not load (undefined symbol); reinstall" in report
    assert "float32: torch's fused op for RNNs, the reference for the rest, because the n" in report


def test_check_explains_a_device_without_kernels(capsys):
    _selftest.report_choices(torch.device("mps"))
    assert capsys.readouterr().out.count("no kernels for mps devices") == 3


def test_without_kernels_ops_fall_back_and_warn_once(no_cpu_extension):
    stock, x = torch.nn.LSTM(3, 4), torch.randn(5, 2, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.testing.assert_close(fastrnn.lstm(x, stock.all_weights), stock(x))
        torch.testing.assert_close(fastrnn.masked_softmax(x), x.softmax(-1))
    assert ["undefined symbol" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(
    ("capability", "cause"), [((7, 5), "capability 8.0 or more, not T4"), ((9, 0), "without CUDA")]
)
def test_a_gpu_that_cannot_be_used_is_explained(monkeypatch, capability, cause):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "T4")
    monkeypatch.setattr(_backend, "has_cuda_build", lambda: False)
    assert cause in _backend.reason_unavailable(torch.device("cuda", 0), needs_cuda_build=True)


def test_backend_choice_nests_and_stays_in_its_thread():
    def node():
        return type(fastrnn.masked_softmax(torch.ones(2, requires_grad=True)).grad_fn).__name__

    seen = []
    with fastrnn.backend("reference"):
        with fastrnn.backend("auto"):
            seen.append(node())
        thread = threading.Thread(target=lambda: seen.append(node()))
        thread.start()
        thread.join()
        assert node() != "masked_softmaxBackward"
    assert [*seen, node()] == ["masked_softmaxBackward"] * 3
    with pytest.raises(ValueError, match="got 'cuda'"), fastrnn.backend("cuda"):
        pass


def test_import_loads_no_compiler_and_no_gpu_code():
    heavy = "{'triton', 'torch._dynamo', 'fastrnn._cuda'}"
    code = (
        "import sys, torch; before = set(sys.modules); import fastrnn; "
        "fastrnn.LSTM(2, 2)(torch.ones(1, 2))[0].sum().backward(); "
        f"print(sorted({heavy} & (set(sys.modules) - before)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
