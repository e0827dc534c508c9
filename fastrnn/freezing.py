"""Copies a model for inference, with its recurrent weights packed once."""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fastrnn._drop_in import Converted, current_weights
from fastrnn.conversion import change_all, convert_module, is_recurrent
from fastrnn.modules.cells import cell_weights
from fastrnn.modules.frozen import FROZEN_CLASSES, freeze_in_place
from fastrnn.modules.packed import Frozen, frozen_subclass
from fastrnn.reference.formats import STORAGE


def freeze[Model: nn.Module](model: Model, dtype: torch.dtype = torch.float32) -> Model:
    """A copy of `model` for inference, whose recurrent layers and cells hold packed weights.

    `model` is left as it is. The copy is in eval mode and has no trainable parameters. Its calls
    keep their signatures, and its inputs, states and outputs keep the model's dtype. A warning
    names each recurrent module that cannot be frozen, with the reason.

    Args:
        dtype: of the packed weights: `torch.float32`, `torch.bfloat16` or, on CPU, `torch.int8`.
            What enters a matmul is rounded to it; gates and states stay float32. int8 needs no
            calibration data: a matrix that it would harm is kept in bfloat16, as `print` shows.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if not isinstance(dtype, torch.dtype) or dtype not in STORAGE:
        raise ValueError(f"dtype must be {', '.join(map(str, STORAGE))}, got {dtype!r}")
    with torch.inference_mode(False), torch.no_grad():
        frozen = _copy(model).eval()
        for module in list(frozen.modules()):
            # Our models pack the weights that their own kernels read.
            if freeze_own := getattr(module, "_fastrnn_freeze", None):
                freeze_own(dtype)
        if not change_all(frozen, is_recurrent, lambda module: _freeze(module, dtype)):
            warnings.warn(
                f"fastrnn found nothing to freeze: this {type(model).__name__} has no recurrent "
                "layer or cell",
                stacklevel=2,
            )
    for parameter in frozen.parameters():
        parameter.requires_grad_(False)
    return frozen


def _copy[Model: nn.Module](model: Model) -> Model:
    """`deepcopy` refuses a computed tensor, such as the weight that `weight_norm` keeps."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in (*vars(module).values(), *module._buffers.values()):
            for item in value if isinstance(value, (list, tuple)) else [value]:
                if isinstance(item, Tensor) and not item.is_leaf:
                    memo[id(item)] = item.detach().clone()
    return copy.deepcopy(model, memo)


def _freeze(module: Any, format: torch.dtype) -> None:
    if isinstance(module, Frozen):
        if module._fastrnn_format != format:
            freeze_in_place(module, type(module), format, _weights(module))  # type: ignore[arg-type]
        return
    convert_module(module)
    _settle(module)
    kind = type(module)
    ours: Any = next(frozen for usual, frozen in FROZEN_CLASSES.items() if issubclass(kind, usual))
    own = kind.__bases__[0] if Converted in kind.__bases__ else kind
    frozen = ours if kind in FROZEN_CLASSES else frozen_subclass(own, ours)
    freeze_in_place(module, frozen, format, _weights(module))


def _settle(module: nn.Module) -> None:
    """Turns each tensor that a hook or a parametrization computes into a plain parameter."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, (WeightNorm, SpectralNorm, BasePruningMethod)):
            hook.remove(module)
            del module._forward_pre_hooks[key]
    if parametrize.is_parametrized(module):
        # torch's own removal would change the class, which the original module shares.
        values = {name: getattr(module, name) for name in module.parametrizations}  # type: ignore[union-attr]
        module.__class__ = type(module).__bases__[0]
        del module._modules["parametrizations"]
        for key, loader in list(module._load_state_dict_pre_hooks.items()):
            # `weight_norm` leaves one that renames old keys to its own, and cannot be pickled.
            if getattr(loader, "hook", loader).__module__ == parametrizations.__name__:
                del module._load_state_dict_pre_hooks[key]
        for name, value in values.items():
            setattr(module, name, nn.Parameter(value))


def _weights(module: Any) -> dict[str, Tensor]:
    if isinstance(module, nn.RNNCellBase):
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        return dict(zip(names, cell_weights(module), strict=False))  # type: ignore[arg-type]
    groups = module.all_weights if isinstance(module, Frozen) else current_weights(module)
    flat = [weight for group in groups for weight in group]
    return dict(zip(module._flat_weights_names, flat, strict=True))
