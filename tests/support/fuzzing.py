"""How the fuzz tests make an argument invalid, and how often."""

import os

import torch

TRIALS = int(os.environ.get("FASTRNN_TEST_TRIALS", "100"))
CLEAR_ERRORS = (ValueError, TypeError, IndexError, NotImplementedError)


def trials(backend_name):
    return TRIALS // 4 if backend_name == "emulated" else TRIALS


def damage(value, draw):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return draw.choice([-1, 0, value - 1, value + 1, value + 1000])
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_floating_point() and value.numel() and draw.random() < 0.7:
        flat = value.flatten().clone()
        at = draw.randrange(len(flat))
        shifts = [-(2**62), -1000, -2, -1, 1, 2, 1000, 2**32, 2**62]
        flat[at] = ~flat[at] if value.dtype == torch.bool else flat[at] + draw.choice(shifts)
        return flat.view(value.shape)
    axis = draw.randrange(value.dim()) if value.dim() else None
    changes = [lambda: value[None], lambda: value.to(draw.choice([torch.int32, torch.float16]))]
    if axis is not None and value.shape[axis]:
        changes += [
            lambda: value.narrow(axis, 0, draw.choice([0, value.shape[axis] - 1])).clone(),
            lambda: torch.cat([value, value], axis),
            lambda: value.select(axis, 0).clone(),
            lambda: torch.stack([value, value], -1)[..., 0],
        ]
    return draw.choice(changes)()
