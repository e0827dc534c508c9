"""Swaps `nn.LSTM` for `fastrnn.LSTM` throughout a model, and back."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from fastrnn.modules import EXTRAS, LSTM

# A subclass that defines only these behaves as its base does once it is built.
_SET_UP_ONLY = {"__init__", "reset_parameters", "extra_repr"}


def convert(model: nn.Module) -> Any:
    """Replace every `nn.LSTM` in `model` with a `fastrnn.LSTM`, in place, and return the model.

    The replacements share the parameters, buffers and hooks, so an existing optimiser keeps
    working. If `model` is itself an `nn.LSTM`, its replacement is returned. A subclass with its own
    `forward` or other methods is left alone, and a warning names it.
    """

    def adjust(module: Any) -> None:
        vars(module).update(EXTRAS)
        del vars(module)["_flat_weights"]

    return _replace_all(model, nn.LSTM, LSTM, adjust)


def revert(model: nn.Module) -> Any:
    """The inverse of `convert`: the way to tools that know only `nn.LSTM`, such as ONNX export.

    A module that uses an option which `nn.LSTM` lacks is left alone, and a warning names it.
    """

    def adjust(module: Any) -> None:
        for name in EXTRAS:
            del vars(module)[name]

    return _replace_all(model, LSTM, nn.LSTM, adjust)


def _replace_all(
    model: nn.Module, source: type[nn.Module], target: type, adjust: Callable[[Any], None]
) -> nn.Module:
    replacements: dict[nn.Module, nn.Module] = {}
    for name, module in model.named_modules():
        if not isinstance(module, source):
            continue
        if lost := _would_lose(module, source):
            warnings.warn(
                f"fastrnn left {name or 'the model'} ({type(module).__name__}) as it is: replacing "
                f"it would lose its {', '.join(lost)}",
                stacklevel=3,
            )
            continue
        kind: Any = target
        if parametrize.is_parametrized(module):  # Its class holds the parametrized properties.
            kind = type(f"Parametrized{target.__name__}", (target,), dict(vars(type(module))))
        replacements[module] = replacement = kind.__new__(kind)
        vars(replacement).update(vars(module))
        vars(replacement).pop("_compiled_call_impl", None)  # It is bound to the old module.
        adjust(replacement)
        replacement._init_flat_weights()
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in replacements:
                parent._modules[name] = replacements[child]
    return replacements.get(model, model)


def _would_lose(module: nn.Module, base: type) -> list[str]:
    kinds = parametrize.type_before_parametrizations(module).__mro__
    added = {
        name
        for kind in kinds
        if kind not in base.__mro__
        for name, value in vars(kind).items()
        if name not in _SET_UP_ONLY and (callable(value) or not name.startswith("_"))
    }
    added |= {"forward"} & vars(module).keys()
    if base is LSTM:
        added |= {name for name in EXTRAS if getattr(module, name)}
    return sorted(added)
