"""The native build: the ops, a library of CPU kernels per instruction set, and one for CUDA.

No source includes a torch header, and only the ops use Python, through its limited API. So the
build needs no torch, and outlives upgrades of both.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import ninja
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
EXPORTS = "csrc/common/library.cpp"
# Free-threaded Python has no such API.
LIMITED_API = not sysconfig.get_config_var("Py_GIL_DISABLED")
COMMON_FLAGS = ["-std=c++20", "-O3", f"-I{ROOT / 'csrc'}"]
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-Wall"]
CPU_FLAGS = ["-fopenmp", "-ffp-contract=fast", "-fno-math-errno"]

# Separate libraries, so that the linker cannot hand AVX code to an older processor.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    AVX2 = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx2"] = AVX2
    INSTRUCTION_SETS["avx512"] = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
if only := os.environ.get("FASTRNN_INSTRUCTION_SET"):
    if only not in INSTRUCTION_SETS:
        sys.exit(f"FASTRNN_INSTRUCTION_SET: expected {' or '.join(INSTRUCTION_SETS)}, got {only!r}")
    INSTRUCTION_SETS = {only: INSTRUCTION_SETS[only]}


def announce(message: str) -> None:
    """Print a build decision, on the terminal too: pip hides a successful build's output."""
    print(f"fastrnn: {message}", flush=True)
    if not sys.stdout.isatty():
        with suppress(OSError), open("/dev/tty", "w") as terminal:
            print(f"\nfastrnn: {message}", file=terminal)


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def find_nvcc() -> str | None:
    """CUDA_HOME decides when it is set; otherwise PATH, then the toolkit's usual place."""
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=f"{home}/bin")
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def requested_architectures(listing: str) -> list[tuple[int, bool]]:
    """(compute capability, with PTX) for each entry of TORCH_CUDA_ARCH_LIST from 8.0 up."""
    architectures = []
    for entry in listing.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if not match:
            sys.exit(f"TORCH_CUDA_ARCH_LIST: expected entries like 8.0 or 9.0+PTX, got {entry!r}")
        if int(match[1]) >= 8:
            architectures.append((int(match[1] + match[2]), bool(match[3])))
    return architectures


def default_architectures(nvcc: str) -> list[tuple[int, bool]]:
    """sm_80, sm_90 with PTX for newer GPUs, and any GPU in this machine that nvcc knows."""
    gpus: set[int] = set()
    with suppress(OSError, subprocess.CalledProcessError):
        listing = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        gpus = {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", listing)}
    known = {int(code) for code in re.findall(r"sm_(\d+)", output_of(nvcc, "--list-gpu-code"))}
    return [(gpu, gpu == 90) for gpu in sorted({80, 90} | (gpus & known)) if gpu >= 80]


def extension(name: str, pattern: str, flags: list[str]) -> Extension:
    sources = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob(pattern))
    sources += [] if name == "_native" else [EXPORTS]
    return Extension(
        f"fastrnn.{name}", sources, extra_compile_args=flags, py_limited_api=LIMITED_API
    )


def cuda_extension(nvcc: str | None) -> tuple[list[Extension], str]:
    """The CUDA extension if it can be built, and a sentence that says what was decided."""
    skipped = "building the CPU kernels only: "
    if nvcc is None:
        return [], skipped + "nvcc was not found (put it on PATH or set CUDA_HOME)"
    release = re.search(r"release (\d+)", output_of(nvcc, "--version"))
    if release and int(release[1]) < 12:
        return [], skipped + f"{nvcc} is older than CUDA 12"
    listing = os.environ.get("TORCH_CUDA_ARCH_LIST")
    architectures = requested_architectures(listing) if listing else default_architectures(nvcc)
    if not architectures:
        return [], skipped + "TORCH_CUDA_ARCH_LIST names no GPU of capability 8.0 or more"
    flags = [
        f"-gencode=arch=compute_{gpu},code={kind}_{gpu}"
        for gpu, ptx in architectures
        for kind in (["sm", "compute"] if ptx else ["sm"])
    ]
    gpus = ", ".join(f"sm_{gpu}{'+PTX' * ptx}" for gpu, ptx in architectures)
    return [
        extension("_cuda", "csrc/cuda/*/*.cu", flags)
    ], f"building the CPU kernels, and the CUDA kernels for {gpus}"


