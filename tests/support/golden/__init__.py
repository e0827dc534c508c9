"""Values computed by code that this project did not write.

tensor_core_layouts.json is NVIDIA CuTe's traits (CUTLASS 4.2), evaluated on the host.
nmt_model.json comes from a public solution of CS224n's assignment 4 (Luvata/CS224N-2019). The other
files come from the PaddlePaddle v2 engine (commit 494c262a), on CPU in float32; their `grad_*`
fields are the gradients of `sum(out * grad_out)`.
"""

import json
from pathlib import Path

import pytest
import torch

from fastrnn import Ragged


def load(name):
    return json.loads(Path(__file__).with_name(f"{name}.json").read_text())


def golden_cases(name):
    """Parametrizes a test's `case` over a file."""
    return pytest.mark.parametrize("case", load(name)["cases"], ids=lambda case: case["name"])


def assert_golden(actual, expected):
    expected = torch.tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.detach().cpu(), expected, rtol=2e-5, atol=2e-5)


def golden_ragged(fields, name, device):
    """A case's values as a `Ragged` that needs gradients, nested if the case has groups."""
    rows = Ragged(torch.tensor(fields[name], device=device).requires_grad_(), fields["row_offsets"])
    return rows if fields["group_offsets"] is None else Ragged(rows, fields["group_offsets"])
