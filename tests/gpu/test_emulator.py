"""The emulator computes what NVIDIA's instructions do, and fails kernels that are wrong."""

from contextlib import suppress

import pytest
import torch

from fastrnn.kernels.cuda import launch
from tests.support import golden
from tests.support.emulator import emulate

LAYOUTS = golden.load("tensor_core_layouts")
COUNTING = torch.arange(128, dtype=torch.int32)


def run(name, input, size=None, **changes):
    output = torch.zeros(size or input.numel(), dtype=torch.int32)
    params = {"blocks": 1, "threads": 32, "shared_bytes": 512, "shift": 0}
    params |= {"cluster": 0, "cooperative": False} | changes
    launch(f"specimen_{name}", input.device, input=input, output=output, **params)
    return output


def fragments(matrix, layout):
    """Each lane's elements of a matrix."""
    places = torch.tensor(layout)
    return matrix[places[..., 0], places[..., 1]]


def test_mma_has_nvidias_layout():
    layout = LAYOUTS["mma.m16n8k16.f16"]
    a, b = (torch.randint(-9, 10, size).half() for size in ((16, 16), (16, 8)))
    registers = torch.cat([fragments(a, layout["a"]), fragments(b, layout["b"])], dim=1)
    with emulate():
        sums = run("multiply", registers.view(torch.int32), size=128).view(torch.float32)
    assert torch.equal(sums.view(32, 4), fragments(a.float() @ b.float(), layout["c"]))


def test_ldmatrix_has_nvidias_layout():
    rows = torch.arange(256, dtype=torch.int16).view(32, 8)
    with emulate():
        loaded = run("matrices", rows.view(torch.int32)).view(torch.int16)
    assert torch.equal(loaded.view(32, 8), fragments(rows, LAYOUTS["ldmatrix.x4.trans"]))


@pytest.mark.parametrize("seed", range(4))
def test_a_removed_barrier_is_caught(seed):
    with emulate(seed=seed) as emulator:
        output = run("reverse", COUNTING, blocks=2, threads=64)
    assert torch.equal(output, COUNTING.view(2, 64).flip(1).flatten())
    (barrier,) = emulator.sites
    with emulate(seed=seed, omit=barrier), pytest.raises(RuntimeError, match="data race"):
        run("reverse", COUNTING, blocks=2, threads=64)


def test_a_copy_lands_only_when_it_is_waited_for():
    with emulate() as emulator:
        assert torch.equal(run("copy", COUNTING), COUNTING)
    (wait,) = emulator.sites
    with emulate(omit=wait):
        assert run("copy", COUNTING).view(torch.float32).isnan().all()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("reverse", {"threads": 128, "shift": 1}, r"out-of-bounds read .* 512 .*specimens.cu:\d+"),
        ("reverse", {"shift": -1}, "out-of-bounds read of 4 bytes at offset -4 of a tensor"),
        ("reverse", {"shared_bytes": 124}, "out-of-bounds write .* of shared memory"),
        ("reverse_part", {"threads": 17}, "out-of-bounds read .* offset 64 of a tensor of 64"),
        ("copy", {"shift": 4}, "out-of-bounds write of 16 bytes"),
        ("copy", {"shift": 1, "size": 256}, "misaligned write of 16 bytes"),
        ("copy", {"blocks": 2}, "data race with another block"),
        ("rotate", {"shift": 31}, "deadlock: 31 threads wait at specimens.cu"),
        ("barrier", {"blocks": 2}, "deadlock"),
        ("pass_on", {"blocks": 2, "cluster": 2, "threads": 16, "shift": 16}, "deadlock"),
        ("pass_on", {"cluster": 1, "threads": 16}, "two blocks or more"),
        ("pass_on", {"blocks": 9, "cluster": 9}, "no cluster of this size"),
        ("pass_on", {"blocks": 3, "cluster": 2}, "whole clusters"),
        ("reverse", {"threads": 1025}, "1,024 threads"),
        ("reverse", {"shared_bytes": 100 * 1024}, "too much shared memory"),
    ],
)
def test_faults_are_caught(name, changes, message):
    with emulate("RTX 5090"), pytest.raises(RuntimeError, match=message):
        run(name, COUNTING, **changes)


@pytest.mark.parametrize("seed", [1, 3])
def test_a_cluster_needs_each_of_its_barriers(seed):
    def pass_on():
        return run("pass_on", COUNTING, blocks=4, cluster=4, threads=8)

    with emulate(seed=seed) as emulator:
        assert torch.equal(pass_on(), COUNTING.roll(32))
    assert len(emulator.sites) == 4
    for site in emulator.sites:
        with emulate(seed=seed, omit=site), suppress(RuntimeError):
            assert not torch.equal(pass_on(), COUNTING.roll(32)), emulator.sites[site]


def test_a_cooperative_grid_runs_only_if_it_is_resident():
    with emulate("H100 slice"):
        assert run("barrier", COUNTING, blocks=16, threads=256, cooperative=True)[0] == 16
        assert run("barrier", COUNTING, blocks=17, threads=256, cooperative=True)[0] == 0


def test_shared_memory_starts_as_nan():
    with emulate():
        assert run("unwritten", COUNTING[:32]).view(torch.float32).isnan().all()


def test_shuffles_wrap_around():
    with emulate():
        assert torch.equal(run("rotate", COUNTING[:32], shift=32), COUNTING[:32].roll(-1))


def test_a_device_assertion_is_an_index_error():
    with emulate(), pytest.raises(IndexError, match="out of range"):
        run("gather", COUNTING[:32] + 1)


def test_the_seed_decides_the_schedule():
    def order(seed):
        with emulate(seed=seed):
            return tuple(run("queue", COUNTING, size=385, blocks=3, threads=128)[1:].tolist())

    assert sorted(order(0)) == list(range(384))
    assert order(1) == order(1)
    assert len({order(seed) for seed in range(4)}) == 4
