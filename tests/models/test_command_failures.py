"""A fault in a command's surroundings is one line that names it."""

import io
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from fastrnn.cli import main
from fastrnn.models import NMT
from tests.support import CHECKPOINTS

STORED = CHECKPOINTS / "nmt"
TRANSLATE = ["nmt", "translate", str(STORED), "--input", "text", "--max-length", "99"]
TRAIN = (
    "nmt train --source text --target text --dev-source text --dev-target text --out run "
    "--embed-size 2 --hidden-size 2 --epochs 1 --device cpu"
)


@pytest.fixture
def error_of(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("zwei\n")

    def call(arguments):
        assert main(arguments) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line.removeprefix("fastrnn: error: ")

    return call


@pytest.mark.parametrize("step", ["from_description", "translate"])
def test_out_of_memory_on_cpu(error_of, step):
    with patch.object(NMT, step, lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)):
        assert error_of(TRANSLATE).startswith("out of memory")


def test_a_failing_device(error_of):
    with patch.object(NMT, "translate", side_effect=RuntimeError("CUDA error: lost\nAdvice.")):
        assert error_of(TRANSLATE) == "CUDA error: lost"


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"RANK": "1"}, "has RANK=1, but"),
        ({"RANK": "first"}, "has RANK=first, but"),
        ({"WORLD_SIZE": "0"}, "has WORLD_SIZE=0, but"),
        ({"RANK": "1", "WORLD_SIZE": "2"}, "MASTER_ADDR"),
    ],
)
def test_stray_variables_of_torchrun(error_of, monkeypatch, variables, cause):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cause in error_of(TRAIN.split())


def test_closed_standard_output_stops_only_a_command_that_prints(error_of):
    with patch.object(sys, "stdout", None):
        assert error_of(TRANSLATE) == "standard output is closed"
        assert main(TRAIN.split()) == 0


def test_closed_standard_input(error_of):
    with patch.object(sys, "stdin", None):
        assert error_of(TRANSLATE[:3]).startswith("standard input is closed")


def test_closed_standard_error_leaves_the_output_clean(error_of, capsys):
    Path("text").write_text("unbekannt\n")
    with patch.object(sys, "stderr", None):
        assert main(TRANSLATE) == 0
    assert capsys.readouterr().out.count("\n") == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("buffering", [0, -1])
def test_a_full_disk_behind_standard_output(error_of, buffering):
    with (
        open("/dev/full", "wb", buffering) as full,
        patch.object(sys, "stdout", io.TextIOWrapper(full, write_through=True)),
    ):
        assert error_of(TRANSLATE) == "standard output: No space left on device"
