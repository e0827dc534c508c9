"""The decoder's meaning, dropout, threads and errors. tests/support/cases holds the shapes."""

import pytest
import torch

from fastrnn import Ragged, attention_decoder
from fastrnn._comparison import TOLERANCE, placed, relative_error, results_and_gradients, verify
from tests.support.backends import CPU_BACKENDS, backend_fixture
from tests.support.cases.attention_decoder import decoder, dropped, lengths, with_mask

cpu = backend_fixture(CPU_BACKENDS[-1:])
small = decoder(3, 5, [3, 0, 4], [2, 3, 4])


def sentence_by_sentence(inputs, keys, values, state, *weights, factors=None):
    """The definition on torch's own cell. `factors` multiply the outputs."""
    *cell, combine = weights
    outputs = []
    for words, k, v, h, c in zip(
        *(x.to_list() for x in (inputs, keys, values)), *state, strict=True
    ):
        out, h, c = torch.zeros_like(h), h[None], c[None]
        for word in words:
            h, c = torch.lstm_cell(torch.cat([word, out])[None], (h, c), *cell)
            out = ((k @ h[0]).softmax(0) @ v + combine @ h[0]).tanh()
            out = out if factors is None else out * factors[len(outputs)]
            outputs.append(out)
    return inputs.with_values(torch.stack(outputs))


def assert_same(actual, expected):
    assert max(relative_error(actual[k], expected[k]) for k in expected) < TOLERANCE[torch.float32]


def test_it_is_a_loop_over_torchs_cell(backend):
    args = placed(decoder(3, 5, [3, 0, 4, 2], [2, 3, 4, 0])(), torch.float32, backend.device)
    found = [
        results_and_gradients(f, args, torch.float32)
        for f in (attention_decoder, sentence_by_sentence)
    ]
    assert_same(*found)


def test_dropout_follows_the_seed_and_is_fed_back(kernel_backend):
    args = placed(small(), torch.float32, kernel_backend.device)

    def run(*args, seed=1):
        torch.manual_seed(seed)
        return attention_decoder(*args, dropout=0.4, training=True)

    out = run(*args).values
    assert torch.equal(run(*args).values, out)
    assert not torch.equal(run(*args, seed=2).values, out)
    expected = results_and_gradients(
        lambda *args: sentence_by_sentence(*args, factors=(out != 0) / 0.6), args, torch.float32
    )
    assert_same(results_and_gradients(run, args, torch.float32), expected)


@pytest.mark.parametrize("rate", [0.0, 0.001, 0.3, 0.999, 1.0])
def test_dropout_rate(rate):
    args = decoder(2, 101, [25] * 39, [3] * 39)()
    out = attention_decoder(*args, dropout=rate, training=True).values
    spread = (rate * (1 - rate) / out.numel()) ** 0.5
    assert out.isfinite().all()
    assert abs((out == 0).double().mean() - rate) <= 4 * spread


@pytest.mark.compile
def test_dropout_compiles():
    def run(*args):
        return attention_decoder(*args, dropout=0.5).values

    args = decoder(2, 40, [9, 16], [3, 2])()
    out = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")(*args)
    assert 0.4 < (out == 0).double().mean() < 0.6


def test_no_dropout_unless_training():
    args, state = small(), torch.get_rng_state()
    out = attention_decoder(*args, dropout=0.5, training=False).values
    assert torch.equal(out, attention_decoder(*args).values)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("place", ["inputs", "keys", "values", "state"])
def test_nan_stays_in_its_sentence(backend, place):
    def run(args):
        found = results_and_gradients(attention_decoder, args, torch.float32)
        # The output, and the gradients of the inputs, keys, values and state.
        starts = {"result 0": 3} | {f"gradient {i}": n for i, n in enumerate([3, 2, 2, 1, 1])}
        return found["result 0"][:3], [found[name][start:] for name, start in starts.items()]

    inputs, keys, values, state, *_ = args = placed(small(), torch.float32, backend.device)
    clean = run(args)[1]
    spoiled = {"inputs": inputs.values, "keys": keys.values, "values": values.values}
    spoiled.get(place, state[0]).detach()[0, 0] = torch.nan
    own, others = run(args)
    assert own.isnan().any(1).all()
    torch.testing.assert_close(others, clean, rtol=0, atol=0)


