"""Each barrier and wait of the recurrent kernels is needed: the emulator fails them without it."""

import pytest
import torch

from fastrnn._comparison import verify
from fastrnn.kernels import rnn as kernels
from tests.support.backends import HAS_GPU, Backend
from tests.support.emulator import GpuSpec, emulate
from tests.support.gpu import CELLS, sites_in
from tests.support.layers import layer_case

pytestmark = pytest.mark.skipif(HAS_GPU, reason="Triton interprets only where there is no GPU")

# (variant, spec, hidden size, lengths, layout): between them they reach every site.
RUNS = [
    ("block", "H100", 20, [3, 2], 0),
    ("cluster", "H100", 100, [4, 3], 0),
    ("group", "A100", 40, [3, 2], 0),
    ("step", GpuSpec(80, 1, 99 * 1024), 130, [2], 0),
    ("block", GpuSpec(80, 1, 99 * 1024), 1, [2] * 257, 0),
    ("group", "A100", 40, [3] * 9, 16),
]


def passes(case, dtype, spec, seed, omit=-1):
    with Backend("emulated").active(), emulate(spec, seed, omit) as emulator:
        try:
            verify(case.function, case.args(), dtype, "cpu")
        except (RuntimeError, AssertionError):
            return False, emulator.sites
    return True, emulator.sites


@pytest.mark.parametrize("cell", CELLS)
def test_every_barrier_is_needed(monkeypatch, cell):
    needed = set()
    for variant, spec, hidden, lengths, layout in RUNS:
        monkeypatch.setattr(kernels, "LAYOUT", layout)
        dtype = torch.float16 if layout else torch.float32
        monkeypatch.setenv("FASTRNN_LSTM_VARIANT", variant)
        case = layer_case(cell, "", 2, hidden, lengths, "ragged", directions=1)
        valid, sites = passes(case, dtype, spec, seed=1)
        assert valid, variant
        for number, site in sites.items():
            if site not in needed and any(
                not passes(case, dtype, spec, s, number)[0] for s in (1, 3, 0)
            ):
                needed.add(site)
    assert needed == sites_in("rnn/*")
