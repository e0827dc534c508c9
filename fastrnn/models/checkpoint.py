"""Checkpoints: a JSON record, `NAME.json`, and the safetensors file that it names.

The tensors' file is named after its checksum and written first. Replacing the record then commits
both at once, so that a crash or a full disk leaves the previous checkpoint whole. The record holds
a checksum of its own values.

Only a record of our format, and a tensors' file that matches its name, is ever replaced or removed.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from fastrnn.models.extras import require
from fastrnn.models.files import InputError, PathLike, blaming, read_json
from fastrnn.models.output import checksum, is_ours, require_replaceable, write_file
from fastrnn.modules.packed import Frozen

FORMAT = "fastrnn"
FORMAT_VERSION = 1
MODEL, TRAINING = "model", "training"
# Each of these is checked on its own, for a better message.
_OUTSIDE_CHECKSUM = ("format", "format_version", "tensors", "kind")


def write(
    folder: PathLike, name: str, record: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    require_writable(folder, name)
    content = require("safetensors.torch").save(
        {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    )
    tensor_path = Path(folder, _tensor_file(name, content))
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "tensors": tensor_path.name}
    text = json.dumps({**header, "checksum": _record_checksum(record), **record}, indent=1)
    tensor_path.parent.mkdir(parents=True, exist_ok=True)
    write_file(tensor_path, content, _matches_its_name, series=name)
    write_file(record_path(folder, name), text.encode(), _is_record, series=name)
    _remove_tensors(folder, name, but=tensor_path)


def require_writable(folder: PathLike, name: str) -> None:
    """Refuse a folder in which something else has the record's name."""
    require_replaceable(record_path(folder, name), _is_record)


def remove(folder: PathLike, name: str) -> None:
    require_writable(folder, name)
    record_path(folder, name).unlink(missing_ok=True)
    _remove_tensors(folder, name)


def read(folder: PathLike, name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A record and its tensors. While another process saves, they are the old ones or the new."""
    path = record_path(folder, name)
    while True:
        version, record = _version(path), read_record(folder, name)
        tensor_path = Path(folder, Path(str(record.get("tensors"))).name)
        with suppress(FileNotFoundError):
            if tensor_path.is_file():
                content = tensor_path.read_bytes()
                break
        if _version(path) == version:
            raise InputError(f"{tensor_path}, which {path.name} names, is missing")
    if tensor_path.name != _tensor_file(name, content):
        raise InputError(f"{tensor_path} is truncated or damaged: its checksum is not its name's")
    return record, require("safetensors.torch").load(content)


def read_record(folder: PathLike, name: str) -> dict[str, Any]:
    path = record_path(folder, name)
    if not path.is_file():
        if not Path(folder).is_dir():
            raise InputError(f"{folder} is not a folder; give the one that training wrote")
        if is_ours(record_path(folder, TRAINING), _is_record):
            raise InputError(f"{folder} has no {path.name} yet: a run saves one when it validates")
        raise InputError(f"{folder} is not a checkpoint folder: it has no {path.name}")
    record = read_json(path)
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise InputError(f"{path} was not written by fastrnn")
    if (version := record.get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this fastrnn reads version "
            f"{FORMAT_VERSION}; upgrade fastrnn"
        )
    stated = record.pop("checksum", None)
    if stated is not None and stated != _record_checksum(record):
        raise InputError(
            f"{path} is damaged: it does not match its checksum. If you edited it on purpose, "
            'remove its "checksum"'
        )
    return record


def why_not_saved(model: "Saveable", folder: PathLike) -> str | None:
    """None if `folder` holds whole weights for a model of this description."""
    try:
        record, _ = read(folder, MODEL)
    except InputError as error:
        there = record_path(folder, MODEL).exists()
        return str(error) if there else f"{record_path(folder, MODEL)} is missing"
    same = _json_checksum(record.get("description")) == _json_checksum(model.describe())
    return None if same else f"{record_path(folder, MODEL)} holds another model"


def record_path(folder: PathLike, name: str) -> Path:
    return Path(folder, f"{name}.json")


def distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with a tied parameter under its first name alone."""
    state = model.state_dict(keep_vars=True)
    first_name = {id(tensor): key for key, tensor in reversed(state.items())}
    return {key: tensor for key, tensor in state.items() if first_name[id(tensor)] == key}


@torch.no_grad()
def copy_tensors(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor]) -> None:
    """Copy each source into the target of its name. Names and shapes must all agree."""
    for key in sorted({*targets, *sources}):
        found, wanted = (
            list(side[key].shape) if key in side else "none" for side in (sources, targets)
        )
        if found != wanted:
            raise InputError(f"tensor {key} has shape {found}, but the model needs {wanted}")
    for key, target in targets.items():
        target.copy_(sources[key])


class Saveable(nn.Module):
    """A model that a checkpoint folder can hold. Subclasses set `kind` and describe themselves."""

    kind: ClassVar[str]

    def describe(self) -> dict[str, Any]:
        """As JSON, all that `from_description` needs: sizes, options and vocabularies."""
        raise NotImplementedError

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> Self:
        """A model of that shape, whose tensors are yet to be filled."""
        raise NotImplementedError

    def save(self, folder: PathLike) -> None:
        """Write the model into `folder`, atomically replacing any that fastrnn saved there."""
        if any(isinstance(module, Frozen) for module in self.modules()):
            raise TypeError(
                "a checkpoint holds ordinary weights; save the model before freezing it"
            )
        record = {"kind": self.kind, "description": self.describe()}
        write(folder, MODEL, record, distinct_tensors(self))

    @classmethod
    def load(cls, folder: PathLike, device: Any = "cpu") -> Self:
        """The model in `folder`, in evaluation mode. No code from the folder is run."""
        record, tensors = read(folder, MODEL)
        if record.get("kind") != cls.kind:
            raise InputError(f"{folder} holds a model of kind {record.get('kind')}, not {cls.kind}")
        with blaming(f"{record_path(folder, MODEL)} is damaged"):
            with torch.random.fork_rng(devices=[]):
                model = cls.from_description(record["description"])
            copy_tensors(distinct_tensors(model), tensors)
        return model.to(device).eval()


def _tensor_file(name: str, content: bytes) -> str:
    return f"{name}-{checksum(content)}.safetensors"


def _record_checksum(record: Mapping[str, Any]) -> str:
    return _json_checksum({k: v for k, v in record.items() if k not in _OUTSIDE_CHECKSUM})


def _json_checksum(value: Any) -> str:
    """The same however the JSON is laid out, ordered or escaped, and whether 1.0 is written 1."""
    plain = json.loads(json.dumps(value), parse_int=float)
    return checksum(json.dumps(plain, sort_keys=True).encode())


def _version(path: Path) -> tuple[int, int] | None:
    """Changes whenever the file is replaced."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns
    return None


def _is_record(path: Path) -> bool:
    match read_json(path):
        case {"format": marker, "format_version": int(), "tensors": str()}:
            return marker == FORMAT
    return False


def _matches_its_name(path: Path) -> bool:
    return path.name == _tensor_file(path.name.rpartition("-")[0], path.read_bytes())


def _remove_tensors(folder: PathLike, name: str, but: Path | None = None) -> None:
    for path in Path(folder).glob(f"{name}-{'[0-9a-f]' * len(checksum(b''))}.safetensors"):
        if path != but and is_ours(path, _matches_its_name):
            path.unlink()
