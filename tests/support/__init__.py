"""What the tests share: cases, the emulator, stored files and golden values."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHECKPOINTS = ROOT / "tests/support/checkpoints"
# Data sets that cannot be shipped. The tests that read them skip when they are absent.
DATA = Path(os.environ.get("FASTRNN_TEST_DATA", ROOT.parent / "shared/data"))
# `make release` sets this, for the slow variants of tests that `make test` samples.
THOROUGH = bool(os.environ.get("FASTRNN_TEST_THOROUGH"))