def test_the_keys_of_a_sentence_without_targets_are_never_read(backend):
    args = small()
    for rows in args[1:3]:
        rows.values[2:5] = torch.nan
    args = placed(args, torch.float32, backend.device)
    found = results_and_gradients(attention_decoder, args, torch.float32)
    assert all(tensor.isfinite().all() for tensor in found.values())


def test_the_output_may_be_changed_in_place(kernel_backend):
    verify(
        lambda *args: attention_decoder(*args).values.mul_(2),
        small(),
        torch.float32,
        kernel_backend.device,
    )


@pytest.mark.parametrize("count", [1, 2, 3, 7, 16])
@pytest.mark.parametrize(
    "sizes",
    [(30, 150, [40], [9]), (9, 70, lengths(41, 6, 5), lengths(41, 8, 3))],
    ids=["one", "many"],
)
def test_thread_counts(cpu, threads, count, sizes):
    args = with_mask(decoder(*sizes))()

    def run(*args):
        threads(count if args[-1].dtype == torch.float32 else 1)  # Not for the reference.
        return dropped(*args)

    verify(run, args, torch.float32, "cpu")


def replaced(index, change):
    args = list(small())
    args[index] = change(args[index])
    return args


@pytest.mark.parametrize(
    ("index", "change", "error", "message"),
    [
        (0, Ragged.to_padded, TypeError, "inputs must be a Ragged, got Tensor"),
        (0, lambda x: Ragged(x, [0, 3]), ValueError, "inputs must have one level of rows"),
        (0, lambda x: x.to(torch.int64), TypeError, "inputs must have a floating-point dtype"),
        (0, lambda x: x.with_values(x.values[:, 0]), ValueError, r"inputs.values .* got \[7\]"),
        (0, lambda x: Ragged(x.values, [0, 3, 7]), ValueError, r"keys.offsets .* \[3\], got \[4\]"),
        (0, lambda x: Ragged(x.values, [0, 5, 3, 7], 7), ValueError, r"inputs.offsets\[2\] is 3"),
        (0, lambda x: Ragged(x.values, x.offsets, 3), ValueError, "row 2 length 4, above max_"),
        (1, lambda x: x.with_values(x.values[:, :4]), ValueError, r"keys.values .* \[\*, 5\]"),
        (2, lambda x: Ragged(x.values, [0, 2, 4, 9]), ValueError, r"values.offsets\[2\] is 4"),
        (2, lambda x: x.to(torch.float16), TypeError, "values.values must have dtype"),
        (3, lambda state: state[0], TypeError, r"state must be a pair \(h, c\)"),
        (3, lambda state: (state[0], state[1][None]), ValueError, r"c_0 must have shape \[3, 5\]"),
        (4, lambda w: w[:, :3], ValueError, r"weight_ih must have shape \[20, 8\], got \[20, 3\]"),
        (5, torch.t, ValueError, r"weight_hh must have shape \[4 \* hidden, hidden\]"),
        (6, torch.Tensor.tolist, TypeError, "bias_ih must be a tensor, got list"),
        (8, lambda w: w.repeat(1, 3), ValueError, r"weight_combine must have shape \[5, 5\]"),
        (8, lambda w: None, TypeError, "weight_combine must be a tensor, got NoneType"),
    ],
)
def test_bad_arguments(host_backend, index, change, error, message):
    with pytest.raises(error, match=message):
        attention_decoder(*replaced(index, change))


@pytest.mark.parametrize(
    "offsets", [[0, 2, 5, 10], [1, 2, 5, 9], [0, -(2**62), 5, 9], [0, 6, 5, 9]]
)
def test_bad_source_offsets(host_backend, offsets):
    inputs, keys, _, *rest = small()
    keys = Ragged(keys.values, offsets)
    with pytest.raises(ValueError, match=r"keys.offsets\[\d\] is"):
        attention_decoder(inputs, keys, keys, *rest)


@pytest.mark.parametrize("rate", [-0.1, 1.5, float("nan")])
def test_bad_dropout(rate):
    with pytest.raises(ValueError, match="dropout must be from 0 to 1"):
        attention_decoder(*small(), dropout=rate)
