"""Reading what `torch.save` wrote before torch 1.6, which torch's safe loader refuses.

Such a file is five pickles: a magic number, a version, the machine's description, the content, and
the keys of its storages. Each storage follows, as an 8-byte count of elements and their bytes.
"""

import os
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from io import BufferedReader
from typing import Any

import torch
from torch import Tensor

_MAGIC_NUMBER, _VERSION = 0x1950A86A20F9469CFC6C, 1001


def _view(storage: Tensor, offset: int, shape: Any, strides: Any, *_: Any) -> Tensor:
    return storage.as_strided(shape, strides, offset)  # This checks the bounds.


_TENSOR_NAMES = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
}


class _Unpickler(pickle.Unpickler):
    """Finds only the `allowed` names, and imports nothing. Storages come out unfilled, on CPU."""

    def __init__(self, file: BufferedReader, allowed: Mapping[str, Any]) -> None:
        super().__init__(file)
        self.allowed = allowed
        self.storages: dict[str, Tensor] = {}
        self.room = os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        if (found := self.allowed.get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed")
        return found

    def persistent_load(self, saved: Any) -> Tensor:
        kind, dtype, key, _device, count, view = saved
        if kind != "storage" or view is not None:
            raise pickle.UnpicklingError("only whole storages are allowed")
        if key not in self.storages:
            self.room -= count * dtype.itemsize
            if self.room < 0:
                raise EOFError("the storages are larger than the file")
            self.storages[key] = torch.empty(count, dtype=dtype, device="cpu")
        return self.storages[key]


def load_old_format(file: BufferedReader, classes: Mapping[str, type]) -> Any:
    """The content. It may hold plain data, floating-point tensors, and `classes` by their names."""
    magic_number, version, _machine = (_Unpickler(file, {}).load() for _ in range(3))
    if (magic_number, version) != (_MAGIC_NUMBER, _VERSION):
        raise pickle.UnpicklingError("torch.save did not write this")
    unpickler = _Unpickler(file, {**_TENSOR_NAMES, **classes})
    content, keys = unpickler.load(), _Unpickler(file, {}).load()
    if sorted(keys) != sorted(unpickler.storages):
        raise ValueError("the storages are not those that the tensors name")
    for key in keys:
        storage, count = unpickler.storages[key], int.from_bytes(file.read(8), "little")
        filled = file.readinto(storage.view(torch.uint8).numpy().data)
        if count != len(storage) or filled != storage.nbytes:
            raise EOFError(f"storage {key} is not whole")
    return content
