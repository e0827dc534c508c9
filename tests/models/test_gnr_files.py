"""The reader on files as people have them: in other layouts and scripts, and with flaws."""

import csv
import gzip
import io
import json
import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from fastrnn.cli import main
from fastrnn.models import GNR, Answer, VocabEntry
from fastrnn.models.flaws import Flaws
from fastrnn.models.gnr.options import Search
from fastrnn.models.gnr.squad import Question, Reference, read_squad
from fastrnn.models.gnr.task import Reading
from fastrnn.models.run import Run
from tests.support.readers import QUESTIONS, random_reader, squad_json, write_squad

pytest.importorskip("sentencex")

TRAIN = "train --embed-size 4 --hidden-size 4 --span-size 4 --epochs 1 --device cpu --out run"
FEW = QUESTIONS[:6]


@pytest.fixture
def gnr(capsys, tmp_path, monkeypatch):
    """Runs a command in `tmp_path`, which holds a reader and a clean file."""
    monkeypatch.chdir(tmp_path)
    random_reader().save("reader")
    write_squad(tmp_path / "clean.json", FEW)

    def call(command, status=0):
        capsys.readouterr()
        assert main(["gnr", *command.split()]) == status
        return capsys.readouterr()

    return call


def row(question, /, **changes):
    texts, starts = zip(*question.references, strict=True)
    answers = {"text": texts, "answer_start": starts}
    fields = {"id": question.id, "context": question.passage, "question": question.text}
    return fields | {"answers": answers} | changes


def write_rows(path, rows):
    lines = (x if isinstance(x, bytes) else json.dumps(x).encode() for x in rows)
    content = b"\r\n".join(lines)
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.jsonl.gz"])
def test_json_lines(gnr, tmp_path, name):
    write_rows(tmp_path / name, [*map(row, FEW), b"", b" "])
    assert [found[:-1] for found in read_squad(name)] == [wanted[:-1] for wanted in FEW]
    for command in ("answer", "evaluate"):
        assert gnr(f"{command} reader --input {name}") == gnr(
            f"{command} reader --input clean.json"
        )


def test_a_row_holds_a_passage_at_its_limit(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [row(FEW[0], context="河" * 2_000_000)])
    assert len(read_squad(path)[0].passage) == 2_000_000


@pytest.mark.parametrize(
    ("answers", "references"),
    [
        ([{"text": "a", "answer_start": "3"}, {"text": "b"}], [("a", 3), ("b", -1)]),
        ({"text": ["a", 1932], "answer_start": [3.0]}, [("a", 3), ("1932", -1)]),
        ({"text": "a", "answer_start": None}, [("a", -1)]),
        (["a"], [("a", -1)]),
        ({"text": [], "answer_start": []}, []),
        (None, []),
    ],
)
def test_answers_as_exports_write_them(tmp_path, answers, references):
    path, flaws = write_rows(tmp_path / "a.jsonl", [row(FEW[0], answers=answers)]), Flaws()
    assert read_squad(path, flaws)[0].references == references and not flaws.counts


def test_training_takes_the_nearest_occurrence():
    passage, flaws = "Tea went far. Tea came back. Cafe\u0301 shut.", Flaws()
    given = [("Tea", 14), ("Tea", 12), ("Tea", 2), ("Tea", -1), ("Tea", 99), ("Café ", 0), ("x", 0)]
    train = [Question("q", "What?", passage, [Reference(*answer)], "here") for answer in given]
    task = Reading(random_reader(), train, train, Search(), flaws)
    assert [example.gold[0] for example in task.examples] == [1, 1, 0, 0, 1, 2]
    assert task.left_out == {"an answer that is not in the passage": 1}
    assert list(flaws.counts.values()) == [5, 1]


def test_wrong_offsets_change_no_result(gnr, tmp_path):
    off = [q._replace(references=[Reference(t, at + 2) for t, at in q.references]) for q in FEW]
    write_squad(tmp_path / "off.json", off)
    for command in ("answer", "evaluate"):
        clean = gnr(f"{command} reader --input clean.json")
        assert gnr(f"{command} reader --input off.json") == clean
    gnr(f"{TRAIN} --train clean.json --dev clean.json")
    clean = (tmp_path / "run/model.json").read_text()
    report = gnr(f"{TRAIN} --train off.json --dev off.json --overwrite").err
    assert "nearest occurrence of their text: 6 (first: off.json: data[0]" in report
    assert (tmp_path / "run/model.json").read_text() == clean


def test_squad_2(gnr, tmp_path):
    write_squad(tmp_path / "v2.json", [*FEW, FEW[0]._replace(id="none", references=[])])
    clean = json.loads(gnr("evaluate reader --input clean.json").out)
    assert json.loads(gnr("evaluate reader --input v2.json").out) == clean | {"unanswerable": 1}
    report = gnr(f"{TRAIN} --train v2.json --dev v2.json").err
    assert "Left out for no answer: 1" in report and "for having no answer: 1" in report


