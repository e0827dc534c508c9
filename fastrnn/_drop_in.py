"""What our subclasses of torch's recurrent modules share, whatever their cell."""

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Proxy

from fastrnn import _backend
from fastrnn._op import wants_reference
from fastrnn._torch_internals import let_dynamo_trace
from fastrnn.reference.cells import CELLS

# Each of torch's classes, and the class that stands in for it.
REPLACEMENTS: dict[type[nn.Module], type["DropIn"]] = {}


class Converted:
    """Marks a class that `convert` derived from a user's class and one of ours."""

    __slots__ = ()


class DropIn(nn.Module):
    """The first base of `class Ours(DropIn, nn.Theirs, replaces=nn.Theirs)`.

    `convert` changes only an object's class, so a subclass must work with no state beyond that of
    torch's class. Its own names start with `_fastrnn`, to stay clear of those in users' subclasses.
    """

    # The options that torch's class lacks. A false value switches one off.
    _fastrnn_options: ClassVar[tuple[str, ...]] = ()
    # Whether attributes of those names are our options. On a converted module they are the user's.
    _fastrnn_has_options = False

    def __init_subclass__(cls, replaces: type[nn.Module] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if replaces:
            REPLACEMENTS[replaces] = cls

    def extra_repr(self) -> str:
        used = [f"{name}={value}" for name, value in options_in_use(self).items()]
        return ", ".join([super().extra_repr(), *used])

    def __prepare_scriptable__(self) -> NoReturn:
        # Returning torch's module would make `torch.jit.script` put it into the caller's model.
        raise TypeError(
            f"TorchScript cannot compile fastrnn's {type(self).__name__}; call "
            "fastrnn.revert(model) first"
        )


let_dynamo_trace(DropIn)


class DropInLayers(DropIn, nn.RNNBase):
    """A `DropIn` for nn.LSTM, nn.GRU or nn.RNN."""

    def flatten_parameters(self) -> None:
        """Moves the weights into one storage where cuDNN will read them. Our kernels need none."""
        if not is_compiling() and _wants_flat_weights(self):
            super().flatten_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_flat_weights" in state:
            super().__setstate__(state)
        else:  # Pickled by 0.1.0.
            super().__setstate__(state | {"_flat_weights": [], "_fastrnn_has_options": True})
            self._init_flat_weights()


def set_options(module: DropIn, **options: Any) -> None:
    if any(options.values()) or not isinstance(module, Converted):
        vars(module).update(options, _fastrnn_has_options=True)


def drop_options(module: DropIn) -> None:
    if vars(module).pop("_fastrnn_has_options", False):
        for name in module._fastrnn_options:
            delattr(module, name)


def options_in_use(module: DropIn) -> dict[str, Any]:
    names = module._fastrnn_options if module._fastrnn_has_options else ()
    return {name: getattr(module, name) for name in names if getattr(module, name)}


def weights_named(module: DropIn, names: Sequence[str]) -> list[Any]:
    """As `getattr`, which takes longer to find a parameter than a small layer takes to run."""
    stored, own = module._parameters, module.__dict__
    return [
        stored[name] if name in stored and name not in own else getattr(module, name, None)
        for name in names
    ]


def current_weights(module: DropInLayers) -> list[list[Any]]:
    """The weights that torch's `forward` would use, for each layer and direction.

    Those are `_flat_weights`, which libraries edit, unless a weight was replaced under its name.
    """
    flat, named = module._flat_weights, weights_named(module, module._flat_weights_names)
    for weight, known in zip(named, module._flat_weight_refs):  # noqa: B905 (it costs more)
        if weight is not None and (known is None or known() is not weight):
            flat = _replaced_weights(module, named)
            break
    size = len(module._all_weights[0])
    if size == len(flat):
        return [flat]
    return [flat[first : first + size] for first in range(0, len(flat), size)]


def _replaced_weights(module: DropInLayers, named: list[Any]) -> list[Any]:
    if is_compiling() or wants_reference():
        return named
    # A computed weight is not kept without need: it would hold its graph, and stop `deepcopy`.
    if all(isinstance(weight, nn.Parameter) for weight in named) or _wants_flat_weights(module):
        module._init_flat_weights()
        return module._flat_weights
    return named


def _wants_flat_weights(module: DropInLayers) -> bool:
    first = next(iter(module._flat_weights), None)
    return (
        isinstance(first, Tensor)
        and first.is_cuda
        and _backend.prefers_torch(first, CELLS[module.mode].cpu_only(module.proj_size > 0))
    )


def record_as_leaf(module: DropIn, input: Proxy, *args: Any, **kwargs: Any) -> Any:
    """Under `torch.fx.symbolic_trace`, records one call of the module, as for torch's own."""
    tracer: Any = input.tracer
    plain = type(module).forward.__module__.startswith("fastrnn.modules.")
    # The tracer has already run the hooks and a subclass's `forward`. The call would repeat them.
    if not plain or module is tracer.root or module._forward_hooks or module._forward_pre_hooks:
        raise torch.fx.proxy.TraceError(
            f"torch.fx traces fastrnn's {type(module).__name__} only as a child module with no "
            "hooks and no forward of its own; call fastrnn.revert(model) first"
        )
    given = {k: value for k, value in kwargs.items() if value is not None and value is not False}
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (input, *args), given)
