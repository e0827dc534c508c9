"""Which runs are under bfloat16 autocast, and that a resumed one keeps its precision."""

from pathlib import Path

import pytest
import torch

from fastrnn.models import InputError, checkpoint, precision
from tests.support.toy_task import ToyTask, run


class Watched(ToyTask):
    """Records whether its training steps ran under autocast."""

    def __init__(self, gains=False):
        super().__init__()
        self.gains_from_bfloat16, self.seen = gains, set()

    def loss(self, batch):
        if self.model.training:
            self.seen.add(torch.is_autocast_enabled("cpu"))
        return super().loss(batch)


def was_mixed(folder, gains=False, **settings):
    task = Watched(gains)
    run(folder, task, **settings)
    (mixed,) = task.seen
    return mixed


@pytest.fixture
def instructions(monkeypatch):
    return lambda has: monkeypatch.setattr(precision, "cpu_multiplies_bfloat16", lambda: has)


@pytest.mark.parametrize("has", [False, True])
@pytest.mark.parametrize("gains", [False, True])
@pytest.mark.parametrize("asked", [None, False, True])
def test_it_is_the_default_only_where_it_is_faster(tmp_path, instructions, has, gains, asked):
    instructions(has)
    expected = has and gains if asked is None else asked
    assert was_mixed(tmp_path, gains, mixed_precision=asked, epochs=1) == expected


@pytest.mark.parametrize("mixed", [False, True])
def test_a_run_resumes_bit_for_bit_in_its_own_precision(tmp_path, instructions, mixed):
    instructions(mixed)
    was_mixed(tmp_path / "whole", True, epochs=3)
    was_mixed(tmp_path / "parts", True, epochs=1)
    instructions(not mixed)
    assert was_mixed(tmp_path / "parts", True, epochs=2, resume=True) == mixed
    with pytest.raises(InputError, match=r"cannot resume.*it began with.* mixed_precision"):
        run(tmp_path / "parts", resume=True, mixed_precision=not mixed)
    assert was_mixed(tmp_path / "parts", epochs=3, resume=True, mixed_precision=mixed) == mixed
    whole, parts = (checkpoint.read(tmp_path / name, "training")[1] for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)


@pytest.mark.parametrize(("stored", "asked"), [(True, None), (True, True), (False, None)])
def test_a_cpu_run_of_0_1_0_stays_in_float32(tmp_path, instructions, stored, asked):
    run(tmp_path, epochs=1)
    record, tensors = checkpoint.read(tmp_path, "training")
    old = {
        "identity": record["identity"] | {"mixed_precision": stored},
        "progress": record["progress"],
    }
    checkpoint.write(tmp_path, "training", old, tensors)
    instructions(True)
    for epochs in (2, 3):  # The same command works again once this version has saved.
        assert not was_mixed(tmp_path, True, epochs=epochs, resume=True, mixed_precision=asked)


def test_this_processor_answers():
    native = all(
        word in Path("/proc/cpuinfo").read_text() for word in ("avx512_bf16", "AuthenticAMD")
    )
    best = torch.backends.cpu.get_cpu_capability() == "AVX512"
    assert precision.cpu_multiplies_bfloat16() == (native and best)
