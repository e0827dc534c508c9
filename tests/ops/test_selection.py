from itertools import takewhile

import pytest
import torch
from torch.utils import _pytree as pytree

from fastrnn import Ragged, seq_slice, sub_nested_seq
from tests.support.cases.selection import ragged, random_positions, random_spans
from tests.support.golden import assert_golden, golden_cases, golden_ragged

FLAT = Ragged(torch.arange(5.0), [0, 2, 2, 5])
NESTED = Ragged(FLAT, [0, 1, 3])


def lists(x):
    def plain(rows):
        return [plain(row) for row in rows] if isinstance(rows, list) else rows.tolist()

    return plain(x.to_list())


def check_golden(x, out, case):
    rows = out.innermost
    assert rows.offsets.tolist() == case["out_row_offsets"]
    assert (None if out is rows else out.offsets.tolist()) == case["out_group_offsets"]
    assert_golden(rows.values, case["out"])
    rows.values.backward(torch.tensor(case["grad_out"], device=x.device))
    assert_golden(x.innermost.values.grad, case["grad_x"])


@golden_cases("sub_nested_seq")
def test_golden_rows(backend, case):
    x = golden_ragged(case, "x", backend.device)
    check_golden(x, sub_nested_seq(x, case["ids"]), case)


@golden_cases("seq_slice")
def test_golden_slices(backend, case):
    x = golden_ragged(case, "x", backend.device)
    check_golden(x, seq_slice(x, case["starts"], case["ends"]), case)


def test_minus_one_stops_and_repeats_add(backend):
    values = torch.tensor([10.0, 20.0, 30.0], device=backend.device, requires_grad=True)
    x = Ragged(Ragged(values, [0, 1, 2, 3]), [0, 3])
    assert lists(sub_nested_seq(x, [[0, -1]])) == [[[10]]]
    assert lists(sub_nested_seq(x, [[0, -1, 99, -7]])) == [[[10]]]
    sub_nested_seq(x, [[2, 0, 2]]).innermost.values.sum().backward()
    assert values.grad.tolist() == [1, 0, 2]


