import json
import pickle
import resource
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from fastrnn.models import NMT, InputError, checkpoint
from fastrnn.models.extras import MissingExtra
from tests.support import CHECKPOINTS
from tests.support.toy_task import Toy


@pytest.fixture
def saved(tmp_path):
    model = Toy(0.25)
    model.save(tmp_path)
    return model


def test_a_model_comes_back_whole_and_draws_no_random_number(tmp_path, saved):
    before = torch.get_rng_state()
    loaded = Toy.load(tmp_path)
    assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert loaded.describe() == {"dropout": 0.25} and not loaded.training
    assert torch.equal(torch.get_rng_state(), before)


def test_saving_again_removes_its_own_files_alone(tmp_path, saved):
    (tmp_path / "model-mine.safetensors").touch()
    Toy(0.5).save(tmp_path)
    current = json.loads((tmp_path / "model.json").read_text())["tensors"]
    assert {p.name for p in tmp_path.iterdir()} == {"model.json", current, "model-mine.safetensors"}


@pytest.mark.parametrize("room", [0, 100, 2000], ids=["nothing", "tensors", "record"])
def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, saved, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=str(tmp_path)):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
            checkpoint.write(tmp_path, "model", {"long": "x" * 3000}, Toy(0.5).state_dict())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_close(Toy.load(tmp_path).state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "not written by fastrnn"),
        ({"format_version": 2}, "format version 2.*upgrade"),
        ({"kind": "nmt"}, "kind nmt, not toy"),
        ({"tensors": "../elsewhere"}, "is missing"),
        ({"description": {}}, "damaged"),
    ],
)
def test_a_foreign_or_newer_record_is_refused(tmp_path, saved, change, message):
    path = tmp_path / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        Toy.load(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.json", lambda content: content[:40], "not valid JSON"),
        ("*.safetensors", lambda content: content[:-1], "truncated or damaged"),
        ("*.safetensors", lambda content: content[:-4] + b"flip", "truncated or damaged"),
        ("*.safetensors", lambda content: pickle.dumps(print), "truncated or damaged"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, saved, pattern, damage, message):
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        Toy.load(tmp_path)


def test_a_changed_letter_is_refused_unless_the_checksum_goes(tmp_path):
    NMT.load(CHECKPOINTS / "nmt").save(tmp_path)
    path = tmp_path / "model.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record, sort_keys=True, ensure_ascii=False), "utf-8-sig")
    assert "zwei" in NMT.load(tmp_path).vocab.src
    path.write_text(json.dumps(record).replace('"zwei"', '"zwai"'))
    with pytest.raises(InputError, match=r"model\.json is damaged.*checksum"):
        NMT.load(tmp_path)
    del record["checksum"]
    path.write_text(json.dumps(record).replace('"zwei"', '"zwai"'))
    assert "zwai" in NMT.load(tmp_path).vocab.src


@pytest.mark.parametrize("moment", ["read_json", "read_bytes"])
def test_loading_while_another_process_saves(tmp_path, saved, monkeypatch, moment):
    """The save falls between reading the record and reading the tensors that it names."""
    newer, owner = Toy(0.5), checkpoint if moment == "read_json" else Path
    read = getattr(owner, moment)

    def overtaken(path):
        monkeypatch.undo()
        content = read(path) if moment == "read_json" else None
        newer.save(tmp_path)
        return content or read(path)

    monkeypatch.setattr(owner, moment, overtaken)
    loaded = Toy.load(tmp_path)
    assert loaded.describe() == newer.describe()
    assert_close(loaded.state_dict(), newer.state_dict(), rtol=0, atol=0)


def test_tensors_of_another_shape_are_refused(tmp_path):
    model = Toy(0.1)
    model.layers[2] = torch.nn.Linear(16, 2)
    model.save(tmp_path)
    with pytest.raises(InputError, match=r"layers.2.bias has shape \[2\].*needs \[1\]"):
        Toy.load(tmp_path)


def test_a_missing_package_names_the_extra(tmp_path, saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    with pytest.raises(MissingExtra, match=r"safetensors.*\[models\]"):
        Toy.load(tmp_path)