NVCC = find_nvcc()
CUDA_EXTENSIONS, DECISION = cuda_extension(NVCC)
CPU_EXTENSIONS = [
    extension(f"_cpu_{name}", "csrc/cpu/*/*.cpp", flags) for name, flags in INSTRUCTION_SETS.items()
]
PYTHON_FLAGS = [
    f"-I{sysconfig.get_path('include')}",
    *["-DPy_LIMITED_API=0x030c0000"] * LIMITED_API,
]
OPS = extension("_native", "csrc/torch/**/*.cpp", ["-O2", *PYTHON_FLAGS])


class NinjaBuild(build_ext):
    """Compiles all extensions in one parallel, incremental ninja run."""

    def build_extensions(self) -> None:
        announce(DECISION)
        folder = ROOT / "build" / sysconfig.get_config_var("SOABI")
        folder.mkdir(parents=True, exist_ok=True)
        with open(folder / "build.ninja", "w") as file:
            writer = ninja.Writer(file)
            writer.rule("compile", "$run -MD -MF $out.d -c $in -o $out", depfile="$out.d")
            writer.rule("link", "$run -shared $in -o $out")
            for extension in self.extensions:
                self.describe(writer, extension)
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        subprocess.run([Path(ninja.BIN_DIR, "ninja"), "--quiet", "-C", folder, *jobs], check=True)
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            # Python would prefer a library that an earlier release built for this Python alone.
            stem = target.name.partition(".")[0]
            for earlier in target.parent.glob(f"{stem}.*.so"):
                earlier.unlink()
            shutil.copy(folder / f"{extension.name}.so", target)

    def describe(self, writer: ninja.Writer, extension: Extension) -> None:
        """Write the ninja statements of one extension."""
        cxx = shlex.split(os.environ.get("CXX", "c++"))
        host = [*cxx, *COMMON_FLAGS, *HOST_FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]
        link_flags = shlex.split(os.environ.get("LDFLAGS", ""))
        if extension in CUDA_EXTENSIONS:
            linker = [str(NVCC), "--cudart=static", *extension.extra_compile_args]
            compiler = [*linker, *COMMON_FLAGS, f"-Xcompiler={','.join(HOST_FLAGS)}"]
        elif extension is OPS:
            linker, compiler = [*cxx, *link_flags], [*host, *extension.extra_compile_args]
        else:
            linker = [*cxx, "-fopenmp", *link_flags]
            compiler = [*host, *CPU_FLAGS, *extension.extra_compile_args]

        def build(rule: str, target: str, inputs: list[str], command: list[str]) -> str:
            writer.build(target, rule, inputs, variables={"run": ninja.escape(shlex.join(command))})
            return target

        objects = [
            build(
                "compile",
                f"{extension.name}/{source}.o",
                [str(ROOT / source)],
                host if source == EXPORTS else compiler,
            )
            for source in extension.sources
        ]
        build("link", f"{extension.name}.so", objects, linker)


setup(
    ext_modules=[*CUDA_EXTENSIONS, *CPU_EXTENSIONS, OPS],
    options={"bdist_wheel": {"py_limited_api": "cp312"}} if LIMITED_API else {},
    cmdclass={"build_ext": NinjaBuild},
    # An offline build uses whichever setuptools is there. One before 77 would refuse a licence
    # expression in pyproject.toml. Here it reads the first argument, and later ones the second.
    license="Apache-2.0",
    license_expression="Apache-2.0",
)
