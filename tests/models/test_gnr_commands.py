"""`fastrnn gnr`, as users call it."""

import io
import json
import shutil
import signal
from contextlib import redirect_stdout
from unittest.mock import patch

import pytest
import torch

from fastrnn.cli import main
from fastrnn.models import GNR
from fastrnn.models.gnr.squad import Reference
from fastrnn.models.gnr.task import Reading
from tests.support import CHECKPOINTS
from tests.support.readers import PAIRS, QUESTIONS, write_squad

pytest.importorskip("sentencex")

SMALL = "--embed-size 8 --hidden-size 8 --span-size 8 --batch-size 8 --learning-rate 0.03"
ASK = ("--question", PAIRS[0][0], "--context", PAIRS[0][1])


def train(data, out, *options):
    files = ["--train", data, "--dev", data, "--out", out, "--device", "cpu"]
    return main(["gnr", "train", *map(str, [*files, *SMALL.split(), *options])])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_squad(tmp_path_factory.mktemp("data") / "questions.json", QUESTIONS)


@pytest.fixture(scope="module")
def trained(data):
    assert train(data, data.parent / "run", "--epochs", 10) == 0
    return data.parent / "run"


@pytest.fixture
def gnr(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        assert main(["gnr", *map(str, arguments)]) == status
        return capsys.readouterr()

    return call


def test_the_example_learns(gnr):
    assert int(gnr("example").out.splitlines()[-1].split()[0]) >= 190


def test_one_question(gnr, trained):
    best, second, *_ = GNR.load(trained).answer(*PAIRS[0])
    assert gnr("answer", trained, *ASK, "--device", "cpu").out == f"{best.text}\n"
    rows = gnr("answer", trained, *ASK, "--n-best", 2, "--device", "cpu").out.splitlines()
    assert rows == [f"{a.probability:.4f}\t{a.start}\t{a.end}\t{a.text}" for a in (best, second)]


def test_a_passage_may_come_from_a_file(gnr, trained, tmp_path):
    passage = PAIRS[0][1].replace(". ", ".\r\n")
    (tmp_path / "passage").write_bytes(passage.encode("utf-8-sig"))
    ask = ("answer", trained, "--question", PAIRS[0][0], "--n-best", 5)
    assert gnr(*ask, "--context-file", tmp_path / "passage") == gnr(*ask, "--context", passage)


def test_output_is_utf8_in_any_locale(trained):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "latin-1")) as printed:
        assert main(["gnr", "answer", str(trained), "--question=Who?", "--context=狗"]) == 0
    assert printed.buffer.getvalue() == "狗\n".encode()


def test_explain_shows_each_step(gnr, trained):
    lines = gnr("answer", trained, *ASK, "--explain", "--beam-size", 2, "--device", "cpu").out
    sentences, starts, spans = GNR.load(trained).explain(*PAIRS[0], 2)
    lines = lines.splitlines()
    assert lines[:9:3] == ["Sentence: 2 kept", "Start word: 2 kept", "Span: 2 kept"]
    for line, found in zip(lines[1::3], (sentences[0], starts[0], spans[0]), strict=True):
        assert f"{found.probability:.1%}" in line and found.text[:40] in line
    assert lines[-1] == f"Answer: {spans[0].text}"


def test_a_passage_cannot_steer_the_terminal(gnr, trained):
    ask = ("--question", "What?", "--context", "Tea \x1b[2J went\tto\nOslo \u202e by sea")
    shown = gnr("answer", trained, *ask, "--explain", "--n-best", 32).out
    assert "[2J" in shown and all(line.isprintable() for line in shown.split("\n"))


def test_predictions_and_scores_count_every_question(gnr, trained, tmp_path):
    questions = [*QUESTIONS, QUESTIONS[0]._replace(id="blank", text="")]
    path = write_squad(tmp_path / "some.json", questions)
    printed = gnr("answer", trained, "--input", path)
    answers = json.loads(printed.out)
    assert list(answers) == [question.id for question in questions]
    assert answers["blank"] == "" and "paragraphs[48].qas[0]: the question or" in printed.err
    right = sum(answers[question.id] == question.references[0].text for question in questions)
    scores = json.loads(gnr("evaluate", trained, "--input", path).out)
    assert scores["questions"] == 49 and scores["exact_match"] == pytest.approx(100 * right / 49)
    assert scores["f1"] >= scores["exact_match"] > 50