@pytest.mark.parametrize("seed", range(4))
def test_agrees_with_python_lists(backend, seed):
    torch.manual_seed(seed)
    groups = torch.randint(4, (6,)).tolist()
    x = ragged(torch.randint(6, (sum(groups),)).tolist(), (2,), groups)
    indices, (starts, ends) = random_positions(x.lengths, 4), random_spans(x.values.lengths, 3)
    ends = ends.masked_fill(torch.rand(ends.shape) < 0.1, -1)

    def read(*selectors):
        return takewhile(lambda slot: -1 not in slot, zip(*selectors, strict=True))

    rows = sub_nested_seq(x.to(backend.device), indices)
    assert lists(rows) == [
        [example[i] for (i,) in read(chosen)]
        for example, chosen in zip(lists(x), indices.tolist(), strict=True)
    ]
    slices = seq_slice(x.to(backend.device), starts, ends)
    spans = zip(starts.tolist(), ends.tolist(), strict=True)
    assert lists(slices) == [
        [row[start : end + 1] for row in example for start, end in read(*next(spans))]
        for example in lists(x)
    ]
    for level in (rows, rows.values, slices, slices.values):
        assert level.known_max_length == max(level.lengths.tolist(), default=0)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float64]
)
@pytest.mark.parametrize("trailing", [(), (3,), (8,)])
def test_any_dtype_at_any_alignment(backend, dtype, trailing):
    values = torch.randint(3, (6, *trailing), device=backend.device).to(dtype)[1:]
    out = seq_slice(Ragged(values, [0, 2, 5]), [[1, -1], [0, 2]]).values
    assert out.dtype == dtype
    assert torch.equal(out, values[[1, 2, 3, 4, 4]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_repeats_add_in_float32(backend, dtype):
    values = torch.ones(1, dtype=dtype, device=backend.device, requires_grad=True)
    out = seq_slice(Ragged(values, [0, 1]), [[0] * 9]).values
    out.backward(out.new_tensor([4096] + [1] * 7 + [-4096]))
    assert values.grad.tolist() == [7]


@pytest.mark.parametrize(
    ("function", "args", "error", "message"),
    [
        (sub_nested_seq, (FLAT, [[0]] * 3), ValueError, "x must be nested"),
        (sub_nested_seq, (FLAT.values, [[0]]), TypeError, "x must be a Ragged"),
        (sub_nested_seq, (Ragged(NESTED, [0, 2]), [[0]]), ValueError, "one or two levels"),
        (sub_nested_seq, (NESTED, [[0.0], [0.0]]), TypeError, "indices must hold integers"),
        (sub_nested_seq, (NESTED, [0, 0]), ValueError, r"indices must have shape \[2, \*\]"),
        (sub_nested_seq, (NESTED, [[1], [0]]), ValueError, r"\[0, 0\] is 1, but example 0 has 1"),
        (sub_nested_seq, (NESTED, [[0], [-2]]), ValueError, r"indices\[1, 0\] is -2"),
        (sub_nested_seq, (NESTED, [[0], [2**63 - 1]]), ValueError, r"indices\[1, 0\] is 9223"),
        (sub_nested_seq, (Ragged(FLAT, [0, 9, 3]), [[5], [-1]]), ValueError, r"x.offsets\[2\]"),
        (seq_slice, (FLAT,), ValueError, "needs starts, ends or both"),
        (seq_slice, (FLAT, [[0]] * 3, [[0, 0]] * 3), ValueError, r"ends must have shape \[3, 1\]"),
        (seq_slice, (FLAT, [[2], [-1], [0]]), ValueError, r"starts\[0, 0\] is 2, but row 0 has 2"),
        (seq_slice, (FLAT, [[0], [0], [0]]), ValueError, r"starts\[1, 0\] is 0, but row 1 has 0"),
        (seq_slice, (FLAT, None, [[0], [0], [0]]), ValueError, r"ends\[1, 0\] is 0, but row 1"),
        (seq_slice, (FLAT, None, [[0], [-1], [3]]), ValueError, r"ends\[2, 0\] is 3, but row 2"),
        (seq_slice, (FLAT, None, [[-3], [-1], [0]]), ValueError, r"ends\[0, 0\] is -3"),
        (seq_slice, (FLAT, [[1], [-1], [0]], [[0]] * 3), ValueError, r"\[0, 0\] is 0, before its"),
        (seq_slice, (Ragged(FLAT.values, [0, 6]), [[0]]), ValueError, r"x.offsets\[1\] is 6"),
        (seq_slice, (Ragged(FLAT.values, [-1, 5]), [[0]]), ValueError, r"x.offsets\[0\] is -1"),
        (seq_slice, (Ragged(FLAT, [0, 4]), [[-1]] * 3), ValueError, r"x.offsets\[1\] is 4"),
    ],
)
def test_bad_input(backend, function, args, error, message):
    """These are ordinary errors on a GPU too."""
    with pytest.raises(error, match=message):
        # `Ragged.to` would check the offsets on their way.
        function(pytree.tree_map(lambda tensor: tensor.to(backend.device), args[0]), *args[1:])


@pytest.mark.parametrize(
    ("sources", "offsets", "message"),
    [
        ([2], [0, 2], r"sources\[0\] is 2"),
        ([-1], [0, 2], r"sources\[0\] is -1"),
        ([0], [0, 3], r"out_offsets\[1\] is 3"),
        ([0, 0], [0, 3, 2], r"out_offsets\[2\] is 2"),
    ],
)
def test_backward_refuses_bad_segments(host_backend, sources, offsets, message):
    args = torch.ones(2), torch.tensor(sources), torch.tensor(offsets), 3
    with pytest.raises(ValueError, match=message):
        torch.ops.fastrnn.selection_backward(*args)


@pytest.mark.compile
@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_compiling_without_fullgraph_leaves_the_kernels_alone():
    values = torch.randn(5, 2, requires_grad=True)

    def total(values):
        return seq_slice(Ragged(values, [0, 2, 5]), torch.tensor([[1], [1]])).values.sum()

    torch.compiler.reset()
    (grad,) = torch.autograd.grad(torch.compile(total, backend="aot_eager")(values), values)
    assert grad[:, 0].tolist() == [0, 1, 0, 1, 1]
