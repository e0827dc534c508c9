"""The reader of files from before torch 1.6."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from fastrnn.models.nmt.old_format import load_old_format


@pytest.fixture
def saved(tmp_path):
    def call(content):
        torch.save(content, tmp_path / "saved", _use_new_zipfile_serialization=False)
        return (tmp_path / "saved").read_bytes()

    return call


@pytest.fixture
def load(tmp_path):
    def call(content):
        (tmp_path / "loaded").write_bytes(content)
        with open(tmp_path / "loaded", "rb") as file:
            return load_old_format(file, {})

    return call


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_views_of_one_storage_from_a_gpu(saved, load, dtype):
    flat = torch.randn(20, dtype=dtype)  # As cuDNN lays out an LSTM's weights.
    content = {"a": flat[2:8].view(2, 3).T, "b": torch.nn.Parameter(flat[8:]), "c": torch.ones(0)}
    on_gpu = saved(content).replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0")
    assert b"cuda:0" in on_gpu
    assert_close(load(on_gpu), content, rtol=0, atol=0)


def test_no_part_may_be_missing(saved, load):
    whole = saved(torch.ones(3))
    for length in range(len(whole)):
        with pytest.raises((EOFError, pickle.UnpicklingError)):
            load(whole[:length])


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        (b"K\x07Nt", b"J\xff\xff\xff\x7fNt", "larger than the file"),
        (b"K\x07\x85", b"K\x08\x85", "out of bounds"),
    ],
    ids=["storage", "view"],
)
def test_sizes_are_not_trusted(saved, load, old, new, error):
    whole = saved(torch.ones(7))
    assert whole.count(old) == 1
    with pytest.raises((EOFError, RuntimeError), match=error):
        load(whole.replace(old, new))


@pytest.mark.parametrize("earlier", range(5))
def test_none_of_the_five_pickles_runs_code(saved, load, tmp_path, earlier):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    whole, start = saved(torch.ones(3)), 0
    for _ in range(earlier):
        *_, (_, _, stop) = pickletools.genops(whole[start:])
        start += stop + 1
    with pytest.raises(pickle.UnpicklingError, match="is not allowed"):
        load(whole[:start] + pickle.dumps(Touches()))
    assert not (tmp_path / "touched").exists()