def test_questions_without_answers_can_be_answered_but_not_scored(gnr, trained, tmp_path):
    path = write_squad(tmp_path / "new.json", [QUESTIONS[0]._replace(references=[])])
    assert list(json.loads(gnr("answer", trained, "--input", path).out)) == ["0"]
    assert "qas[0] has no answers" in gnr("evaluate", trained, "--input", path, status=1).err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--question", " ", "--context", "Tea."], "the question is empty"),
        (["--question", "Who?", "--context", ""], "the passage is empty"),
        (["--question", "Who?", "--context", "caf\udce9"], "must be UTF-8"),
        (["--question", "Who?"], "give --context and --question, or --input"),
        (["--input", "a.json", "--explain"], "--input goes with none of"),
        (["--input", "missing.json"], "missing.json: No such file"),
        ([*ASK, "--beam-size", 5000], "beam_size must be from 1 to 1024"),
        ([*ASK, "--n-best", 0], "--n-best must be at least 1"),
    ],
)
def test_bad_requests_get_a_message(gnr, trained, options, cause):
    assert cause in gnr("answer", trained, *options, status=1).err


def test_a_question_past_the_limit_is_refused_with_its_place(gnr, trained, tmp_path):
    path = write_squad(tmp_path / "long.json", [QUESTIONS[0]._replace(text="Why " * 600)])
    error = gnr("answer", trained, "--input", path, status=1).err
    assert "long.json: data[0].paragraphs[0].qas[0]: the question has 2,400 characters" in error


def test_training_with_vectors_reports_what_it_leaves_out(capsys, tmp_path):
    crossing = QUESTIONS[0]._replace(id="x", passage="Tea went. Salt came.")
    questions = [*QUESTIONS[:8], crossing._replace(references=[Reference("went. Salt", 4)])]
    (vectors := tmp_path / "vectors.txt").write_text("tons 1 -1 1\nunseen -1 1 -1\n")
    data = write_squad(tmp_path / "train.json", questions)
    assert train(data, tmp_path / "run", "--epochs", 1, "--vectors", vectors, "--no-prune") == 0
    report = capsys.readouterr().err
    assert "8 of 9 training questions" in report and "crosses a sentence: 1" in report
    assert 90 < float(report.partition("which miss ")[2].partition("%")[0]) < 95
    model = GNR.load(tmp_path / "run")
    assert model.network.vectors.weight[model.vocab["unseen"]].tolist() == [-1, 1, -1]
    assert model.network.vectors.weight[model.vocab["tons"]].tolist() == [1, -1, 1]


def test_every_training_file_counts(data, tmp_path, capsys):
    more = write_squad(tmp_path / "more.json", QUESTIONS[:2])
    assert train(data, tmp_path / "run", "--train", more, "--epochs", 1) == 0
    assert "50 of 50 training questions" in capsys.readouterr().err


def test_a_wrong_language_or_run_is_refused(data, tmp_path, capsys):
    assert train(data, tmp_path / "run", "--language", "German") == 1
    assert "language must be a code" in capsys.readouterr().err
    translator = shutil.copytree(CHECKPOINTS / "nmt", tmp_path / "nmt")
    assert train(data, translator, "--resume") == 1
    assert "another kind of model" in capsys.readouterr().err


def test_an_interrupted_run_resumes_exactly(data, tmp_path, capsys):
    loss, calls = Reading.loss, []

    def interrupted(task, batch):
        calls.append(batch)
        if len(calls) == 8:
            signal.raise_signal(signal.SIGINT)
        return loss(task, batch)

    assert train(data, tmp_path / "whole", "--epochs", 2) == 0
    with patch.object(Reading, "loss", interrupted):
        assert train(data, tmp_path / "parts", "--epochs", 2) == 130
    other = write_squad(tmp_path / "other.json", QUESTIONS[1:])
    assert train(other, tmp_path / "parts", "--epochs", 2, "--resume") == 1
    assert "its data was" in capsys.readouterr().err
    assert train(data, tmp_path / "parts", "--epochs", 2, "--resume") == 0
    whole, parts = (GNR.load(tmp_path / name).state_dict() for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)
