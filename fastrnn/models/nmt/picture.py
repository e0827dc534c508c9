"""A translation's attention, as a picture.

Its metadata holds a checksum of the file, taken with zeros in that place. That shows a picture to
be ours and unedited, and only such a one is replaced.
"""

import io
import re
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path

from fastrnn.models.extras import require
from fastrnn.models.files import InputError, PathLike
from fastrnn.models.nmt.model import NMT
from fastrnn.models.output import checksum, require_replaceable, write_file
from fastrnn.models.vocab import END, MARKERS

MAX_TOKENS = 200
_INCHES_A_TOKEN, _LABEL_CHARACTERS = 0.28, 40
_SUFFIXES = (".png", ".svg", ".pdf")
_UNSIGNED, _MOST_BYTES = "0" * len(checksum(b"")), 2**27
_NOT_DRAWABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ufffe\uffff]")


def check_picture(path: PathLike) -> None:
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path}: a picture's name must end in one of {', '.join(_SUFFIXES)}")
    require_replaceable(Path(path), _is_signed)
    require("matplotlib")


def draw_attention(
    model: NMT, source: Sequence[str], target: Sequence[str], path: PathLike
) -> bool:
    """Write a grid with a row for each target token. The suffix of `path` chooses the format.

    Returns whether every character is legible. An SVG leaves the choice of fonts to its viewer.
    """
    check_picture(path)
    if max(len(source), len(target)) > MAX_TOKENS:
        raise InputError(f"a picture of attention has room for {MAX_TOKENS} tokens a side")
    weights = model.attention(source, target).float().numpy(force=True)
    size = [max(len(tokens) + 1, 4) * _INCHES_A_TOKEN for tokens in (source, target)]
    figure = require("matplotlib.figure").Figure(figsize=size)
    axes = figure.add_axes((0, 0, 1, 1))
    image = axes.imshow(weights, cmap="Blues", vmin=0, vmax=1)
    axes.xaxis.tick_top()
    for axis, tokens, turn in ((axes.xaxis, source, 90), (axes.yaxis, [*target, MARKERS[END]], 0)):
        labels = [_NOT_DRAWABLE.sub("\ufffd", token[:_LABEL_CHARACTERS]) for token in tokens]
        axis.set_ticks(range(len(labels)), labels, rotation=turn, parse_math=False, usetex=False)
    figure.colorbar(image, axes.inset_axes((1.04, 0, 0.2 / size[0], 1)), label="attention weight")
    drawn, suffix = io.BytesIO(), Path(path).suffix.lower()
    metadata = {"Software" if suffix == ".png" else "Creator": f"fastrnn {_UNSIGNED}"}
    with (
        require("matplotlib").rc_context({"svg.fonttype": "none"}),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        figure.savefig(drawn, format=suffix[1:], dpi=120, bbox_inches="tight", metadata=metadata)
    content = drawn.getvalue()
    write_file(Path(path), _restamp(content, _UNSIGNED, checksum(content)), _is_signed)
    boxes = any(str(warning.message).startswith("Glyph") for warning in caught)
    return not boxes or suffix == ".svg"


def _restamp(content: bytes, old: str, new: str) -> bytes:
    def stamp(digits: str) -> bytes:
        text = f"fastrnn {digits}".encode()
        if content.startswith(b"\x89PNG"):  # Each chunk ends with its CRC.
            return text + zlib.crc32(b"tEXtSoftware\0" + text).to_bytes(4)
        return text

    return content.replace(stamp(old), stamp(new), 1)


def _is_signed(path: Path) -> bool:
    content = path.read_bytes() if path.stat().st_size <= _MOST_BYTES else b""
    found = re.search(rb"fastrnn ([0-9a-f]{%d})" % len(_UNSIGNED), content)
    digits = found[1].decode() if found else _UNSIGNED
    return checksum(_restamp(content, digits, _UNSIGNED)) == digits
