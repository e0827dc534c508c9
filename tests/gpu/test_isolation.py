"""A kernel that faults or hangs costs only its own case, in the check, tests and benchmarks.

A planted fault sticks to its process, as one on a GPU does. Where there is a GPU it is a real one.
"""

import json
import os
import subprocess
import sys

import pytest
import torch

import benchmarks.__main__ as benchmarks
from benchmarks import runner
from fastrnn import _selftest
from fastrnn._worker import Worker, WorkerError
from tests.support import ROOT
from tests.support.backends import HAS_GPU
from tests.support.faults import FAULT, crash, fault, hang, items_then, use_the_device


@pytest.mark.slow
def test_a_worker_delivers_what_came_before_a_failure_and_then_starts_afresh():
    with Worker(None) as worker:
        worker.call(use_the_device)
        for failure, cause in ((fault, FAULT), (crash, "Killed"), (hang, "hung")):
            items = []
            worker.seconds = 3 if failure is hang else None
            with pytest.raises(WorkerError, match=cause):
                items.extend(worker.stream(items_then, failure))
            worker.seconds = None
            assert (items, worker.call(use_the_device)) == ([1, 2], None)


def error_with_a_fault(name, dtype, device):
    if (name, dtype) == ("lstm, 25 units", torch.bfloat16):
        fault()
    use_the_device()
    return _selftest.largest_error(name, dtype, device)


def test_the_check_goes_on_after_a_fault(monkeypatch, capsys):
    first, *_, last = _selftest.samples(torch.device("cpu"))
    monkeypatch.setattr(_selftest, "samples", lambda device: [first, last])
    monkeypatch.setattr(_selftest, "largest_error", error_with_a_fault)
    assert _selftest.check_device(torch.device("cpu")) == 1
    report = capsys.readouterr().out
    assert "PROBLEM: lstm, 25 units in torch.bfloat16" in report and FAULT in report
    assert last.name in report and report.count("FAILED") == 1 and "driver" not in report


def rows_with_a_fault(selection, group, name, settings):
    use_the_device()
    yield from runner.run_named_case(selection, group, name, settings)
    if "Silero" in name:
        fault()  # Where a graph would be captured.


@pytest.mark.slow
def test_the_benchmarks_keep_earlier_rows_and_go_on_after_a_fault(monkeypatch, tmp_path):
    monkeypatch.setattr(benchmarks, "machine_rates", lambda *_: {"matrix": 1e11, "copy": 1e10})
    monkeypatch.setattr(benchmarks, "run_named_case", rows_with_a_fault)
    options = ["--only", "Silero VAD 128", "darts ReLU", "--seconds", "0.01", "--device", "cpu"]
    assert benchmarks.main([*options, "--json", str(tmp_path / "results.json")]) == 1
    results = json.loads((tmp_path / "results.json").read_text())
    assert [row["case"].split()[0] for row in results["rows"]] == ["Silero"] * 2 + ["darts"] * 2
    assert [note for note in results["missing"] if "FAILED" in note and FAULT in note]


PLANTED_TESTS = """
from tests.support import isolation
from tests.support.faults import HAS_GPU, fault, faulted, hang, use_the_device

if not HAS_GPU:
    isolation.context_is_lost = lambda: bool(faulted)

def test_wrong(): assert "the first message" == ""
def test_faults(): fault()
def test_after_a_fault(): use_the_device()
def test_hangs(): hang()
def test_after_a_hang(): use_the_device()
"""


@pytest.mark.slow
def test_the_tests_go_on_after_a_fault_and_a_hang(tmp_path):
    (tmp_path / "test_planted.py").write_text(PLANTED_TESTS)
    options = ["-v", "-p", "tests.support.isolation", "-n", "1", "--max-worker-restart", "9"]
    options += ["--test-seconds", "20" if HAS_GPU else "5", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, tmp_path / "test_planted.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    before_the_summary = report.split("= FAILURES =")[0]
    assert "the first message" in before_the_summary and FAULT in before_the_summary
    assert "test_hangs" in report.split("short test summary")[1]
    assert ", 2 passed" in report


def make_gpu(results, *stages):
    command = [ROOT / ".ci/gpu", "echo", results, *stages]  # As Python, it logs its arguments.
    environment = os.environ | {"DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_one_stage_runs_alone_and_replaces_only_its_own_log(tmp_path):
    (tmp_path / "tests.log").write_text("mine")
    (tmp_path / "check.log").write_text("== fastrnn: make gpu\nan earlier run")
    assert make_gpu(tmp_path, "check").returncode == 0
    log = (tmp_path / "check.log").read_text()
    assert "-m fastrnn check" in log.splitlines() and "an earlier run" not in log
    refused = make_gpu(tmp_path, "check", "tests")
    assert refused.returncode == 2 and "tests.log is not a log of this command" in refused.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["check.log", "tests.log"]
    assert (tmp_path / "tests.log").read_text() == "mine"
    assert "no stage chek" in make_gpu(tmp_path, "chek").stderr
