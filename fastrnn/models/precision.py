"""Whether a training run is under bfloat16 autocast."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch

from fastrnn._backend import cpu_multiplies_bfloat16
from fastrnn.models.files import InputError


class Precision(NamedTuple):
    """A run's record stores both, and never changes them."""

    autocast: bool
    asked: bool | None  # The `mixed_precision` with which it began.

    @classmethod
    def of_new_run(cls, asked: bool | None, device: torch.device, gains_on_cpu: bool) -> Self:
        """`gains_on_cpu`: whether bfloat16 instructions speed this model up, at equal quality."""
        if device.type != "cpu":
            return cls(asked is not False and _gpu_has_bfloat16(device), asked)
        return cls(gains_on_cpu and cpu_multiplies_bfloat16() if asked is None else asked, asked)

    @classmethod
    def of_resumed_run(
        cls, asked: bool | None, device: torch.device, record: Mapping[str, Any]
    ) -> Self:
        if "precision" in record:
            began = cls(**record["precision"])
        else:  # 0.1.0 stored only the option, which did nothing on CPU.
            option = record["identity"]["mixed_precision"]
            began = cls(option and _gpu_has_bfloat16(device), option)
        if asked not in (None, *began):
            raise InputError(
                f"it began {'with' if began.autocast else 'without'} mixed_precision; leave that "
                "option out"
            )
        return began


def _gpu_has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