def test_a_command_asks_only_for_its_own_fields(gnr, tmp_path):
    write_rows(tmp_path / "a.jsonl", [row(question, answers=[{}]) for question in FEW])
    assert gnr("answer reader --input a.jsonl") == gnr("answer reader --input clean.json")
    write_rows(tmp_path / "a.jsonl", [row(q, id=None if i else 7) for i, q in enumerate(FEW)])
    assert gnr("evaluate reader --input a.jsonl") == gnr("evaluate reader --input clean.json")
    assert "position" not in gnr(f"{TRAIN} --train a.jsonl --dev a.jsonl").err


def test_a_question_without_an_id_of_its_own_is_answered(gnr, tmp_path):
    write_rows(tmp_path / "a.jsonl", [row(FEW[0], id=name) for name in (7, "7", None)])
    printed = gnr("answer reader --input a.jsonl")
    assert list(json.loads(printed.out)) == ["7", "line 2", "line 3"]
    assert "a repeated id: 1" in printed.err and "want of an id: 1" in printed.err


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_unreadable_records_are_counted(gnr, tmp_path, name):
    flawed = [b'{"id": "cut', b'"\xe9"', [], row(FEW[0], question=None)]
    write_rows(tmp_path / "a.jsonl", [*flawed, *map(row, FEW)])
    tree = json.loads(squad_json(FEW))
    tree["data"][0]["paragraphs"] += [{"context": "a"}, {"qas": [{"question": "a"}, None]}]
    (tmp_path / "a.json").write_text(json.dumps({"data": [{}, *tree["data"]]}))
    printed = gnr(f"answer reader --input {name}", 1)
    assert printed.out == gnr("answer reader --input clean.json").out
    assert printed.err.startswith(f"Records left out as unreadable: 4 (first: {name}")
    clean = json.loads(gnr("evaluate reader --input clean.json").out)
    assert json.loads(gnr(f"evaluate reader --input {name}").out) == clean | {"unreadable": 4}
    assert "unreadable: 4" in gnr(f"{TRAIN} --train {name} --dev clean.json").err


def test_a_question_past_the_limit_costs_no_other(gnr, tmp_path):
    write_squad(tmp_path / "a.json", [FEW[0]._replace(id="long", text="Why " * 600), *FEW])
    clean = json.loads(gnr("answer reader --input clean.json").out)
    assert json.loads(gnr("answer reader --input a.json", 1).out) == clean | {"long": ""}
    assert json.loads(gnr("evaluate reader --input a.json", 1).out)["questions"] == 7
    report = gnr(f"{TRAIN} --train a.json --dev a.json").err
    assert "too long a question or passage: 1" in report and "that score 0: 1" in report


@pytest.mark.parametrize("answer", ["城市北部的河流" * 5, "กขคงจฉช" * 5], ids=["zh", "th"])
def test_the_answer_limit_suits_the_script(gnr, tmp_path, answer):
    short = Question("b", "?", answer, [Reference(answer[0], 0)], "")
    write_squad(tmp_path / "a.json", [short, short._replace(references=[Reference(answer, 0)])])
    train = f"{TRAIN} --train a.json --dev a.json"
    assert "2 of 2" in gnr(train).err and GNR.load("run").config.max_answer_words == 120
    assert "over 30 words: 1" in gnr(f"{train} --overwrite --max-answer-words 30").err
    with patch.object(Run, "text_rules", return_value=1):
        gnr(f"{train} --overwrite")
    assert "over 30 words: 1" in gnr(f"{train} --resume --epochs 2").err


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's peak counter")
def test_memory_is_within_the_stated_bound():
    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    model, passage = GNR(VocabEntry(), language="zh"), "城市北部有一条河流。" * 10_000
    model.answer("哪里", passage[:1000])
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from what is in use.
    before = peak()
    assert len(model.answer("哪里", passage)) == 32
    assert peak() - before < 3000 * len(passage)


def test_rows_stay_text(gnr):
    texts = ['"open', "=1+1", "a\tb\nc", "plain"]
    found = [Answer(text, 0, len(text), 0.25) for text in texts]
    ask = "answer reader --question a --context b --n-best 4"
    with patch.object(GNR, "answer", return_value=found):
        table, lines = gnr(ask).out, gnr(f"{ask} --jsonl").out
    cells = [row[3] for row in csv.reader(io.StringIO(table), delimiter="\t")]
    assert cells == ['"open', "'=1+1", "a b c", "plain"]
    assert [Answer(**json.loads(line)) for line in lines.splitlines()] == found


def test_a_diverged_run_is_an_error(gnr, tmp_path):
    options = "--train clean.json --dev clean.json --learning-rate 1e30"
    assert "training diverged" in gnr(f"{TRAIN} {options}", 1).err
    assert not (tmp_path / "run/model.json").exists()


def test_scores_that_are_not_finite_are_a_failure(gnr, tmp_path):
    model = GNR.load("reader")
    model.network.vectors.weight.data[model.vocab["tea"]] = torch.nan
    model.save("reader")
    for option in ("", "--explain", "--n-best 2"):
        printed = gnr(f"answer reader --question What --context tea {option}", 1)
        assert printed == ("", "fastrnn: error: the model's scores are not finite\n")
    rows = [{"id": text, "question": "What", "context": text} for text in ("tea", "Oslo")]
    write_rows(tmp_path / "a.jsonl", rows)
    printed = gnr("answer reader --input a.jsonl", 1)
    assert json.loads(printed.out) == {"tea": "", "Oslo": "Oslo"} and "not finite" in printed.err
