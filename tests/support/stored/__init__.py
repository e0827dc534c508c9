"""Files as users store them, one folder for each release that `make.py` ran on."""

import torch
from torch.utils import _pytree as pytree

import fastrnn


def outcome(module, args):
    """The results, and then the gradients of the floating-point arguments and the parameters."""

    def leaf(tensor):
        return tensor.detach().requires_grad_(tensor.is_floating_point())

    args = pytree.tree_map_only(torch.Tensor, leaf, args)
    results = _tensors(module(*args))
    leaves = [*_tensors(args), *(weight for _, weight in sorted(module.named_parameters()))]
    loss = sum(y.nan_to_num(0, 0, 0).sin().sum() for y in results if y.requires_grad)
    grads = torch.autograd.grad(
        loss, [x for x in leaves if x.requires_grad], materialize_grads=True
    )
    return [tensor.detach().clone() for tensor in (*results, *grads)]


def data_outcome(data, logits):
    """What the pickled containers hold, and what the ops make of them."""
    beams = fastrnn.beam_step(logits, data["beams"])
    found = [
        [data[name].to_padded() for name in ("ragged", "unbounded", "nested")],
        fastrnn.cross_entropy_over_beam([data["beam"]]),
        beams[:6],
        [torch.tensor(one.tokens) for search in beams.hypotheses() for one in search],
        [(torch.tensor(one.tokens), torch.tensor(one.score)) for one in data["hypotheses"]],
    ]
    return _tensors(found)


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
