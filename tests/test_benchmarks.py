"""The benchmark runner's own behaviour. Nothing here depends on how long anything takes."""

import gzip
import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.utils import _pytree as pytree

import benchmarks.__main__ as command
from benchmarks import measure, onednn, other_libraries, report, targets
from benchmarks.cases import Contender, Selection
from benchmarks.cases import masked_attention as attention_cases
from benchmarks.lengths import MULTI30K, read_corpus
from benchmarks.runner import Settings, check_agreement, run_case
from fastrnn import Ragged, masked_attention
from tests.support import ROOT
from tests.support.backends import DEVICE

QUICK = {f"{case.group}: {case.name}": case for case in Selection().cases() if case.quick}
# By group, its first quick case. The others differ in size alone.
FIRST = {case.group: case for case in reversed(QUICK.values())}


@pytest.mark.parametrize("group", FIRST)
def test_baselines_agree(group):
    check_agreement(FIRST[group].build(DEVICE, torch.float32), torch.float32)


def test_a_baseline_that_is_far_behind_leaves_the_race(monkeypatch):
    costs, turns = {"ours": 9.0, "best": 1.0, "close": 1.2, "slow": 1.5, "slowest": 5.0}, Counter()

    def clock(job, *_):
        turns[job] += 1
        return costs[job]

    monkeypatch.setattr(measure, "_clock", clock)
    timings = measure.race({name: name for name in costs}, DEVICE, 0, rivals=[*costs][1:])
    assert {name: timing.seconds for name, timing in timings.items()} == costs
    assert turns["ours"] == turns["best"] == turns["close"] > turns["slow"] > turns["slowest"]


def test_the_switch_to_onednn_is_left_out_where_it_rounds(monkeypatch):
    monkeypatch.setattr(onednn, "_reason_against", onednn._reason_against.__wrapped__)
    monkeypatch.setattr(onednn, "_switched_on", lambda: torch.autocast("cpu", torch.bfloat16))
    found = onednn.also_on_onednn({"mm": Contender(torch.mm)}, torch.device("cpu"), torch.float32)
    assert [name for name, way in found.items() if isinstance(way, Contender)] == ["mm"]


def test_every_target_has_cases():
    sizes = {"hidden": 256, "batch": 32}
    timings = {name: {"seconds": 1} for name in ("fastrnn", "nn.LSTM", "ONNX Runtime")}
    row = {"sizes": sizes, "timings": timings, "peak_bytes": [1e9, 1e9]}
    row |= dict.fromkeys(("ratio", "share", "thread_gain"), 1)
    groups = {case.group for case in Selection().cases()}
    rows = [row | {"group": group, "mode": mode} for group in groups for mode in targets.MODES]
    assert [t.work for t in targets.TARGETS if not any(map(t.figure, rows))] == []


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
    page = (ROOT / "docs/benchmarks.md").read_text()
    for table in "\n".join(targets.lines(targets.read_rows(*targets.FILES))).split("\n\n"):
        assert table in page


def test_a_wrong_result_is_not_timed():
    problem = FIRST["Dense LSTM"].build(DEVICE, torch.float32)
    ours = problem.ours
    wrong = replace(ours, finish=lambda y: pytree.tree_map(torch.neg, ours.finish(y)))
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
