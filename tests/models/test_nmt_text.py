"""The translator on text as people have it: in any script, and with flaws."""

import csv
import io
import json
import unicodedata
from unittest.mock import patch

import pytest
import torch

from fastrnn.cli import main
from fastrnn.models import NMT, Hypothesis, InputError, Vocab, VocabEntry
from fastrnn.models.flaws import Flaws
from fastrnn.models.nmt.corpus import read_pairs
from fastrnn.models.run import Run
from fastrnn.models.tokenizer import Tokenizer
from tests.support.translators import random_model

pytest.importorskip("sacrebleu")

TINY = "--embed-size 4 --hidden-size 4 --min-count 1 --device cpu --out run"
CORPUS = "--source source --target target --dev-source source --dev-target target"
TEXTS = [
    "你好\uff0c世界\uff01 m² 10⁶ ﬁ ½ ™ …",
    "Quoi\u202f? 10\u00a0km 全\u3000角",
    "cafe\u0301 café \u095b \uf900",
    "می\u200cشود 👩\u200d🔬 น้ำ",
    "a\u2581b \u2581 \u2585 \u2047",
    "<s> <unk> </s> <pad>",
]


@pytest.fixture
def nmt(capsys, tmp_path, monkeypatch):
    """Runs a command in `tmp_path`, once the files given by keyword are there."""
    monkeypatch.chdir(tmp_path)

    def call(command, status=0, **files):
        for name, text in files.items():
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        capsys.readouterr()
        assert main(["nmt", *command.split()]) == status
        return capsys.readouterr()

    return call


@pytest.fixture
def echo(tmp_path):
    """Saves a model with this vocabulary as `run`. Its translation of a sentence is itself."""

    def translate(self, sentences, *_, **__):
        return [[Hypothesis(list(tokens), -1.0, True)] for tokens in sentences]

    with patch.object(NMT, "translate", translate):
        yield lambda vocab: NMT(2, 2, vocab).save(tmp_path / "run")


def vocab_of(lines, subwords=0):
    tokenizer = Tokenizer.learn(lines, subwords) if subwords else Tokenizer()
    words = VocabEntry.from_corpus(map(tokenizer.split, lines), 1000, 1)
    return Vocab(words, words, tokenizer)


@pytest.mark.parametrize("learnt", [TEXTS, ["другой текст"]], ids=["seen", "unseen"])
def test_subwords_give_back_any_text(learnt):
    vocab = Vocab.from_json(vocab_of(learnt, 200).to_json())
    for text in TEXTS:
        pieces = vocab.tokenizer.split(text)
        assert vocab.tokenizer.join(pieces) == text
        if learnt is TEXTS:
            assert min(vocab.tgt.words2indices(pieces)) > vocab.tgt.unk_id


def test_rules_from_a_later_release_are_refused():
    with pytest.raises(InputError, match="upgrade fastrnn"):
        Vocab.from_json(vocab_of(["a"], 20).to_json() | {"text_rules": 3})


def test_a_run_and_its_model_keep_the_rules_that_it_began_with(nmt, tmp_path):
    train = f"train {CORPUS} {TINY} --subwords 50 --resume --epochs"
    with patch.object(Run, "text_rules", return_value=1):
        nmt(f"{train} 1", source="a b\n", target="m²\u00a0x\n")
    assert "text_rules" not in (tmp_path / "run/training.json").read_text()
    assert "Resuming" in nmt(f"{train} 2").err
    tokenizer = NMT.load("run").vocab.tokenizer
    assert tokenizer.join(tokenizer.split("m²\u00a0x")) == "m2 x"


@pytest.mark.parametrize("subwords", [0, 60])
@pytest.mark.parametrize("learnt", ["NFC", "NFD"])
def test_a_word_is_known_however_it_is_composed(nmt, subwords, learnt):
    text = unicodedata.normalize(learnt, "fünf 한국어 việt\n")
    nmt(f"train {CORPUS} {TINY} --subwords {subwords} --epochs 1", source=text, target=text)
    vocab = NMT.load("run").vocab
    composed, decomposed = (
        vocab.tokenizer.split_source(unicodedata.normalize(form, text)) for form in ("NFC", "NFD")
    )
    assert all(token in vocab.src for token in composed + decomposed)
    assert vocab.src.words2indices(composed) == vocab.src.words2indices(decomposed)
    target = vocab.tgt.indices2words(vocab.tgt.words2indices(vocab.tokenizer.split(text)))
    assert vocab.tokenizer.join(target) == text.strip()


def test_subwords_are_learnt_from_long_lines(nmt):
    text = "城市北部有河" * 240 + "\n"
    nmt(
        f"train {CORPUS} {TINY} --subwords 50 --epochs 1 --max-tokens 999", source=text, target=text
    )
    assert len(NMT.load("run").vocab.tokenizer.split(text)) < 500


