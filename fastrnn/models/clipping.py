"""An optimiser's step with gradient clipping, which a CUDA graph can hold."""

import torch
from torch import Tensor, nn


def clipped_step(optimizer: torch.optim.Optimizer, clip: float, examples: float) -> Tensor:
    """Step on the gradients divided by `examples`, and then scaled to a norm of at most `clip`.

    Returns 1 if the step was skipped because they were not finite, and otherwise 0. The optimiser
    must be fused: its hooks for loss scaling do all this in that pass, and never synchronise.
    """
    if not optimizer.defaults.get("fused"):
        raise ValueError("optimizer must be made with fused=True")
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    grads = [weight.grad for weight in weights if weight.grad is not None]
    norm = nn.utils.get_total_norm(grads, foreach=True)
    skip = (~norm.isfinite()).float()
    optimizer.grad_scale = (norm / clip).clamp(min=examples)  # type: ignore[attr-defined]
    optimizer.found_inf = skip  # type: ignore[attr-defined]
    optimizer.step()
    return skip
