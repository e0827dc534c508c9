"""`fastrnn nmt`, as users call it."""

import contextlib
import gzip
import io
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch
from xml.etree import ElementTree

import pytest
import torch
from torch.testing import assert_close

from fastrnn.cli import main
from fastrnn.models import NMT, InputError, Vocab
from fastrnn.models.nmt.corpus import encode_pairs, read_pairs
from fastrnn.models.nmt.example import number_pairs
from fastrnn.models.nmt.options import Search
from fastrnn.models.nmt.text import translate_tokens
from tests.support import CHECKPOINTS
from tests.support.translators import save_as_the_course_does

sacrebleu = pytest.importorskip("sacrebleu")

PAIRS = number_pairs(300)
SMALL = "--embed-size 32 --hidden-size 32 --batch-size 16 --learning-rate 0.02 --device cpu"
# The options of the run in checkpoints/nmt, in full, so that new defaults do not change it.
STORED = (
    "--embed-size 4 --hidden-size 4 --dropout 0.3 --embedding-dropout 0.2 --encoder-dropout 0.1 "
    "--tie-embeddings --label-smoothing 0.1 --bucket 4 --weight-decay 0.05 --clip 5 --decay 0.5 "
    "--cooldown 0.4 --average 0.9 --validate-every 2000"
)
SENTENCE = "zwei hundert drei und vierzig"


def write_corpus(folder, spell=str):
    folder.mkdir(exist_ok=True)
    for side in ("source", "target"):
        text = "".join(f"{spell(getattr(pair, side))}\n" for pair in PAIRS)
        (folder / side).write_text(text, encoding="utf-8")
    return folder / "source", folder / "target"


def train(source, target, out, *options):
    files = ["--source", source, "--target", target, "--dev-source", source, "--dev-target", target]
    return main(["nmt", "train", *map(str, [*files, "--out", out, *SMALL.split(), *options])])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    assert train(*write_corpus(folder), folder / "run", "--epochs", 10) == 0
    return folder / "run"


@pytest.fixture
def nmt(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        assert main(["nmt", *map(str, arguments)]) == status
        return capsys.readouterr()

    return call


@pytest.fixture
def translate(nmt, trained, tmp_path):
    def call(text, *options, status=0):
        (tmp_path / "input").write_text(text, encoding="utf-8")
        return nmt("translate", trained, "--input", tmp_path / "input", *options, status=status)

    return call


def test_the_example_learns(nmt):
    assert int(nmt("example").out.splitlines()[-1].split()[0]) >= 197


def test_order_and_blank_lines_are_kept(translate, trained):
    lines = [SENTENCE, "", "elf", " \t", "drei\u2028tausend  unbekannt </s>", ""]
    model = NMT.load(trained)
    alone = [model.translate([line.split()])[0][0].tokens if line.strip() else [] for line in lines]
    assert translate("\r\n".join(lines) + "\n").out == "".join(" ".join(t) + "\n" for t in alone)
    assert len(set(map(tuple, alone))) == 4


def test_each_line_is_answered_before_the_next_arrives(translate, trained):
    expected = translate(SENTENCE).out
    command = [sys.executable, "-m", "fastrnn", "nmt", "translate", str(trained)]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True) as child:
        for _ in range(2):
            print(SENTENCE, file=child.stdin, flush=True)
            assert child.stdout.readline() == expected
        child.stdout.close()  # As `head` does.
        print(SENTENCE, file=child.stdin, flush=True)
        assert child.stderr.read() == ""
    assert child.returncode == 141


def test_n_best(translate):
    rows = [row.split("\t") for row in translate(f"\n{SENTENCE}", "--n-best", 3).out.splitlines()]
    assert [row[0] for row in rows] == ["1", "2", "2", "2"] and rows[0][2] == ""
    scores = [float(row[1]) for row in rows[1:]]
    assert scores == sorted(scores, reverse=True) and len({row[2] for row in rows}) == 4
    assert rows[1][2] == translate(SENTENCE).out.strip()