@pytest.mark.parametrize(
    ("text", "subwords", "tokenize"),
    [
        ("城市北部有一条河。", 60, "zh"),
        ("城市 北部 有 一条 河", 0, "none"),
        ("城市北部有一条河。", 0, "none"),
        ("わたしはすしを食べる。", 60, "char"),
        ("ฉันชอบกินข้าว", 60, "char"),
        ("བོད་སྐད་ཡག་པོ་", 60, "char"),
        ("The word 河 means a river.", 60, "13a"),
        ("안녕 하세요", 60, "13a"),
        ("cafe\u0301 noir", 60, "13a"),
    ],
)
def test_a_perfect_translation_scores_100(nmt, echo, text, subwords, tokenize):
    echo(vocab_of([text], subwords))
    report = nmt("evaluate run --source source --target target", source=text, target=text).out
    assert report.startswith("BLEU = 100.00") and f"tok:{tokenize}|" in report
    assert ("eff:yes" in report) == ("100.0/0.0" in report)


@pytest.mark.parametrize("subwords", [0, 60])
def test_a_near_miss_in_chinese_scores_in_between(nmt, echo, subwords):
    echo(vocab_of(["城市 北部 有 一条 湖"], subwords))
    texts = {"source": "城市 北部 有 一条 湖", "target": "城市北部有一条河"}
    report = nmt("evaluate run --source source --target target", **texts).out
    assert report.startswith("BLEU = 84.09") and "eff:no" in report  # (4 / 8) ** (1 / 4)


def test_rows_stay_text(nmt, echo):
    echo(vocab_of(["a"]))
    lines = ['"open', "=1+1", "+1", "-x", "@a", "'=b", "'tis\u200f", 'a "b" c', "狗"]
    table = nmt("translate run --input text --n-best 1", text="\n".join(lines)).out
    cells = [row[2] for row in csv.reader(io.StringIO(table), delimiter="\t")]
    assert cells == [lines[0], *(f"'{line}" for line in lines[1:6]), *lines[6:]]
    rows = map(json.loads, nmt("translate run --input text --jsonl").out.splitlines())
    assert list(rows) == [{"line": n, "score": -1, "text": x} for n, x in enumerate(lines, 1)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [(b"a " * 2500, "2500 tokens"), (b"\xe9", "byte 0xe9"), (b"a" * 2**21, "longer than")],
    ids=["tokens", "encoding", "bytes"],
)
def test_a_line_that_fails_costs_no_other(nmt, echo, line, cause):
    echo(vocab_of(["a b"]))
    printed = nmt("translate run --input text", 1, text=b"a\n%b\nb\n" % line)
    assert printed.out == "a\n\nb\n"
    assert printed.err.startswith(f"text, line 2: {cause}") and printed.err.count("\n") == 1
    rows = nmt("translate run --input text --jsonl", 1).out.splitlines()
    assert json.loads(rows[1]) == {"line": 2, "score": None, "text": ""}


def test_evaluate_scores_a_line_that_fails_as_blank(nmt, echo):
    echo(vocab_of(["a b c d"]))
    texts = {"source": "a b c d\n" + "a " * 2500, "target": "a b c d\na b c d"}
    printed = nmt("evaluate run --source source --target target", 1, **texts)
    assert "hyp_len = 4 ref_len = 8" in printed.out and "line 2: 2500 tokens" in printed.err


def test_a_picture_that_fails_costs_no_line(nmt, echo):
    pytest.importorskip("matplotlib")
    echo(vocab_of(["a b"]))
    printed = nmt("translate run --input text --attention a.svg", 1, text="a " * 201 + "\nb")
    assert printed.out.endswith("\nb\n") and "room for 200 tokens" in printed.err


def test_scores_that_are_not_finite_are_a_failure(nmt):
    model = random_model(seed=1)
    model.model_embeddings.source.weight.data[10] = torch.nan
    model.save("run")
    printed = nmt("translate run --input text --max-length 3", 1, text="4 10\n5\n")
    assert [bool(line) for line in printed.out.splitlines()] == [False, True]
    assert "text, line 1: the model's scores are not finite" in printed.err


def test_no_sentence_gets_an_empty_translation(nmt):
    model = random_model(target_words=6, seed=3)
    assert not model.translate([["x"]], 5, 5, 0, allow_empty=True)[0][0].tokens
    model.save("run")
    assert nmt("translate run --input text --length-penalty 0", text="x\n").out.strip()


def test_an_unreadable_pair_is_left_out_and_counted(nmt):
    files = {"source": b"a\nb\n\xe9\nc\n", "target": "w\nx\ny\nz\n"}
    report = nmt(f"train {CORPUS} {TINY} --epochs 1", **files).err
    assert "3 training pairs" in report and "unreadable: 2 (first: source, line 3: byte" in report
    flaws = Flaws()
    assert read_pairs("source", "target", flaws) == [(1, "a", "w"), (2, "b", "x"), (4, "c", "z")]
    assert flaws.counts.total() == 1


def test_a_corpus_in_another_encoding_is_refused(nmt):
    files = {"source": "a\nfünf\nzwölf\nc\n".encode("latin-1"), "target": "w\nx\ny\nz\n"}
    error = nmt(f"train {CORPUS} {TINY}", 1, **files).err
    assert "line 2: byte 0xfc is not UTF-8" in error and "2 of 4 lines" in error
