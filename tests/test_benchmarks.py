"""The benchmark runner's own behaviour. Nothing here depends on how long anything takes."""

import gzip
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import benchmarks.__main__ as command
from benchmarks import other_libraries, report, targets
from benchmarks.cases import Contender, Selection
from benchmarks.cases import masked_attention as attention_cases
from benchmarks.lengths import MULTI30K, read_corpus
from benchmarks.runner import Settings, check_agreement, run_case
from fastrnn import Ragged, masked_attention
from tests.support.backends import DEVICE

QUICK = {f"{case.group}: {case.name}": case for case in Selection().cases() if case.quick}


@pytest.mark.parametrize("name", QUICK)
def test_baseline_agree(name):
    check_agreement(QUICK[name].build(DEVICE, torch.float32), torch.float32)


def test_the_flash_attention_baseline_lays_out_its_rows(monkeypatch):
    """With a stand-in for `varlen_attn`, which needs a GPU."""

    def attend(query, key, value, query_starts, key_starts, *longest, scale):
        assert query.shape[1:] == key.shape[1:] == value.shape[1:] == (1, 16)
        rows = [Ragged(x[:, 0], key_starts) for x in (key, value)]
        found = masked_attention(Ragged(query[:, 0], query_starts), *rows, scale=scale)
        return found.values[:, None]

    monkeypatch.setattr(attention_cases, "varlen_attn", attend)
    inputs = [torch.randn(2, *shape).half() for shape in ((3, 5), (4, 5), (4, 9))]
    counts, lengths = torch.tensor([3, 3]), torch.tensor([2, 4])
    baseline = attention_cases.varlen(inputs, counts, lengths, 0.5)
    expected = masked_attention(*inputs, lengths=lengths, scale=0.5)
    torch.testing.assert_close(baseline.finish(baseline.call(*baseline.prepare(*inputs))), expected)


def test_random_cases_follow_their_seed():
    first, again, other = ([c.name for c in Selection(None, 2, s).cases()] for s in (0, 0, 1))
    assert first == again != other


def test_the_manual_shows_the_recorded_results():
    page = (Path(__file__).parents[1] / "docs/benchmarks.md").read_text()
    for table in "\n".join(targets.lines(targets.read_rows(*targets.FILES))).split("\n\n"):
        assert table in page


def test_a_wrong_result_is_not_timed():
    problem = next(iter(QUICK.values())).build(DEVICE, torch.float32)
    ours = problem.ours
    wrong = Contender(ours.call, ours.prepare, lambda y: [-t for t in [ours.finish(y)]])
    with pytest.raises(AssertionError, match="differs from"):
        check_agreement(replace(problem, ours=wrong), torch.float32)


def test_command_prints_a_table_and_writes_json(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command, "machine_rates", lambda *_: {"matrix": 1e11, "copy": 1e10})
    corpus, results = tmp_path / "my text.txt", tmp_path / "results.json"
    corpus.write_text("one two three\nfour five\n")
    options = ["--corpus", corpus, "--json", results, "--only", "BiLSTM", "--seconds", "0.01"]
    assert command.main([*map(str, options), "--quick", "--device", "cpu"]) == 0
    rows = json.loads(results.read_text())["rows"]
    assert [row["mode"] for row in rows] == ["inference", "training"]
    assert rows[0]["case"] in capsys.readouterr().out
    report.check_replaceable(results)  # A second run may replace them.


@pytest.mark.parametrize("content", ["", "my notes", '{"rows": []}', "[1]"])
def test_a_file_that_holds_something_else_is_not_replaced(tmp_path, capsys, content):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(SystemExit):
        command.main(["--json", str(tmp_path / "a.json")])
    assert "does not hold fastrnn's results" in capsys.readouterr().err
    assert (tmp_path / "a.json").read_text() == content


def test_a_baseline_that_cannot_run_is_named(monkeypatch):
    monkeypatch.setattr(other_libraries, "find_spec", lambda name: None)
    case = next(case for name, case in QUICK.items() if "darts" in name)
    note = next(run_case(case, Settings(torch.device("cpu"), torch.float32, {}, 0)))
    assert note.startswith("ONNX Runtime is left out: it is not installed")


def test_built_in_lengths_match_their_statistics():
    lengths = MULTI30K.population.double()
    assert (lengths.median(), lengths.quantile(0.95)) == (12, 20)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"a b, c\nd\n"),
        ("a.txt", b"\xef\xbb\xbfa  b,\tc\r\n\r\nd"),
        ("a.txt", "a b,\u2028c\nd\n".encode()),
        ("a.txt.gz", gzip.compress(b"a b, c\nd\n")),
        ("a.json", b'{"data": [{"paragraphs": [{"context": "a b, c"}, {"context": "d"}]}]}'),
    ],
)
def test_corpus_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_corpus(tmp_path / name).population.tolist() == [4, 1]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"\n \n", "no text"),
        ("a.txt", "é".encode("utf-16"), "'utf-8' codec"),
        ("a.txt", b"a\n" + b"a " * 5001, "line or passage 2 has 5001 tokens"),
        ("a.json", b"[1]", "not SQuAD JSON"),
        ("a.gz", b"plain", "Not a gzipped file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_corpus_names_its_cause(tmp_path, capsys, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit):
        command.main(["--corpus", str(tmp_path / name)])
    assert cause in capsys.readouterr().err
