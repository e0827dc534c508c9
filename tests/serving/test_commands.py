"""`--precision`, and the serving benchmark. Nothing here depends on how long anything takes."""

import json
from argparse import Namespace
from unittest.mock import patch

import pytest
import torch

import fastrnn
from benchmarks import serving
from benchmarks.serving_tables import rival
from fastrnn.cli import arguments, main
from fastrnn.models import NMT, InputError
from tests.support import CHECKPOINTS
from tests.support.readers import PAIRS, QUESTIONS, write_squad


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_each_command_runs_a_model_of_that_precision(tmp_path, capsys, precision):
    pytest.importorskip("sacrebleu")
    pytest.importorskip("sentencex")
    (text := tmp_path / "text").write_text("zwei hundert drei\nvierzig\n")
    squad = write_squad(tmp_path / "questions.json", QUESTIONS)
    for model, command, *options in (
        ("nmt", "translate", "--input", text),
        ("nmt", "evaluate", "--source", text, "--target", text),
        ("gnr", "answer", "--question", PAIRS[0][0], "--context", PAIRS[0][1]),
        ("gnr", "evaluate", "--input", squad),
    ):
        options += ["--device", "cpu", "--precision", precision]
        with patch.object(arguments, "freeze", wraps=fastrnn.freeze) as freeze:
            assert main([model, command, *map(str, [CHECKPOINTS / model, *options])]) == 0
        assert freeze.call_args.args[1] == getattr(torch, precision)
        assert capsys.readouterr().out.strip()


def test_int8_on_a_gpu_is_refused_before_the_model_loads():
    args = Namespace(folder="missing", device="cuda", precision="int8")
    with (
        patch.object(arguments, "choose_device", torch.device),
        pytest.raises(InputError, match="CPU only, not cuda; add --device cpu"),
    ):
        arguments.load_for_serving(NMT, args)


def test_a_format_meets_the_fastest_baseline_that_is_no_narrower():
    seconds = {"fastrnn float32": 1, "a float32": 5, "b float32": 4, "a bfloat16": 6, "a int8": 3}
    assert [rival(seconds, p) for p in serving.PRECISIONS] == ["b float32", "b float32", "a int8"]


def test_the_benchmark_prints_its_tables_and_keeps_a_foreign_file(tmp_path, capsys, threads):
    path = tmp_path / "results.json"
    options = ["--only", "GRU 8>32", "--threads", "1", "--seconds", "0", "--json", str(path)]
    with patch.multiple(serving, machine_rates=lambda *_: {"copy": 0}, warm_up=threads):
        serving.main(options)
    (row,) = json.loads(path.read_text())["rows"]
    assert 0 < row["errors"]["fastrnn int8"] < 0.03
    assert f"| {row['shape']} |" in capsys.readouterr().out
    path.write_text("notes")
    with pytest.raises(SystemExit):
        serving.main(options)
    assert path.read_text() == "notes"