def test_the_length_limit_follows_the_sentence_and_a_cut_is_reported(translate, trained):
    assert "line 1: the translation was cut" in translate(SENTENCE, "--max-length", 1).err
    model = NMT.load(trained)
    model.translate = lambda group, width, limit, *_, n_best: [limit] * len(group)
    assert translate_tokens(model, [["a"] * n for n in (30, 100, 31)], Search()) == [70, 210, 140]


def test_words_in_the_picture_stay_text(translate, tmp_path):
    printed = translate("\nzwei $\\frac{$ <b>& 狗 \x01", "--attention", tmp_path / "a.svg")
    drawn = set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert drawn >= {"$\\frac{$", "<b>&", "狗", "\ufffd"} and "font" not in printed.err
    assert "font lacks" in translate("zwei \U0010fffd", "--attention", tmp_path / "a.png").err


def test_text_unlike_the_training_text_is_reported(translate):
    assert "does not know 2 of its 3 tokens" in translate("Zwei hundert\ndrei.").err
    assert translate("fu\u0308nf hundert") == translate("fünf hundert")


def test_running_out_of_memory_gets_a_message(translate):
    with patch.object(NMT, "translate", side_effect=torch.OutOfMemoryError):
        assert "out of memory" in translate("elf", status=1).err


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("eins\n" + "elf " * 2001, [], "line 2: 2001 tokens, past the limit"),
        ("elf", ["--beam-size", 0], "beam_size must be from 1"),
        ("elf", ["--n-best", 6], "--n-best must be from 1"),
        ("elf", ["--device", "gpu"], "device gpu cannot be used"),
        ("elf", ["--attention", "a"], "a: a picture's name must end in"),
        ("\n", ["--attention", "a.png"], "no sentence to draw"),
        ("elf", ["--input", "absent"], "absent: No such file"),
    ],
    ids=["long", "beam", "n-best", "device", "format", "nothing to draw", "file"],
)
def test_bad_input_gets_one_line(translate, text, options, message):
    error = translate(text, *options, status=1).err
    assert message in error and error.count("\n") == 1


def test_evaluate_gives_sacrebleu_of_what_translate_prints(nmt, trained):
    source, target = trained.parent / "source", trained.parent / "target"
    translations = nmt("translate", trained, "--input", source).out.splitlines()
    expected = sacrebleu.corpus_bleu(translations, [[p.target for p in PAIRS]], tokenize="none")
    report = nmt("evaluate", trained, "--source", source, "--target", target).out
    assert expected.score > 5 and report.startswith(str(expected)) and "tok:none" in report


def test_a_resumed_run_on_resaved_files_equals_a_whole_one(tmp_path):
    options = ["--cooldown", 0, "--subwords", 300]
    clean = write_corpus(tmp_path, lambda text: f"{text.capitalize()}.")
    resaved = [tmp_path / f"{path.name} é.gz" for path in clean]
    for path, copy in zip(clean, resaved, strict=True):
        text = path.read_text(encoding="utf-8").replace(" ", " \t").replace("\n", " \r\n\r\n")
        copy.write_bytes(gzip.compress(text.rstrip().encode("utf-8-sig")))
    assert train(*clean, tmp_path / "whole", *options, "--epochs", 4) == 0
    for epochs in (1, 4):
        assert train(*resaved, tmp_path / "parts", *options, "--epochs", epochs, "--resume") == 0
    whole, parts = ((tmp_path / name / "model.json").read_text() for name in ("whole", "parts"))
    assert whole == parts
    model = NMT.load(tmp_path / "whole")
    assert model.model_embeddings.target.weight is model.target_vocab_projection.weight
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["nmt", "translate", str(tmp_path / "whole"), f"--input={clean[0]}", "--beam-size=1"])
    assert printed.getvalue().count(".\n") > 250 and "▁" not in printed.getvalue()


