"""The CPU kernels' partitions keep 64 threads evenly busy. Nothing is timed."""

import subprocess

import pytest

from tests.support import ROOT


# The baseline's vectors are as wide as NEON's.
@pytest.mark.toolchain
@pytest.mark.parametrize("flags", [[], ["-march=native"]], ids=["baseline", "native"])
def test_balance(tmp_path, flags):
    program, source = tmp_path / "partitions", ROOT / "tests/rnn/partitions.cpp"
    command = ["g++", "-std=c++20", *flags, f"-I{ROOT / 'csrc'}", source, "-o", program]
    subprocess.run(command, check=True)
    lines = subprocess.run(program, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(lines) == 21
    for line in lines:
        threads, balance = line.split(": ")[1].split()
        # One sequence of 512 units has only 32 of the widest vectors to share.
        assert int(threads) >= (32 if "one sequence" in line else 56), line
        assert float(balance) >= 0.8, line
