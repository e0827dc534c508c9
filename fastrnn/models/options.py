"""Dataclasses of checked settings. Each field becomes an option of a command."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from fastrnn.models.files import InputError

# The version of the rules by which training reads text. A run keeps those that it began with.
# Under 1, subwords applied NFKC, a decomposed word was not found by its composed spelling, and an
# answer had 30 words in any script.
TEXT_RULES = 2


def rules_entry(text_rules: int) -> dict[str, int]:
    """What a stored record says of its text rules. Those of version 1 say nothing."""
    return {"text_rules": text_rules} if text_rules > 1 else {}


def rules_in(record: Mapping[str, Any]) -> int:
    if (text_rules := record.get("text_rules", 1)) not in range(1, TEXT_RULES + 1):
        raise InputError(f"its text rules, {text_rules}, are not known here; upgrade fastrnn")
    return text_rules


def option(default: Any, help: str, low: float = 0, high: float = math.inf) -> Any:
    """A field that holds a number from `low` to `high`, or a switch, which may be left at None."""
    return field(default=default, metadata={"help": help, "low": low, "high": high})


@dataclass(frozen=True)
class Options:
    def __post_init__(self) -> None:
        for entry in fields(self):
            value, low, high = (
                getattr(self, entry.name),
                entry.metadata["low"],
                entry.metadata["high"],
            )
            if value is None and entry.default is None:
                continue
            if not (low <= value <= high and math.isfinite(value)):
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise InputError(f"{entry.name} must be {allowed}, got {value}")


@dataclass(frozen=True)
class Settings(Options):
    """How the trainer trains."""

    epochs: int = option(10, "most passes over the training data", 1)
    batch_size: int = option(32, "examples an update, over all processes", 1)
    bucket: int = option(16, "batches whose examples are sorted by length together; 1 for none", 1)
    learning_rate: float = option(1e-3, "AdamW's learning rate")
    weight_decay: float = option(0.0, "AdamW's weight decay")
    clip: float = option(5.0, "largest norm of the gradient of the loss per example", 1e-9)
    decay: float = option(0.5, "factor on the learning rate when validation fails to improve", 0, 1)
    cooldown: float = option(
        0.0, "last share of the epochs, over which the learning rate falls linearly to 0", 0, 1
    )
    average: float = option(
        0.0, "decay per update of the average of the weights that is validated and saved", 0, 1
    )
    patience: int = option(5, "stop after this many validations in a row without improvement", 1)
    validate_every: int = option(
        2000, "validate and save this often within an epoch, in updates", 1
    )
    mixed_precision: bool | None = option(
        None, "use bfloat16 autocast (default: where it is faster; a resumed run keeps its own)"
    )
    seed: int = option(0, "seed of the initial weights, the batches and dropout", 0, 2**32 - 1)
