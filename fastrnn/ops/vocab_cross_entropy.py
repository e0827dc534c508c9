"""A projection onto the vocabulary and its cross-entropy.

One kernel gives the losses and, if asked, the gradients. The forward pass asks for them *early*,
for an upstream gradient of one, and the backward pass only scales them. Where that cannot serve,
the backward pass runs the kernel again with the real upstream gradient.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastrnn import _backend
from fastrnn._native_op import NativeOp
from fastrnn._op import Gradient, Op, Outputs, autocast, reference_gradients
from fastrnn._storage import check_storages
from fastrnn._torch_internals import backward_keeps_graph
from fastrnn._validation import (
    Indices,
    check_floating,
    check_number,
    check_tensor,
    first_true,
    indices_on,
)
from fastrnn.ops._inputs import check_reduction, known
from fastrnn.reference import vocab_cross_entropy as reference

_LEAVES = ("hidden", "weight", "bias")


def vocab_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Indices,
    bias: Tensor | None = None,
    *,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    equal_weights: bool = False,
) -> Tensor:
    """`F.cross_entropy(F.linear(hidden, weight, bias), target)`, a few tokens' logits at a time.

    Most gradients are taken in this call, while the logits are at hand. So use `torch.no_grad()`
    where no backward pass follows.

    Args:
        hidden: `[tokens, H]`, or with more leading axes.
        weight: `[V, H]`.
        target: each token's word, shaped like `hidden` without its last axis.
        bias: `[V]`. A word with a bias of -inf is left out of the softmax.
        reduction: "none" for a loss per token, their "sum", or their "mean" over the tokens that
            are not ignored.
        label_smoothing: the share of each target that is spread evenly over all words.
        ignore_index: a token with this target has zero loss and gradient, whatever its row holds.
        equal_weights: with "none", a hint that all tokens will get the same upstream gradient. On
            CPU that saves a quarter of the time if it is right, and costs as much if it is wrong.

    Returns:
        The loss in float32, or in float64 for float64 inputs.
    """
    check_floating("hidden", hidden)
    check_floating("weight", weight)
    if bias is not None:
        check_floating("bias", bias)
    _check_options(reduction, label_smoothing, ignore_index)

    def check(on_host: Tensor) -> None:
        if weight.dim() == 2:
            _check_target(on_host, weight.shape[0], ignore_index)

    target, shape = indices_on("target", target, hidden.device, check), hidden.shape[:-1]
    if len(shape) > 1:
        check_tensor("target", target, shape, torch.int64, hidden.device)
        check_storages({"hidden": hidden, "target": target})  # `flatten` may copy.
        hidden, target = hidden.flatten(0, -2), target.flatten()
    leaves = autocast(hidden, weight, bias)
    # Only a host can see, without waiting, that the tokens' upstream gradients are all the same.
    alike = reduction != "none" or (equal_weights and not _backend.on_gpu(hidden))
    useful = alike and torch.is_grad_enabled()
    early = [useful and leaf is not None and leaf.requires_grad for leaf in leaves]
    loss = _forward(*leaves, target, reduction, float(label_smoothing), int(ignore_index), early)[0]
    return loss.view(shape) if len(shape) > 1 and reduction == "none" else loss


def _check_options(reduction: str, label_smoothing: float, ignore_index: int) -> None:
    check_reduction(reduction)
    check_number("label_smoothing", label_smoothing, 0, 1)
    if not isinstance(ignore_index, (int, Integral)):
        raise TypeError(f"ignore_index must be an integer, got {type(ignore_index).__name__}")
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"ignore_index must fit in 64 bits, got {ignore_index}")


def _check_target(target: Tensor, words: int, ignore_index: int) -> None:
    if at := first_true(((target < 0) | (target >= words)) & (target != ignore_index)):
        raise ValueError(
            f"target{list(at)} is {int(target[at])}, but weight has {words} words and "
            f"ignore_index is {ignore_index}"
        )


def _check_shapes(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *options: Any
) -> None:
    reduction, label_smoothing, ignore_index, wanted = options
    _check_options(reduction, label_smoothing, ignore_index)
    dtype, device = hidden.dtype, hidden.device
    check_tensor("hidden", hidden, (None, None), dtype, device)
    check_tensor("weight", weight, (None, hidden.shape[1]), dtype, device)
    check_tensor("bias", bias, weight.shape[:1], dtype, device)
    check_tensor("target", target, (known(hidden.shape[0]),), torch.int64, device)
    if weight.shape[0] == 0:
        raise ValueError("weight must have a row for each word, got none")
    if len(wanted) != len(_LEAVES) or (wanted[2] and bias is None):
        raise ValueError(f"gradients exist for hidden, weight and a given bias, not for {wanted}")


def _check_values(hidden: Tensor, weight: Tensor, bias: Any, target: Tensor, *options: Any) -> None:
    _check_target(target, weight.shape[0], options[2])


def _empty_gradients(leaves: Sequence[Any], wanted: Sequence[bool], dtype: torch.dtype) -> Outputs:
    """An op's results cannot be None, so a gradient that is not wanted has no entries."""
    pairs = zip(leaves, wanted, strict=True)
    return tuple(leaves[0].new_empty(t.shape if want else 0, dtype=dtype) for t, want in pairs)


