"""No command, and no `save`, replaces or removes a file that it cannot show to be fastrnn's."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

from fastrnn.cli import main
from fastrnn.models import NMT, InputError, Vocab, checkpoint
from tests.support import CHECKPOINTS, toy_task
from tests.support.readers import QUESTIONS, write_squad
from tests.support.toy_task import Toy
from tests.support.translators import save_as_the_course_does

STORED = CHECKPOINTS / "nmt"
CORPUS = "--source text --target text --dev-source text --dev-target text"
COMMANDS = {
    "gnr train": "gnr train --train {file} --dev {file}",
    "gnr example": "gnr example",
    "nmt train": f"nmt train {CORPUS}",
    "nmt example": "nmt example",
    "nmt import": "nmt import model.bin --order attention-first",
}


def contents(folder):
    """Each entry's link target or bytes; for a folder or a pipe, its mode."""
    return {
        path.name: path.readlink()
        if path.is_symlink()
        else (path.read_bytes() if path.is_file() else path.stat().st_mode)
        for path in folder.iterdir()
    }


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    """Runs a command in `tmp_path`. It must name the file in one line and change nothing."""
    monkeypatch.chdir(tmp_path)

    def call(command, name):
        before = contents(tmp_path)
        capsys.readouterr()
        assert main(command.split()) == 1
        printed = capsys.readouterr()
        assert printed.err.startswith(f"fastrnn: error: {name} ") and not printed.out
        assert "not replaced" in printed.err and printed.err.count("\n") == 1
        assert contents(tmp_path) == before

    return call


@pytest.mark.parametrize("name", ["training.json", "model.json"])
@pytest.mark.parametrize("command", COMMANDS)
def test_data_under_a_records_name_is_kept(refused, tmp_path, command, name):
    write_squad(tmp_path / name, QUESTIONS)
    (tmp_path / "text").write_text("a b\n" * 4)
    model = NMT.load(STORED)
    save_as_the_course_does(tmp_path / "model.bin", model, model.state_dict(), zipped=True)
    for option in ["", "--overwrite", *["--resume"] * command.endswith("train")]:
        refused(f"{COMMANDS[command].format(file=name)} --out . {option}", name)


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.touch(),
        lambda path: path.write_bytes(b"\xff\x00"),
        lambda path: path.write_text('["format", "fastrnn"]'),
        lambda path: path.write_text('{"format": "fastrnn", "layers": 2}'),
        lambda path: path.write_text('{"format": "tfjs", "format_version": 1, "tensors": "a"}'),
        lambda path: path.symlink_to(STORED / "model.json"),
        lambda path: path.symlink_to("nowhere"),
        Path.mkdir,
        os.mkfifo,
    ],
    ids=["empty", "binary", "list", "notes", "other", "link", "dangling", "folder", "pipe"],
)
def test_save_replaces_only_a_record(tmp_path, make):
    make(tmp_path / "model.json")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"model\.json .*not replaced"):
        Toy(0.1).save(tmp_path)
    with pytest.raises(InputError, match=r"model\.json .*not replaced"):
        checkpoint.remove(tmp_path, "model")
    assert contents(tmp_path) == before


def test_a_record_that_was_resaved_is_still_ours(tmp_path):
    toy_task.run(tmp_path, epochs=1)
    for path in tmp_path.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True), "utf-8-sig")
    assert toy_task.run(tmp_path, epochs=2, resume=True).updates == 14


def test_a_run_leaves_files_that_are_named_like_its_own(tmp_path):
    digits = "0123456789abcdef"
    for name in ("model", "training"):
        for pattern in (f"{{}}-{digits}.safetensors", ".{}.partial", "{}.json.partial"):
            (tmp_path / pattern.format(name)).write_text("mine")
    for name in (".lock", f".fastrnn-{digits}-{digits}.partial"):
        (tmp_path / name).write_text("mine")
    (stored,) = STORED.glob("model-*.safetensors")
    (tmp_path / stored.name).symlink_to(stored)
    before = contents(tmp_path)
    for _ in range(2):
        toy_task.run(tmp_path, overwrite=True)
    assert len(contents(tmp_path)) == len(before) + 4
    for name in ("model", "training"):
        checkpoint.remove(tmp_path, name)
    assert contents(tmp_path) == before


def test_another_file_under_the_tensors_name_is_kept(tmp_path):
    model = Toy(0.1)
    model.save(tmp_path)
    (path,) = tmp_path.glob("*.safetensors")
    path.write_text("mine")
    with pytest.raises(InputError, match=f"{path.name} was not written by fastrnn"):
        model.save(tmp_path)
    assert path.read_text() == "mine"


def test_a_file_that_appears_during_a_run_is_kept(tmp_path):
    class Task(toy_task.ToyTask):
        def validate(self):
            (tmp_path / "model.json").write_text("mine")
            return super().validate()

    with pytest.raises(InputError, match=r"model\.json was not written by fastrnn"):
        toy_task.run(tmp_path, Task())
    assert (tmp_path / "model.json").read_text() == "mine"


def test_the_lock_follows_no_link(refused, tmp_path):
    (tmp_path / ".lock").symlink_to("nowhere")
    refused("nmt example --out .", ".lock")


def test_the_partial_file_of_a_killed_save_is_cleared(tmp_path):
    with patch.object(Path, "replace"), patch.object(Path, "unlink"):
        Toy(0.1).save(tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} == {".partial"}
    Toy(0.2).save(tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_picture_replaces_only_an_unedited_one_of_ours(refused, tmp_path, suffix):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    shutil.copytree(STORED, tmp_path / "run")
    path, drawn = tmp_path / f"a.{suffix}", []
    command = f"nmt translate run --input text --attention {path.name}"
    for text in ("zwei", "drei hundert"):
        (tmp_path / "text").write_text(text)
        assert main(command.split()) == 0
        drawn.append(path.read_bytes())
    assert drawn[0] != drawn[1]
    if suffix == "png":
        pytest.importorskip("PIL.Image").open(path).verify()  # Every chunk's CRC.

    path.rename("ours")
    path.symlink_to("ours")
    refused(command, path.name)
    path.unlink()
    path.write_bytes(drawn[1] + b"\n")
    refused(command, path.name)
    figure.savefig(path)
    refused(command, path.name)
    path.write_text("zwei")
    refused(command.replace("text", path.name), path.name)


@pytest.mark.parametrize("name", ["vocab.json", "vocab.json.gz"])
def test_a_vocabulary_replaces_only_a_vocabulary(tmp_path, name):
    path = tmp_path / name
    for word in ("a", "b"):
        vocab = Vocab.build([[word]], [["x"]], freq_cutoff=1)
        vocab.save(path)
        assert Vocab.load(path).to_json() == vocab.to_json()
    for text in ("mine", json.dumps(vocab.to_json() | {"notes": "mine"})):
        path.write_text(text)
        with pytest.raises(InputError, match="not replaced"):
            vocab.save(path)
        assert path.read_text() == text
