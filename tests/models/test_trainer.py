import math
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fastrnn.models import InputError, checkpoint
from fastrnn.models.batches import shuffled_batches
from fastrnn.models.extras import MissingExtra
from fastrnn.models.options import Settings
from fastrnn.models.run import open_run
from tests.support import ROOT
from tests.support.toy_task import Toy, ToyTask, run


def state(folder):
    """All that a run leaves behind, but for its timings."""
    record = checkpoint.read(folder, "training")[0]  # It holds the checksum of its tensors.
    del record["progress"]["seconds"]
    return record, (folder / "model.json").read_text()


def python(*arguments):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


class Scripted(ToyTask):
    """Its validations give these scores."""

    def __init__(self, *scores):
        super().__init__()
        self.scores, self.seen = iter(scores), []

    def validate(self):
        assert not self.model.training and not torch.is_grad_enabled()
        self.seen.append({k: v.clone() for k, v in self.model.state_dict().items()})
        return next(self.scores), {}


def test_batches_hold_each_example_once_and_share_lengths():
    lengths = np.random.default_rng(0).integers(1, 50, 1003)

    def spread(batches):
        assert sorted(np.concatenate(batches)) == list(range(1003))
        assert sorted(map(len, batches)) == [3] + [10] * 100
        return np.mean([np.ptp(lengths[batch]) for batch in batches])

    plain, bucketed = (shuffled_batches(lengths, 10, bucket, 0, 0) for bucket in (1, 20))
    assert spread(bucketed) < spread(plain) / 10
    assert set(bucketed[0]) != set(shuffled_batches(lengths, 10, 20, 0, 1)[0])


def test_updates_are_those_of_a_plain_loop(tmp_path):
    task, plain = ToyTask(dropout=0), ToyTask(dropout=0)
    run(tmp_path, task, epochs=2, clip=3.0, weight_decay=0.1, cooldown=0.5, decay=1)
    optimizer = torch.optim.AdamW(plain.model.parameters(), weight_decay=0.1)
    batches = [b for epoch in (0, 1) for b in shuffled_batches(plain.lengths, 8, 16, 0, epoch)]
    norms = []
    for update, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = 0.01 * min(1, 2 - update / 7)
        optimizer.zero_grad()
        (plain.loss(batch) / len(batch)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 3.0))
        optimizer.step()
    assert min(norms) < 3 < max(norms)
    assert_close(task.model.state_dict(), plain.model.state_dict())


def test_it_decays_stops_early_and_keeps_the_best_average(tmp_path):
    task = Scripted(1, 0, 3, math.nan, 2, 9)
    progress = run(tmp_path, task, epochs=9, patience=2, average=0.9)
    assert (progress.updates, progress.best, progress.rate_factor) == (5 * 7, 3, 0.5**3)
    assert_close(Toy.load(tmp_path).state_dict(), task.seen[2], rtol=0, atol=0)
    assert not torch.equal(task.seen[-1]["layers.0.bias"], task.model.layers[0].bias)


@pytest.mark.parametrize("often", [{"batch_size": 49}, {"validate_every": 1}])
def test_the_average_moves_between_close_validations(tmp_path, often):
    """Otherwise a small corpus would fail to improve, and lose its learning rate."""
    task = Scripted(*range(21))
    run(tmp_path, task, average=0.9, **often)
    assert len({seen["layers.2.bias"].item() for seen in task.seen}) == len(task.seen) >= 3


