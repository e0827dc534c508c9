import torch

from fastrnn import Ragged, attention_decoder
from fastrnn.ops._inputs import check_same_rows
from fastrnn.ops.attention_decoder import host_planned_op
from tests.support.cases import Case
from tests.support.layers import slow_gates


def decoder(inputs, hidden, targets, sources, *, state=True, bias=True):
    def rows(lengths, width, scale=1.0):
        return Ragged.from_lengths(torch.randn(sum(lengths), width) * scale, lengths)

    def build():
        keys = rows(sources, hidden, 4 / hidden**0.5)
        cell = torch.nn.LSTMCell(inputs + hidden, hidden, bias)
        weights = (cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
        return (
            rows(targets, inputs),
            keys,
            keys.with_values(torch.randn_like(keys.values)),
            tuple(torch.randn(2, len(targets), hidden)) if state else None,
            *(None if weight is None else weight.detach() * 2 for weight in weights),
            torch.randn(hidden, hidden) / hidden**0.5,
        )

    return build


def with_mask(build):
    def rebuild():
        args = build()
        return torch.rand(len(args[0].values), args[-1].shape[0]) > 0.3, *args

    return rebuild


def dropped(keep, inputs, keys, values, state, *weights):
    """With a given mask, since devices draw different ones from one seed."""
    check_same_rows(keys.offsets, values.offsets)
    leaves = (inputs.values, keys.values, values.values, *state, *weights)
    settings = (keep, 1.25, None, torch.is_grad_enabled())
    return host_planned_op(*leaves, inputs.offsets, keys.offsets, *settings)[0]


def bounded(inputs, *rest):
    """With a `max_length`, which `placed` drops."""
    return attention_decoder(Ragged(inputs.values, inputs.offsets, inputs.values.shape[0]), *rest)


def strided(inputs, keys, values, state, *weights):
    def transposed(x):
        return x.mT.contiguous().mT

    both = torch.cat([keys.values, values.values], 1).chunk(2, 1)
    return attention_decoder(
        inputs.with_values(transposed(inputs.values)),
        *map(keys.with_values, both),
        (state[0][:1].expand_as(state[1]), transposed(state[1])),
        *(transposed(w) if w.dim() == 2 else w.repeat_interleave(2)[::2] for w in weights),
    )


def slow_decay():
    """The output follows a cell state that only decays, for 64 steps."""
    inputs, keys, values, (h, c), *weights, _ = decoder(1, 8, [64], [0])()
    weights = [weight / 100 for weight in weights]
    weights[2][:8], weights[2][8:16], weights[2][24:] = -8, slow_gates(8), 2
    return inputs, keys, values, (h, torch.full_like(c, 0.3)), *weights, torch.eye(8)


def case(name, *sizes, core=False, large=False, dropout=False, **options):
    build = decoder(*sizes, **options)
    function, build = (dropped, with_mask(build)) if dropout else (attention_decoder, build)
    return Case(name, function, build, core=core, large=large)


def lengths(count, longest, stride):
    return [i * stride % (longest + 1) for i in range(1, count + 1)]


CASES = [
    Case("unsorted", bounded, decoder(2, 3, [2, 0, 3], [3, 2, 0]), core=True),
    case("host-planned", 2, 3, [2, 1], [1, 2], dropout=True, core=True),
    case("dropout", 5, 9, [3, 1, 4], [2, 5, 1], dropout=True),
    case("no-state-no-bias", 3, 8, [2, 4], [4, 1], state=False, bias=False),
    case("one-step", 7, 17, [1] * 5, [3, 1, 4, 1, 5]),
    case("one-unit", 1, 1, [3, 2], [2, 3]),
    case("no-inputs", 0, 4, [3, 2], [2, 3]),
    case("source-tile-edges", 4, 33, [2, 1, 2, 1], [15, 17, 32, 65]),
    case("batch-tile-edges", 3, 6, lengths(9, 2, 1), lengths(9, 4, 3), dropout=True),
    case("window-edges", 3, 12, [33, 32], [2, 6]),
    Case("strided", strided, decoder(3, 5, [2, 3], [3, 2])),
    Case("slow-decay", attention_decoder, slow_decay),
    case("no-rows", 2, 3, [], []),
    case("no-targets", 2, 3, [0, 0], [2, 1]),
    case("no-sources", 2, 3, [2, 1], [0, 0]),
    case("course", 256, 256, lengths(32, 24, 7), lengths(32, 22, 5), dropout=True, large=True),
    case("batch-of-one", 100, 200, [70], [45], large=True),
    case("many-sentences", 10, 24, lengths(330, 12, 5), lengths(330, 9, 7), large=True),
    case("long-source", 8, 20, [3, 5], [3000, 2], large=True),
    case("wide", 70, 600, [3, 5, 1, 2, 4], [9, 2, 4, 4, 1], large=True),
]
