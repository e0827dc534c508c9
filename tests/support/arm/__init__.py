"""The CPU kernels, cross-compiled for 64-bit Arm and run under qemu, in the place of an extension.

A call is a line with the kernel's name, the number of arguments, a size in bytes, and each
argument's name and value; then that many bytes, which hold the tensors' storages. A value is
`i INTEGER`, `f FLOAT`, `p OFFSET` or `l COUNT VALUE...`. The reply is a line with the result, and
the bytes again.
"""

import ctypes
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import torch

from fastrnn._comparison import tensors_in
from tests.support import ROOT

HERE = Path(__file__).parent
FOLDER = ROOT / "build" / "arm"
COMPILER = ["aarch64-linux-gnu-g++", "-std=c++20", "-O3", "-Wall", "-Werror", "-fopenmp"]
COMPILER += ["-ffp-contract=fast", "-fno-math-errno", f"-I{ROOT / 'csrc'}"]


def _compile(source):
    target = FOLDER / f"{source.parent.name}-{source.stem}.o"
    subprocess.run([*COMPILER, "-c", source, "-o", target], check=True)
    return target


@cache
def _server():
    FOLDER.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        objects = pool.map(_compile, [HERE / "server.cpp", *ROOT.glob("csrc/cpu/*/*.cpp")])
    subprocess.run([*COMPILER, *objects, "-o", FOLDER / "server"], check=True)
    command = ["qemu-aarch64-static", "-L", "/usr/aarch64-linux-gnu", FOLDER / "server"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _call(name, params):
    storages = (tensor.untyped_storage() for tensor in tensors_in(params))
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    places, memory = {}, bytearray()
    for address, size in sizes.items():
        places[address] = len(memory)
        memory += ctypes.string_at(address, size) + bytes(-size % 64)

    def text(value):
        if isinstance(value, torch.Tensor):
            base = value.untyped_storage().data_ptr()
            return f"p {places[base] + value.data_ptr() - base}" if value.data_ptr() else "i 0"
        if isinstance(value, (list, tuple)):
            return " ".join([f"l {len(value)}", *map(text, value)])
        return f"f {value}" if isinstance(value, float) else f"i {int(value or 0)}"

    server = _server()
    arguments = " ".join(f"{key} {text(value)}" for key, value in params.items())
    server.stdin.write(f"{name} {len(params)} {len(memory)} {arguments}\n".encode() + memory)
    server.stdin.flush()
    result, memory = server.stdout.readline(), server.stdout.read(len(memory))
    if result == b"refused\n":
        raise IndexError("fastrnn: an offset, length or index is out of range")
    for address, size in sizes.items():
        ctypes.memmove(address, memory[places[address] : places[address] + size], size)
    return int(result)


class ArmExtension:
    def __getattr__(self, name):
        return lambda params: _call(name, params)
