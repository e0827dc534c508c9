"""Detects values that a reentrant checkpoint cuts off from their gradient.

Such a checkpoint runs its function without gradients, and then connects only the bare tensors among
its results. It offers no hook and, for a container among them, gives no warning.
"""

import sys
from types import FrameType

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastrnn._torch_internals import forward_gradients_enabled, pytree

ADVICE = (
    "this Ragged was made inside checkpoint(use_reentrant=True), which passes no gradient through "
    "it. Pass use_reentrant=False, or give and return its values as a tensor"
)


def in_checkpoint_that_needs_gradients() -> bool:
    # Only an autograd.Function's forward and inference mode turn forward-mode gradients off.
    if is_dynamo_compiling() or forward_gradients_enabled() or torch.is_inference_mode_enabled():
        return False
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_qualname == "CheckpointFunction.forward" and _needs_gradients(frame):
            return True
        frame = frame.f_back
    return False


def _needs_gradients(forward: FrameType) -> bool:
    ctx, args = forward.f_locals.get("ctx"), forward.f_locals.get("args", ())
    if any(getattr(ctx, "needs_input_grad", ())):
        return bool(ctx.next_functions)  # type: ignore[union-attr]  # Empty under no_grad.
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in pytree.tree_leaves(args))
