"""What only the LSTM has: golden values, cells and a projection. Also the CPU's threads."""

import os
import random
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fastrnn
from fastrnn import LSTM, Ragged
from fastrnn._comparison import verify
from tests.support.cases.lstm import lstm_case
from tests.support.golden import assert_golden, golden_cases
from tests.support.modules import each


@golden_cases("lstmemory")
def test_golden(backend, case):
    names = ("x", "weight", "bias", "peepholes")
    leaves = [torch.tensor(case[n], device=backend.device, requires_grad=True) for n in names]
    x, weight, bias, peepholes = leaves
    # The input is already projected, and the gates lie in the order g, i, f, o.
    order = torch.arange(len(bias), device=backend.device).view(4, -1)[[1, 2, 0, 3]].flatten()
    weights = [[None, weight.t()[order]]]
    rows = Ragged((x + bias)[:, order], case["row_offsets"])
    out = fastrnn.lstm(rows, weights, reverse=case["reverse"], peepholes=[peepholes])[0].values
    assert_golden(out, case["out"])
    upstream = torch.tensor(case["grad_out"], device=backend.device)
    for name, grad in zip(names, torch.autograd.grad(out, leaves, upstream), strict=True):
        assert_golden(grad, case[f"grad_{name}"])


def test_preprojected_input_has_the_gates_width_and_no_bias():
    w_hh, bias = torch.randn(8, 2), torch.randn(8)
    with pytest.raises(ValueError, match=r"input must have shape \[3, 1, 16\], got \[3, 1, 8\]"):
        fastrnn.lstm(torch.randn(3, 1, 8), [[None, w_hh]] * 2, bidirectional=True)
    with pytest.raises(ValueError, match="takes weight_hh alone"):
        fastrnn.lstm(torch.randn(3, 1, 8), [[None, w_hh, bias, bias]])


@pytest.mark.parametrize("call", [{}, {"lengths": [1]}], ids=["dense", "lengths"])
def test_a_projection_is_one_op_with_no_work_on_the_weights(call):
    module, x = LSTM(4, 8, proj_size=3), torch.randn(1, 1, 4)
    with FlopCounterMode(display=False) as counter:
        module(x, **call)
    matrices = sum(weight.numel() for weight in module.parameters() if weight.dim() == 2)
    assert counter.get_flop_counts()["Global"] == {torch.ops.fastrnn.lstm_layer: 2 * matrices}


def test_a_projection_keeps_its_cell_state_in_float32_under_autocast():
    """With the forget gate open, c sums 600 terms. In float16 the small ones would be lost."""
    module, x = LSTM(4, 16, proj_size=8).half().float(), torch.randn(600, 2, 4).half().float()
    with torch.no_grad():
        module.bias_ih_l0[16:32] = 6
        with torch.autocast("cpu", torch.float16):
            found = module(x)[1][1]
        expected = module.double()(x.double())[1][1]
    assert found.dtype == torch.float16
    assert_close(found.double(), expected, rtol=2**-10, atol=1e-3)  # One rounding, at the end.


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@each("lstm", "projected")
def test_cells_are_each_steps_cell_state(kind, backend):
    ours, stock = kind.pair(3, 5, 2, device=backend.device)
    x = torch.randn(3, 2, 3, device=backend.device)
    expected = torch.stack([stock(x[: step + 1])[1][1][-1] for step in range(3)])
    assert_close(ours(x, return_cells=True)[2], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("seed", range(40))
def test_random_layers_on_any_thread_count(seed, dtype, threads):
    draw = random.Random(seed)
    form = draw.choice(["dense", "lengths", "packed", "ragged"])
    batch, longest = draw.choice([(1, 500), (3, 150), (20, 30), (160, 5), (2, 3), (9, 1)])
    shortest = {"dense": longest, "packed": 1}.get(form, 0)
    options = ("bias", "state", "resets", "peepholes", "return_cells", "batch_first")
    case = lstm_case(
        "random",
        draw.choice([1, 7, 33, 130]),
        draw.choice([1, 12, 50, 130, 270]),
        [draw.randint(shortest, longest) for _ in range(batch)],
        form,
        directions=draw.choice([1, 2]),
        **{name: draw.random() < 0.5 for name in options},
    )
    threads(draw.choice([1, 2, 3, 4, 7]))
    verify(case.function, case.args(), dtype, "cpu")


@pytest.mark.parametrize(("batch", "steps"), [(1, 1), (3, 2), (5, 1), (7, 3), (37, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_products_of_odd_depth_and_several_layers(batch, steps, dtype):
    case = lstm_case("deep", 1031, 261, [steps] * batch, "dense", state=True)
    verify(case.function, case.args(), dtype, "cpu")


def test_when_openmp_grants_fewer_threads_than_torch_asks():
    code = (
        "import torch; from tests.support.cases import all_cases; "
        "torch.set_num_threads(4); case = all_cases()['lstm-many-short']; args = case.args(); "
        "found = case.function(*args)[0].values; torch.set_num_threads(1); "
        "torch.testing.assert_close(found, case.function(*args)[0].values)"
    )
    environment = os.environ | {"OMP_THREAD_LIMIT": "3"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=120)