@pytest.mark.parametrize(
    ("source", "target", "result"),
    [
        ("a\n\nb\n\n\n", "x\n\ny", [(1, "a", "x"), (3, "b", "y")]),
        ("a\nb\nc\n", "x\n\nz\n", [(1, "a", "x"), (2, "b", ""), (3, "c", "z")]),
        ("a\nb\n", "x\n", "source has 2 lines but .*target has 1"),
        ("\na\nb\n", "x\ny\n\n", "source, line 1: blank"),
        ("\n", "", "hold no text"),
    ],
)
def test_corpora_never_shift(tmp_path, source, target, result):
    (tmp_path / "source").write_text(source)
    (tmp_path / "target").write_text(target)
    if isinstance(result, str):
        with pytest.raises(InputError, match=result):
            read_pairs(tmp_path / "source", tmp_path / "target")
    else:
        assert read_pairs(tmp_path / "source", tmp_path / "target") == result


def test_a_word_that_spells_a_marker_is_not_one():
    vocab = Vocab.build([["a"]], [["x"]], freq_cutoff=1)
    sides = encode_pairs([(["<pad>", "a"], ["</s>"]), (["a"], ["x", "x"])], vocab)
    batches = [side.take([1, 0], torch.device("cpu")).to_list() for side in sides]
    assert [[row.tolist() for row in rows] for rows in batches] == [
        [[4], [3, 4]],
        [[1, 4, 4, 2], [1, 3, 2]],
    ]


@pytest.mark.parametrize(
    ("name", "source", "target", "expected"),
    [("nmt", SENTENCE, "two hundred", -7.156968), ("nmt-subwords", "abba ab.", "ba", -4.162276)],
)
def test_checkpoints_of_format_1_open(name, source, target, expected):
    model = NMT.load(CHECKPOINTS / name)
    split = model.vocab.tokenizer.split
    found = model([split(source)], [["<s>", *split(target), "</s>"]])
    assert found.item() == pytest.approx(expected, abs=1e-4)


def test_a_run_of_format_1_resumes(tmp_path, capsys):
    run = shutil.copytree(CHECKPOINTS / "nmt", tmp_path / "run")
    assert train(*write_corpus(tmp_path), run, *STORED.split(), "--epochs", 4, "--resume") == 0
    assert "Resuming after 57 updates" in capsys.readouterr().err


@pytest.mark.parametrize(("order", "zipped"), [("attention-first", True), ("hidden-first", False)])
def test_import(nmt, tmp_path, order, zipped):
    model = NMT(4, 3, Vocab.build([["a", "b"]], [["x", ""]], freq_cutoff=1))
    state, key = model.state_dict(), "combined_output_projection.weight"
    if order == "hidden-first":
        state[key] = torch.cat([state[key][:, 6:], state[key][:, :6]], 1)
    save_as_the_course_does(tmp_path / "model.bin", model, state, zipped)
    command = ["import", tmp_path / "model.bin", "--order", order, "--out", tmp_path / "out"]
    shutil.copytree(CHECKPOINTS / "nmt", tmp_path / "out")
    nmt(*command, "--overwrite")
    assert not list((tmp_path / "out").glob("training*"))
    imported = NMT.load(tmp_path / "out")
    assert_close(imported.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert imported.vocab.to_json() == model.vocab.to_json()
    assert "already holds a model" in nmt(*command, status=1).err
    (tmp_path / "model.bin").write_bytes((tmp_path / "model.bin").read_bytes()[:-300])
    assert "truncated or damaged" in nmt(*command, "--overwrite", status=1).err


@pytest.mark.parametrize("zipped", [True, False])
def test_import_runs_no_code(nmt, tmp_path, zipped):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    torch.save({"args": Touches()}, tmp_path / "model.bin", _use_new_zipfile_serialization=zipped)
    command = ["import", tmp_path / "model.bin", "--order", "hidden-first", "--out", tmp_path / "o"]
    assert "is not the course's model.bin" in nmt(*command, status=1).err
    assert not (tmp_path / "touched").exists()
