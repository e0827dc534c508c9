"""Writing files: atomically, and never over one that fastrnn cannot show to be its own."""

import hashlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path

from fastrnn.models.files import InputError

# Tells, from a regular file's content, that fastrnn wrote it.
type Proof = Callable[[Path], bool]


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def is_ours(path: Path, proof: Proof) -> bool:
    """fastrnn writes only regular files, so a link is never its own, wherever it leads."""
    try:
        return path.is_file() and not path.is_symlink() and proof(path)
    except (InputError, OSError):
        return False


def require_replaceable(path: Path, proof: Proof) -> None:
    if os.path.lexists(path) and not is_ours(path, proof):
        cause = "is a link" if path.is_symlink() else "was not written by fastrnn, or was changed"
        raise InputError(f"{path} {cause}, so it is not replaced; move it, or write elsewhere")


def write_file(path: Path, content: bytes, proof: Proof, series: str | None = None) -> None:
    """Write a partial file and rename it, so that a crash or a full disk leaves `path` as it was.

    It removes the partial files that killed writes of the same `series` left in that folder. The
    series is the file's name unless it is given.
    """
    require_replaceable(path, proof)
    series = series or path.name
    partial = path.with_name(_partial_name(series, secrets.token_hex(8)))
    try:
        for old in path.parent.glob(".fastrnn-*-*.partial"):
            if is_ours(old, lambda old: old.name == _partial_name(series, old.name.split("-")[1])):
                old.unlink(missing_ok=True)
        with open(partial, "xb") as file:
            try:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _partial_name(series: str, token: str) -> str:
    """A partial file's content proves nothing, so its name carries a checksum of itself."""
    return f".fastrnn-{token}-{checksum(os.fsencode(series + token))}.partial"
