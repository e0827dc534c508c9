"""Every Triton kernel compiles for real GPUs and fits them. Nothing runs.

A file in kernels/ that launches Triton kernels needs a driver of the same name in triton_drivers/.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

MODULES = sorted(
    path.stem
    for path in (ROOT / "kernels").glob("*.py")
    if all(mark in path.read_text() for mark in ("@triton.jit", " launch("))
    and path.stem != "common"
)


@pytest.mark.toolchain
@pytest.mark.parametrize("name", MODULES)
def test_compiles_and_fits(name):
    # Triton chooses between interpreting and compiling when it is imported.
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["TRITON_DEFAULT_FP_FUSION"] = "0"  # The default from Triton 3.10.
    command = [sys.executable, "-m", "tests.support.triton_drivers", name]
    child = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    report = json.loads(child.stdout.splitlines()[-1])
    assert report["compiled"]
    assert report["unreached"] == []
    for binary in report["compiled"]:
        assert binary["shared"] <= binary["shared_limit"], binary
        assert binary["fuses"], binary
        assert binary["asserts"] or not binary["checks_bounds"], binary
