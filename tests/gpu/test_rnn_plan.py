"""The recurrent kernels' planner, on described GPUs."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from fastrnn.kernels.rnn import can_run, plan
from tests.support.emulator import GPUS, emulate


def planned(spec, hidden, batch=32, steps=50, directions=2, dtype=torch.bfloat16, backward=False):
    with emulate(spec):
        options = {"dtype": dtype, "device": torch.device("cpu"), "backward": backward}
        return plan(hidden, batch, steps, directions, **options)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("spec", GPUS)
def test_a_small_batch_is_persistent_wherever_its_weights_fit(spec, backward):
    sizes = (25, 256, 300, 4096)
    found = [planned(spec, hidden, 8, directions=1, backward=backward).variant for hidden in sizes]
    assert [variant == "step" for variant in found] == [False, False, False, True]


@pytest.mark.parametrize("name", GPUS)
def test_every_plan_fits_its_card_and_covers_its_layer(name):
    spec = GPUS[name]
    sizes = [*range(1, 1100, 37), 64, 128, 256, 512, 1024, 4096]
    dtypes, batches = (torch.float32, torch.float16), (1, 50, 3000)
    for hidden, batch, dtype, backward in product(sizes, batches, dtypes, (False, True)):
        found = planned(spec, hidden, batch, dtype=dtype, backward=backward)
        assert found.shared_bytes <= spec.shared_bytes
        if found.variant == "step":
            continue
        assert 8 * found.warps * found.blocks >= hidden * found.tiles
        if found.variant == "group":
            assert 0 < found.teams * found.blocks * found.warps <= 8 * spec.multiprocessors
        else:
            assert found.teams == 2 * -(-batch // 8)
        if found.variant == "cluster":
            assert 2 <= found.blocks <= 8 and spec.cluster_multiprocessors


@pytest.mark.parametrize(
    ("spec", "dtype", "largest"),
    [
        ("H100", torch.float16, (128, 512, 1216)),
        ("H100", torch.float32, (64, 256, 512)),
        ("A100", torch.float16, (128, 0, 960)),
        ("A100", torch.float32, (64, 0, 384)),
        ("RTX 4090", torch.float16, (128, 0, 768)),
        ("RTX 4090", torch.float32, (64, 0, 256)),
        ("RTX 5090", torch.float16, (128, 384, 768)),
        ("RTX 5090", torch.float32, (64, 256, 256)),
    ],
)
def test_largest_hidden_sizes_are_those_documented(spec, dtype, largest):
    with emulate(spec):
        for variant, size in zip(("block", "cluster", "group"), largest, strict=True):
            assert size == 0 or can_run(variant, size, dtype, torch.device("cpu"))
            assert not can_run(variant, size + 1, dtype, torch.device("cpu"))


def test_no_groups_without_a_promise_of_residency():
    assert planned(replace(GPUS["A100"], cooperative=False), 256).variant == "step"


def test_strict_float32_takes_twice_the_room(monkeypatch):
    with emulate("A100"):
        assert not can_run("block", 128, torch.float32, torch.device("cpu"))
        monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")
        assert can_run("block", 128, torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("variant", ["step", "block", "cluster", "group"])
def test_the_environment_forces_a_variant(monkeypatch, variant):
    monkeypatch.setenv("FASTRNN_LSTM_VARIANT", variant)
    assert planned("H100", 64).variant == variant


@pytest.mark.parametrize(
    ("variant", "spec", "hidden", "message"),
    [
        ("block", "H100", 129, "cannot run hidden size 129"),
        ("cluster", "A100", 256, "cannot run"),
        ("group", "RTX 4090", 1024, "cannot run"),
        ("fastest", "H100", 64, "must be one of"),
    ],
)
def test_a_forced_variant_is_never_replaced(monkeypatch, variant, spec, hidden, message):
    monkeypatch.setenv("FASTRNN_LSTM_VARIANT", variant)
    with pytest.raises(ValueError, match=f"FASTRNN_LSTM_VARIANT .*{message}"):
        planned(spec, hidden)
