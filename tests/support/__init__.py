"""What the tests share: cases, the emulator, stored files and golden values."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
CHECKPOINTS = ROOT / "tests/support/checkpoints"
