"""Builds the CUDA sources for the host, incrementally, into build/."""

import fcntl
import os
import shlex
import subprocess
from functools import cache
from pathlib import Path

import ninja

from fastrnn._backend import Kernels
from tests.support import ROOT

HERE = Path(__file__).parent
FOLDER = ROOT / "build" / "emulator"
LIBRARY = FOLDER / "_emulated.so"

# This folder comes first, so that its cuda/runtime/device.cuh is the one found.
FLAGS = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-Wall", f"-I{HERE}", f"-I{ROOT / 'csrc'}"]
RUNTIME_FLAGS = ["-O3"]
KERNEL_FLAGS = ["-x", "c++", "-O1", "-g1", "-fno-strict-aliasing", "-Wno-unknown-pragmas"]
if "-fsanitize=address" in os.environ.get("CXXFLAGS", ""):
    # It cannot be combined with the hooks of memory.cpp, nor follow a fiber from stack to stack.
    FLAGS.append("--param=asan-stack=0")
else:
    KERNEL_FLAGS += ["-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"]


def describe(writer):
    # The linker keeps an inline function's first copy, and the runtime needs one without hooks.
    sources = {
        **dict.fromkeys(sorted(HERE.glob("*.cpp")), RUNTIME_FLAGS),
        ROOT / "csrc/common/library.cpp": RUNTIME_FLAGS,
        **dict.fromkeys(sorted([*ROOT.glob("csrc/cuda/*/*.cu"), *HERE.glob("*.cu")]), KERNEL_FLAGS),
    }
    compiler = ninja.escape(f"g++ {shlex.join(FLAGS)} {os.environ.get('CXXFLAGS', '')}")
    writer.rule("compile", f"{compiler} $flags -MD -MF $out.d -c $in -o $out", depfile="$out.d")
    writer.rule("link", f"{compiler} -shared $in -o $out")
    objects = {source: f"{source.parent.name}-{source.name}.o" for source in sources}
    for source, flags in sources.items():
        variables = {"flags": ninja.escape(shlex.join(flags))}
        writer.build(objects[source], "compile", str(source), variables=variables)
    writer.build(LIBRARY.name, "link", list(objects.values()))


def compile_library():
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with open(FOLDER / "build.ninja", "w") as file:
            describe(ninja.Writer(file))
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        subprocess.run([Path(ninja.BIN_DIR, "ninja"), "--quiet", "-C", FOLDER, *jobs], check=True)


@cache
def native():
    """The emulated extension, brought up to date on first use."""
    compile_library()
    return Kernels(str(LIBRARY))