def test_a_missing_package_leaves_the_folder_free(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(MissingExtra, match="tqdm"):
        patch.setitem(sys.modules, "tqdm", None)
        run(tmp_path)
    assert run(tmp_path, epochs=1).updates == 7


def test_a_batch_that_is_not_finite_is_skipped_and_reported(tmp_path, capsys):
    task = Scripted(1)
    task.x[5] = math.inf
    progress = run(tmp_path, task, epochs=1)
    assert all(p.isfinite().all() for p in task.model.parameters())
    assert progress.history[0]["loss"] > 0 and "1 updates skipped" in capsys.readouterr().err


def test_divergence_is_an_error(tmp_path):
    with pytest.raises(InputError, match="diverged"):
        run(tmp_path, Scripted(math.nan), epochs=1)
    with pytest.raises(InputError, match=r"no model\.json yet"):
        Toy.load(tmp_path)
    with pytest.raises(InputError, match="absent is not a folder"):
        Toy.load(tmp_path / "absent")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_saves_and_resuming_is_exact(tmp_path, number):
    class Interrupted(ToyTask):
        calls = 0

        def loss(self, batch):
            self.calls += 1
            if self.calls == 11:
                signal.raise_signal(number)
            return super().loss(batch)

    run(tmp_path / "whole", average=0.9)
    usual = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "parts", Interrupted(), average=0.9)
    assert state(tmp_path / "parts")[0]["progress"]["updates"] == 10
    assert signal.getsignal(number) == usual
    run(tmp_path / "parts", resume=True, average=0.9)
    assert state(tmp_path / "parts") == state(tmp_path / "whole")


@pytest.mark.parametrize(
    ("lose", "cause"),
    [
        (lambda folder: next(folder.glob("model-*")).unlink(), "names, is missing"),
        (lambda folder: next(folder.glob("model-*")).write_text("cut"), "truncated or damaged"),
        (lambda folder: (folder / "model.json").unlink(), "model.json is missing"),
        (lambda folder: Toy(0.5).save(folder), "holds another model"),
    ],
)
def test_a_run_that_lost_its_best_model_is_no_success(tmp_path, capsys, lose, cause):
    run(tmp_path, Scripted(9), epochs=1)
    lose(tmp_path)
    with pytest.raises(InputError, match=f"its best model is lost: .*{cause}"):
        run(tmp_path, epochs=1, resume=True)
    task = Scripted(1)
    assert run(tmp_path, task, epochs=2, resume=True).best == 1
    assert_close(Toy.load(tmp_path).state_dict(), task.seen[0], rtol=0, atol=0)
    assert cause in capsys.readouterr().err


def test_twenty_kills_lose_nothing(tmp_path):
    saved = [int(line) for line in python("tests.support.kill_training", tmp_path, 20).split()]
    assert len(set(saved)) == 20 and saved == sorted(saved)
    assert state(tmp_path / "killed") == state(tmp_path / "whole")
    assert len(list((tmp_path / "killed").glob("*.safetensors"))) == 2


def test_no_run_or_model_is_overwritten_unasked(tmp_path):
    run(tmp_path / "run")
    Toy(0.1).save(tmp_path / "model")
    before = state(tmp_path / "run")
    with pytest.raises(InputError, match=r"already holds a run.*--resume"):
        run(tmp_path / "run")
    with pytest.raises(InputError, match="already holds a model"):
        run(tmp_path / "model", resume=True)
    with pytest.raises(InputError, match="its batch_size was 8, and now is 9"):
        run(tmp_path / "run", resume=True, batch_size=9)
    with pytest.raises(InputError, match="its data was"):
        run(tmp_path / "run", ToyTask(examples=50), resume=True)
    with (
        open_run(tmp_path / "run", resume=True),
        pytest.raises(InputError, match="another process"),
    ):
        run(tmp_path / "run", overwrite=True)
    assert state(tmp_path / "run") == before
    assert run(tmp_path / "run", overwrite=True, epochs=1).updates == 7


@pytest.mark.parametrize("change", [{"epochs": 0}, {"decay": 2}, {"learning_rate": math.nan}])
def test_settings_are_checked(change):
    with pytest.raises(InputError, match=next(iter(change))):
        Settings(**change)


@pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="torch has no gloo")
def test_two_processes_train_and_resume_as_one_does(tmp_path):
    """Each epoch's last batch has one example, so that one process has no share of it."""
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    python(*torchrun, "--nproc-per-node=2", "-m", "tests.support.toy_task", tmp_path / "two", 1, 3)
    run(tmp_path / "one", ToyTask(dropout=0))
    one, two = (checkpoint.read(tmp_path / name, "training") for name in ("one", "two"))
    assert_close(two[1], one[1])
    assert_close(two[0]["progress"]["history"], one[0]["progress"]["history"], rtol=1e-4, atol=0)