def _allocate(*args: Any) -> Outputs:
    *leaves, _, reduction, _, _, wanted = args
    loss = leaves[0].new_empty(
        leaves[0].shape[:1] if reduction == "none" else (), dtype=torch.float32
    )
    return loss, *_empty_gradients(leaves, wanted, torch.float32)


def _check_backward_shapes(*args: Any) -> None:
    *inputs, grad, early = args
    _check_shapes(*inputs)
    hidden, reduction = inputs[0], inputs[4]
    shape = (known(hidden.shape[0]),) if reduction == "none" else ()
    check_tensor(
        "grad", grad, shape, torch.promote_types(hidden.dtype, torch.float32), hidden.device
    )
    for name, leaf, found in zip(_LEAVES, inputs[:3], early, strict=True):
        if leaf is not None:
            check_tensor(f"early {name}", found, leaf.shape, torch.float32, hidden.device)


def _reference_backward(*args: Any) -> Outputs:
    hidden, weight, bias, *rest, _, grad, _ = args

    def loss(*leaves: Any) -> Outputs:
        return reference.vocab_cross_entropy(*leaves, *rest)

    return tuple(reference_gradients(loss, (hidden, weight, bias), [grad]))


def _save(args: Sequence[Any], results: Outputs) -> tuple[Sequence[Tensor | None], Any]:
    early = [grad if taken else None for grad, taken in zip(results[1:], args[7], strict=True)]
    return (*args[:4], *early), args[4:7]


def _gradients(
    kept: Sequence[Any], options: Any, grads: Sequence[Any], needs: Sequence[bool]
) -> Outputs:
    args = (*kept[:4], *options, list(needs), grads[0], list(kept[4:]))
    # The last pass to read the early gradients may scale them in place.
    if not (torch.is_grad_enabled() or is_compiling() or backward_keeps_graph()) and (
        found := _backward_in_place.call_eagerly(*args)
    ):
        return found
    return _backward(*args)


_ARGUMENTS = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor target, str reduction, "
    "float label_smoothing, int ignore_index, bool[] gradients"
)

_BACKWARD = f"({_ARGUMENTS}, Tensor grad, Tensor?[] early) -> (Tensor, Tensor, Tensor)"

_backward_in_place = NativeOp(f"vocab_cross_entropy_backward_in_place{_BACKWARD}")
_backward = Op(
    f"vocab_cross_entropy_backward{_BACKWARD}",
    fake=lambda *args: _empty_gradients(args[:3], args[7], args[0].dtype),
    reference=_reference_backward,
    check_shapes=_check_backward_shapes,
    check_values=_check_values,
    needs_cuda_build=True,
)

_forward = Op(
    f"vocab_cross_entropy({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    fake=_allocate,
    reference=lambda *args: reference.vocab_cross_entropy(*args[:-1]),
    check_shapes=_check_shapes,
    check_values=_check_values,
    needs_cuda_build=True,
    gradient=Gradient(inputs=3, outputs=1, save=_save, backward=_gradients),
)
