"""Changes torch's recurrent modules into ours throughout a model, and back, in place."""

import inspect
import types
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

import fastrnn.modules  # noqa: F401 (it fills REPLACEMENTS)
from fastrnn._drop_in import REPLACEMENTS, Converted, DropIn, drop_options, options_in_use

_RECURRENT_NAMES = {stock.__name__ for stock in REPLACEMENTS}
# torch's `forward` calls these and ours does not, so a subclass's own would be passed over.
_STEPS_OF_FORWARD = {
    "_update_flat_weights",
    "check_forward_args",
    "check_hidden_size",
    "check_input",
    "permute_hidden",
}


class _CannotChange(Exception):
    """Says why a module keeps its class."""


def convert[Model: nn.Module](model: Model) -> Model:
    """Make each of torch's recurrent layers and cells in `model` ours, in place. Returns `model`.

    Only each module's class changes, so references, hooks, parametrizations and optimisers still
    hold. An instance of a subclass keeps its own methods, and its `super().forward` is then ours.
    A warning names each recurrent module that is left as it is, with the reason.
    """
    if not change_all(model, is_recurrent, convert_module):
        warnings.warn(
            f"fastrnn found nothing to convert: no module of this {type(model).__name__} is one of "
            "torch's recurrent layers or cells",
            stacklevel=2,
        )
    return model


def revert[Model: nn.Module](model: Model) -> Model:
    """The inverse of `convert`: the way to tools that match torch's exact class.

    A module that uses an option which torch's class lacks is left as it is, with a warning.
    """
    change_all(model, lambda module: isinstance(module, DropIn), _revert)
    return model


def change_all(
    model: nn.Module, wanted: Callable[[nn.Module], bool], change: Callable[[Any], None]
) -> bool:
    """Returns whether any module was `wanted`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    found = [(name, module) for name, module in model.named_modules() if wanted(module)]
    for name, module in found:
        try:
            change(module)
        except _CannotChange as reason:
            warnings.warn(
                f"fastrnn left {name or 'the model'} ({_class_name(module)}) as it is: {reason}",
                stacklevel=3,
            )
    return bool(found)


def _class_name(module: nn.Module) -> str:
    scripted = isinstance(module, torch.jit.ScriptModule)
    return str(getattr(module, "original_name", "")) if scripted else type(module).__name__


def _is_quantised(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.ao.")


def is_recurrent(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule) or _is_quantised(module):
        return _class_name(module) in _RECURRENT_NAMES
    return isinstance(module, (nn.RNNBase, nn.RNNCellBase))


def convert_module(module: nn.Module) -> None:
    if isinstance(module, DropIn):
        return
    if isinstance(module, torch.jit.ScriptModule):
        raise _CannotChange("it is compiled to TorchScript; convert the Python model instead")
    if _is_quantised(module):
        raise _CannotChange("it is quantised; convert the floating-point model instead")
    if "forward" in vars(module):
        raise _CannotChange("its forward was replaced on the object; convert before that is done")
    module.__class__ = _counterpart(type(module), _converted_class)


def _revert(module: DropIn) -> None:
    if hasattr(module, "_fastrnn_format"):
        raise _CannotChange("it is frozen; revert the model that it was frozen from")
    if used := options_in_use(module):
        raise _CannotChange(f"torch's class would lose its {', '.join(used)}")
    original = _counterpart(type(module), _original_class)
    drop_options(module)
    module.__class__ = original
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()


def _counterpart(kind: type, of_plain: Callable[[type], type]) -> Any:
    if kind.__module__ != parametrize.__name__:
        return of_plain(kind)
    # This class holds the parametrized properties, and torch finds the module's own beneath it.
    return type(kind.__name__, (of_plain(kind.__bases__[0]),), dict(vars(kind)))


def _original_class(kind: type) -> type:
    if Converted in kind.__bases__:
        return kind.__bases__[0]
    for stock, ours in REPLACEMENTS.items():
        if kind is ours:
            return stock
    raise _CannotChange("its class was written as a subclass of fastrnn's")


@cache
def _converted_class(kind: type) -> type:
    """Ours for torch's own class. For a user's, one that puts ours between theirs and torch's."""
    stock = next((stock for stock in REPLACEMENTS if issubclass(kind, stock)), None)
    if stock is None:
        raise _CannotChange("fastrnn has no such module")
    if kind is stock:
        return REPLACEMENTS[stock]
    _check_subclass(kind, stock)
    namespace = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__doc__": kind.__doc__,
        "__reduce_ex__": _reduce,
    }
    bases = (kind, REPLACEMENTS[stock], Converted)
    try:
        return types.new_class(kind.__name__, bases, exec_body=lambda body: body.update(namespace))
    except Exception as error:  # A metaclass or `__init_subclass__` may raise anything.
        raise _CannotChange(f"its class cannot be subclassed ({error})") from None


def _check_subclass(kind: type, stock: type) -> None:
    own = [
        item for base in kind.__mro__[: kind.__mro__.index(stock)] for item in vars(base).items()
    ]
    names = {name for name, _ in own}
    if steps := sorted(name for name in names & _STEPS_OF_FORWARD if hasattr(stock, name)):
        raise _CannotChange(f"fastrnn's forward would not call its {', '.join(steps)}")
    if "forward" in names and not any(_may_call_super_forward(*item) for item in own):
        raise _CannotChange("its own forward never calls super().forward")


def _may_call_super_forward(name: str, method: Any) -> bool:
    def names_in(code: types.CodeType) -> set[str]:
        inner = (names_in(item) for item in code.co_consts if isinstance(item, types.CodeType))
        return set(code.co_names).union(*inner)

    function = inspect.unwrap(method) if inspect.isfunction(method) else method
    if not inspect.isfunction(function) or function.__name__ != name:
        return name == "forward"  # A decorator hides its code.
    return {"super", "forward"} <= names_in(function.__code__)


def _reduce(module: nn.Module, protocol: int) -> Any:
    """Pickles a converted class, which has no name of its own, as the user's class."""
    kind = type(module)
    made = next(base for base in kind.__mro__ if Converted in base.__bases__)
    make, args, *rest = super(made, module).__reduce_ex__(max(protocol, 2))  # type: ignore[arg-type]
    if make is made:
        return _construct, (_original_class(made), *args), *rest
    if make.__name__ == "__newobj__" and args[0] is made:
        return _allocate, (_original_class(made), *args[1:]), *rest
    return make, args, *rest


# Pickles name these two.


def _allocate(original: type, *args: Any) -> Any:
    kind: Any = _converted_class(original)
    return kind.__new__(kind, *args)


def _construct(original: type, *args: Any) -> Any:
    return _converted_class(original)(*args)
