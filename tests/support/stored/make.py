"""Writes pickles and exported programs, with their values.

    python -m tests.support.stored.make tests/support/stored/FOLDER [NAME ...]

Run it in a built checkout of the release whose files are to be kept. With names, it adds only those
files to the folder.
"""

import sys
from itertools import cycle
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

import fastrnn
from fastrnn import Beam, Beams, Ragged

from . import data_outcome, outcome


def rows(lengths, *features):
    return Ragged.from_lengths(torch.randn(sum(lengths), *features), lengths)


def nested(*features):
    return Ragged.from_lengths(rows([2, 1, 3], *features), [2, 1])


def beam():
    return Beam(rows([3, 2]), torch.tensor([[2, 0], [1, -1]]), torch.tensor([0, 0]))


class Program(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, *args):
        return self.function(*args, **self.layers)


def recurrent(x, lengths, resets, tokens, lstm):
    return lstm(x, lengths=lengths, resets=resets, return_cells=True), lstm(tokens)


def packed(data, batch_sizes, h0, c0, lstm):
    out, state = lstm(PackedSequence(data, batch_sizes), (h0, c0))
    return out.data, state


def family_layers():
    return {
        "gru": fastrnn.GRU(2, 2, bidirectional=True),
        "tanh": fastrnn.RNN(2, 2, reverse=True),
        "relu": fastrnn.RNN(2, 2, nonlinearity="relu", bias=False),
        "projected": fastrnn.LSTM(2, 3, proj_size=2),
    }


def family_cells():
    return {
        "lstm_cell": fastrnn.LSTMCell(2, 2),
        "gru_cell": fastrnn.GRUCell(2, 2),
        "relu_cell": fastrnn.RNNCell(2, 2, nonlinearity="relu"),
    }


def family(x, batch_sizes, order, **modules):
    """Both ops of each layer, and each cell. `x` holds the three tokens of two sequences."""
    found = []
    for module in modules.values():
        if isinstance(module, nn.RNNCellBase):
            found.append(module(x, module(x)))
        else:
            out, state = module(PackedSequence(x, batch_sizes, order, order))
            found += [out.data, state, module(x[:, None], lengths=batch_sizes[:1])]
    return found


def family_args():
    return torch.randn(3, 2), torch.tensor([2, 1]), torch.tensor([1, 0])


def attention(query, key, lengths, mask, keys):
    return (
        fastrnn.masked_softmax(key[..., 0], lengths=lengths, padding_mask=mask),
        fastrnn.masked_attention(query, key, key.cos(), lengths=lengths, scale=0.5),
        fastrnn.masked_attention(query, keys, keys, return_weights=True),
    )


def decoder(inputs, keys, target, cell, combine, words):
    weights = (cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh, combine.weight)
    out = fastrnn.attention_decoder(inputs, keys, keys, None, *weights).values
    return fastrnn.vocab_cross_entropy(out, words.weight, target, words.bias, label_smoothing=0.1)


def search(logits, banned, step):
    beams = Beams.start(2, 2, end=1, max_length=3)
    for scores in logits:
        beams = fastrnn.beam_step(scores, beams, banned=banned)
    return (
        beams[:5],
        fastrnn.kmax_seq_score(step.scores, 2),
        fastrnn.cross_entropy_over_beam([step]),
    )


def selection(x, indices, starts):
    return fastrnn.sub_nested_seq(x, indices), fastrnn.seq_slice(x, starts)


def programs():
    """Each program's module and arguments."""
    lengths = torch.tensor([3, 2])
    lstm = fastrnn.LSTM(3, 2, bidirectional=True, peepholes=True)
    layers = {
        "cell": nn.LSTMCell(5, 2),
        "combine": nn.Linear(2, 2, bias=False),
        "words": nn.Linear(2, 5),
    }
    return {
        "lstm": (
            Program(recurrent, lstm=lstm),
            (torch.randn(4, 2, 3), lengths, torch.rand(4, 2) < 0.3, rows([1, 0, 4], 3)),
        ),
        "packed": (
            Program(packed, lstm=fastrnn.LSTM(3, 2)),
            (torch.randn(5, 3), torch.tensor([2, 2, 1]), *torch.randn(2, 1, 2, 2)),
        ),
        "family": (Program(family, **family_layers(), **family_cells()), family_args()),
        "attention": (
            Program(attention),
            (
                torch.randn(2, 3),
                torch.randn(2, 4, 3),
                lengths,
                torch.eye(2, 4) > 0,
                rows([3, 2], 3),
            ),
        ),
        "decoder": (
            Program(decoder, **layers),
            (rows([1, 3], 3), rows([3, 2], 2), torch.tensor([4, 0, -100, 2])),
        ),
        "search": (Program(search), (torch.randn(2, 2, 2, 5), torch.arange(5) == 3, beam())),
        "selection": (
            Program(selection),
            (nested(2), torch.tensor([[1, 0], [0, -1]]), torch.tensor([[1], [0], [1]])),
        ),
    }


