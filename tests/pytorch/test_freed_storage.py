"""A tensor whose storage was freed or shrunk raises. Were it read, the process would crash."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils import _pytree as pytree

import fastrnn
from fastrnn import Beams, Ragged
from fastrnn._comparison import placed, tensors_in
from tests.support.backends import CPU_BACKENDS, DEVICE, GPU_BACKEND, backend_fixture
from tests.support.calls import CORE, recorded_calls

# The second is torch's own error for a view of such a tensor.
FREED = "was freed or shrunk|out of bounds for storage"

each_route = backend_fixture(["reference", CPU_BACKENDS[-1], GPU_BACKEND])


def free(tensor, keep=0):
    tensor.untyped_storage().resize_(keep)
    return tensor


def strided(tensor):
    """The same values, which a kernel can read only after `contiguous` has copied them."""
    spread = torch.stack([tensor.detach()] * 2, -1)[..., 0]
    return spread.requires_grad_(tensor.requires_grad)


def shrunk(tensor):
    """Strided, with room for as many entries as it has, but not for its last."""
    return free(strided(tensor), tensor.nbytes - (tensor.numel() == 1))


def each_one_invalid(args, invalidate):
    flat, structure = pytree.tree_flatten(args)
    for i, leaf in enumerate(flat):
        if isinstance(leaf, torch.Tensor) and leaf.numel():
            yield structure.unflatten([*flat[:i], invalidate(leaf), *flat[i + 1 :]])


@pytest.mark.parametrize("invalidate", [lambda t: free(t.clone()), shrunk], ids=["freed", "shrunk"])
@pytest.mark.parametrize("mode", ["training", "inference", "autocast", "float64"])
@pytest.mark.parametrize("name", CORE)
def test_each_argument(each_route, name, mode, invalidate):
    case, device = CORE[name], each_route.device
    args = placed(case.args(), torch.float64 if mode == "float64" else torch.float32, device)
    if name.endswith("-packed"):  # The case itself would copy these to the host.
        args[3]["packing"][0] = args[3]["packing"][0].cpu()
    contexts = {"inference": torch.no_grad(), "autocast": torch.autocast(device.type)}
    with contexts.get(mode, nullcontext()):
        for invalid in each_one_invalid(args, invalidate):
            with pytest.raises(RuntimeError, match=FREED):
                case.function(*invalid)


@pytest.mark.parametrize("name", CORE)
def test_each_argument_of_each_registered_op(name):
    """This is how compiled and exported graphs call them, in both passes."""
    for op, args in recorded_calls(CORE[name]):
        args = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        for invalid in each_one_invalid(args, shrunk):
            with pytest.raises(RuntimeError, match=rf"storage of \S+ in {op._opname} was freed"):
                op(*invalid)


@pytest.mark.parametrize("name", CORE)
def test_freed_between_the_passes(each_route, name):
    """Backward raises, unless it does not need that tensor. Then its results are unchanged."""
    case = CORE[name]
    args = placed(case.args(), torch.float32, each_route.device)
    leaves = [tensor for tensor in tensors_in(args) if tensor.requires_grad]
    outputs = [y for y in tensors_in(case.function(*args)) if y.requires_grad]
    upstream = [torch.randn_like(y) for y in outputs]

    def gradients():
        options = {"retain_graph": True, "materialize_grads": True}
        return torch.autograd.grad(outputs, leaves, upstream, **options)

    expected = [grad.clone() for grad in gradients()]
    for tensor in tensors_in(args):
        storage = tensor.untyped_storage()
        if not storage.resizable():
            continue
        backup = storage.clone()
        storage.resize_(0)
        try:
            torch.testing.assert_close(gradients(), expected, rtol=0, atol=0)
        except RuntimeError as error:
            assert "was freed or shrunk" in str(error)
        finally:
            storage.resize_(backup.nbytes()).copy_(backup)


@pytest.mark.parametrize("options", [{}, {"proj_size": 2}, {"peepholes": True}])
@pytest.mark.parametrize("lengths", [None, [2, 1]])
def test_each_weight_of_a_module(options, lengths):
    x = torch.randn(2, 2, 3, device=DEVICE, requires_grad=True)
    for name, _ in fastrnn.LSTM(3, 4, 2, **options).named_parameters():
        lstm = fastrnn.LSTM(3, 4, 2, **options, device=DEVICE)
        loss = lstm(x, lengths=lengths)[0].sum()
        free(getattr(lstm, name))
        with pytest.raises(RuntimeError, match=FREED):
            lstm(x, lengths=lengths)
        if "peephole" not in name:  # Backward reads a copy of those.
            with pytest.raises(RuntimeError, match=FREED):
                loss.backward()


def test_the_last_backward_pass_of_the_vocabulary_loss():
    hidden, weight = (torch.randn(3, 4, device=DEVICE, requires_grad=True) for _ in range(2))
    loss = fastrnn.vocab_cross_entropy(hidden, weight, [0, 1, 2], reduction="none").sum()
    free(weight)
    with pytest.raises(RuntimeError, match="weight in vocab_cross_entropy_backward was freed"):
        loss.backward()


def test_under_a_transform_and_in_a_subclass():
    class Tagged(torch.Tensor):
        pass

    scores = torch.randn(2, 3, device=DEVICE)
    tagged = scores.as_subclass(Tagged)
    free(scores)
    with pytest.raises(RuntimeError, match=FREED):
        torch.func.vmap(fastrnn.masked_softmax)(scores)
    with pytest.raises(RuntimeError, match=FREED):
        fastrnn.masked_softmax(tagged)


def test_views_that_fit_their_storage_pass():
    scores = torch.randn(4, 6, device=DEVICE)
    for view in (scores[3:], scores[:, 5:], scores.T, scores[:1].expand(99, 6), scores[4:]):
        torch.testing.assert_close(fastrnn.masked_softmax(view), view.softmax(-1))
    last = scores[3:]
    free(scores, scores.nbytes - 1)
    with pytest.raises(RuntimeError, match="it has 95 bytes, and the tensor needs 96"):
        fastrnn.masked_softmax(last)


def rows():
    return Ragged.from_lengths(torch.randn(3, 2), [2, 1])


OTHER_READERS = {
    "to_padded": (Ragged.to_padded, rows),
    "to_list": (Ragged.to_list, rows),
    "to_packed": (Ragged.to_packed, rows),
    "to_nested": (Ragged.to_nested, rows),
    "to": (lambda x: x.to(torch.float64), rows),
    "from_list": (Ragged.from_list, lambda: [torch.ones(2), torch.ones(1)]),
    "from_padded": (lambda x: Ragged.from_padded(*x), lambda: (torch.eye(2), torch.tensor([1, 2]))),
    "from_packed": (
        lambda x: Ragged.from_packed(torch.nn.utils.rnn.PackedSequence(*x, x[2])),
        lambda: tuple(pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False))[:3],
    ),
    "int32": (lambda n: fastrnn.masked_softmax(torch.eye(2), lengths=n), torch.ones(2).int),
    "done": (
        lambda scores: Beams.start(1, 2, end=0, max_length=2)._replace(scores=scores).done(),
        lambda: torch.zeros(1, 2),
    ),
}


@pytest.mark.parametrize("name", OTHER_READERS)
def test_other_readers(name):
    function, build = OTHER_READERS[name]
    function(build())
    for invalid in each_one_invalid(build(), shrunk):
        with pytest.raises(RuntimeError, match=FREED):
            function(invalid)
