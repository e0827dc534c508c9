import pytest
import torch

from fastrnn.kernels import rnn as kernels
from tests.support.backends import GPU_BACKEND, HAS_GPU, backend_fixture
from tests.support.gpu import PRECISIONS

gpu = backend_fixture([GPU_BACKEND])


@pytest.fixture
def force(gpu, monkeypatch):
    """Sets the variant, the precision and the layout, and returns the dtype and its bound."""

    def apply(variant, precision, layout=0):
        if HAS_GPU and not kernels.can_run(variant, 1, torch.float16, gpu.device):
            pytest.skip(f"this device has no {variant}s")
        dtype, bound = PRECISIONS[precision]
        monkeypatch.setenv("FASTRNN_LSTM_VARIANT", variant)
        monkeypatch.setattr(kernels, "LAYOUT", layout)
        switch = "tf32" if precision == "tf32" else "ieee"
        monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", switch)
        return dtype, bound

    return apply