def backward_program():
    """A traced training step, so that the backward ops are stored too."""
    lstm, lengths = fastrnn.LSTM(2, 2, bias=False).requires_grad_(False), torch.tensor([2, 1])
    weights = (torch.randn(8, 4), torch.randn(8, 2), None, None, torch.randn(2, 2))

    def step(x, offsets, batch_sizes, positions, target):
        tokens = Ragged(x.detach().requires_grad_(), offsets, 2)
        y = lstm(tokens)[0]
        order = torch.arange(2)
        y = y.with_values(lstm(PackedSequence(y.values, batch_sizes, order, order))[0].data)
        y = fastrnn.attention_decoder(y, tokens, tokens, None, *weights)
        y = fastrnn.attention_decoder(Ragged(y.values, offsets), tokens, tokens, None, *weights)
        y = fastrnn.masked_attention(y, tokens, tokens)
        scores = fastrnn.masked_softmax(y.with_values(y.values[:, 0]))
        loss = (
            fastrnn.kmax_seq_score(scores, 1)[0].sum()
            + fastrnn.cross_entropy_over_beam([Beam(scores, positions, positions[:, 0] * 0)])
            + fastrnn.vocab_cross_entropy(y.values, weights[1], target)
            + fastrnn.seq_slice(y, positions).values.sum()
        )
        return torch.autograd.grad(loss, tokens.values)

    indices = (torch.tensor([0, 2, 3]), lengths, torch.tensor([[1], [0]]), torch.tensor([7, 0, 2]))
    args = (torch.randn(3, 2), *indices)
    return Program(make_fx(step, _error_on_data_dependent_ops=False)(*args).forward), args


def family_backward_program():
    modules = nn.ModuleDict(family_layers() | family_cells()).requires_grad_(False)

    def step(x, *indices):
        x = x.detach().requires_grad_()
        results = pytree.tree_leaves(family(x, *indices, **modules))
        return torch.autograd.grad(sum(y.sin().sum() for y in results), x)

    args = family_args()
    return Program(make_fx(step, _error_on_data_dependent_ops=False)(*args).forward), args


def frozen_model():
    """Every format, since a matrix that meets so few inputs stays in bfloat16."""
    modules = family_layers() | family_cells()
    formats = cycle([torch.int8, torch.float32, torch.bfloat16])
    return nn.ModuleDict({name: fastrnn.freeze(m, next(formats)) for name, m in modules.items()})


def save_program(module, args, path, dynamic=False):
    shapes = pytree.tree_map(lambda t: [Dim.AUTO] * t.dim(), args) if dynamic else None
    if dynamic:  # The shapes of a Ragged are given as a list.
        shapes = ((*shapes[:-1], [shapes[-1].values, shapes[-1].offsets]),)
    program = torch.export.export(module, args, dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names this machine's files.
    torch.export.save(program, path)


def modules():
    """Each pickled module and its arguments."""
    options = {"reverse": True, "recurrent_dropout": 0.25, "peepholes": True}
    extras = fastrnn.LSTM(3, 2, 2, batch_first=True, dropout=0.5, **options).eval()
    nn.init.normal_(extras.weight_peephole_l0)
    stock = nn.Sequential(nn.Embedding(5, 3), nn.LSTM(3, 4, bidirectional=True, proj_size=2))
    others = family_layers() | family_cells()
    return {
        "module": (extras, (torch.randn(2, 4, 3),)),
        "converted": (fastrnn.convert(stock), (torch.randint(5, (4, 2)),)),
        **{f"module_{name}": (module, (torch.randn(3, 2),)) for name, module in others.items()},
    }


def data():
    beams = Beams.start(2, 2, end=1, max_length=4, length_penalty=0.5)
    for logits in torch.randn(2, 2, 2, 5):
        beams = fastrnn.beam_step(logits, beams)
    return {
        "ragged": Ragged(torch.randn(5, 2), [0, 2, 2, 5], max_length=4),
        "unbounded": Ragged(torch.randn(3), [0, 1, 3]),
        "nested": nested(2),
        "beam": beam(),
        "beams": beams,
        "hypotheses": beams.hypotheses()[0],
    }


def main(folder, names):
    def wanted(items):
        return [item for item in items if not names or item[0] in names]

    folder.mkdir(exist_ok=bool(names))
    torch.manual_seed(0)
    values = torch.load(folder / "values.pt") if (folder / "values.pt").exists() else {}
    for name, (module, args) in wanted(modules().items()):
        torch.save(module, folder / f"{name}.pt")
        values[name] = args, outcome(module, args)
    for name, (module, args) in wanted(programs().items()):
        save_program(module, args, folder / f"{name}.pt2", dynamic=name == "lstm")
        values[name] = outcome(module, args)
    backwards = {"backward": backward_program, "family_backward": family_backward_program}
    for name, build in wanted(backwards.items()):
        module, args = build()
        save_program(module, args, folder / f"{name}.pt2")
        values[name] = list(module(*args))
    if not names or "frozen" in names:
        frozen, args = frozen_model(), family_args()
        torch.save(frozen, folder / "frozen.pt")
        save_program(Program(family, **frozen), args, folder / "frozen.pt2")
        values["frozen"] = pytree.tree_leaves(family(*args, **frozen))
    if not names or "data" in names:
        containers, logits = data(), torch.randn(2, 2, 5)
        torch.save(containers, folder / "data.pt")
        values["data"] = logits, data_outcome(containers, logits)
    torch.save(values, folder / "values.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
