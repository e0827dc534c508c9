"""What every frozen module shares: weights that are held packed, and only packed."""

import types
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fastrnn.ops.rnn.frozen import refuse_int8_on
from fastrnn.reference.formats import FORMATS, holds_in_int8, pack, packed_shape, unpack

# Fewer raw inputs than this are often hand-made features of any range, and their matmul is cheap.
_FEWEST_INT8_INPUTS = 128


class Matrix(NamedTuple):
    """A weight of a frozen module."""

    buffer: str  # The name of its packed form.
    shape: tuple[int, int]
    gates: int
    raw: bool  # Whether it meets the module's own input.
    bounded: bool  # Whether it meets only values within [-1, 1].

    @classmethod
    def of(
        cls, name: str, weight: Tensor, gates: int = 1, raw: bool = False, bounded: bool = True
    ) -> Self:
        rows, columns = weight.shape
        return cls(
            name.replace("weight", "packed"), (rows, columns), gates, raw, bounded and not raw
        )

    def pack(self, weight: Tensor, format: torch.dtype) -> Tensor:
        """A weight that int8 would harm gets bfloat16 instead."""
        narrow = self.raw and self.shape[1] < _FEWEST_INT8_INPUTS
        if format == torch.int8 and (narrow or not holds_in_int8(weight, self.bounded)):
            format = torch.bfloat16
        return pack(weight, format, self.gates)


class Frozen(nn.Module):
    """The first base of a class that `freeze` gives to modules."""

    _fastrnn_format: torch.dtype
    _fastrnn_matrices: dict[str, Matrix]  # By the weight's usual name.
    _fastrnn_like: Tensor  # An empty buffer, which has the model's dtype and device.

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("_fastrnn_matrices", ()):
            return _unpacked(self, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_fastrnn_matrices", ()):
            _refuse_change(self, name)
        nn.Module.__setattr__(self, name, value)

    def reset_parameters(self) -> NoReturn:
        _refuse_change(self, "its weights")

    def extra_repr(self) -> str:
        kinds = {
            n: FORMATS[getattr(self, m.buffer).dtype] for n, m in self._fastrnn_matrices.items()
        }
        wider = {name: kind for name, kind in kinds.items() if kind != self._fastrnn_format}
        formats = {"frozen": self._fastrnn_format, **wider}
        return ", ".join([super().extra_repr(), *(f"{n}={kind}" for n, kind in formats.items())])

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError("TorchScript cannot compile a frozen module; use torch.export")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (
            _allocate,
            type(self).__dict__.get("_fastrnn_bases", (type(self),)),
            self.__getstate__(),
        )

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, *reports: Any
    ) -> None:
        """Takes packed weights, or ordinary ones, which it packs."""
        for name, matrix in self._fastrnn_matrices.items():
            key, held = prefix + matrix.buffer, self._buffers[matrix.buffer]
            assert held is not None
            if flaw := _flaw(self._fastrnn_format, matrix, state, prefix + name, key):
                reports[-1].append(flaw)
                state.pop(prefix + name, None)
                state[key] = held
            elif prefix + name in state:
                state[key] = matrix.pack(state.pop(prefix + name), self._fastrnn_format)
            if key in state and state[key].dtype != held.dtype:
                self._buffers[matrix.buffer] = torch.empty_like(state[key], device=held.device)
        super()._load_from_state_dict(state, prefix, metadata, *reports)


def _flaw(
    format: torch.dtype, matrix: Matrix, state: Mapping[str, Any], plain: str, packed: str
) -> str | None:
    """Why a state dict's entry for this matrix cannot be loaded."""
    if plain in state and packed in state:
        return f"both {plain} and {packed} are given"
    key = plain if plain in state else packed
    if key not in state:
        return None
    if not isinstance(given := state[key], Tensor):
        return f"{key} must be a tensor, got {type(given).__name__}"
    shape: tuple[int, ...] = matrix.shape
    if key == packed:
        found = FORMATS.get(given.dtype)
        if found is None or found not in (format, torch.bfloat16 if format == torch.int8 else None):
            return (
                f"{key} is packed as {found or given.dtype}, but the module is frozen to {format}"
            )
        shape = packed_shape(found, matrix.shape, matrix.gates)
    if given.shape != shape:
        return f"size mismatch for {key}: expected {list(shape)}, got {list(given.shape)}"
    return None


def _unpacked(module: Frozen, name: str) -> Tensor:
    matrix, dtype = module._fastrnn_matrices[name], module._fastrnn_like.dtype
    packed = getattr(module, matrix.buffer)
    if is_compiling():
        return unpack(packed, matrix.shape, matrix.gates).to(dtype)
    with torch.inference_mode():  # So that a write to the copy raises, rather than being lost.
        return unpack(packed, matrix.shape, matrix.gates).to(dtype)


def _refuse_change(module: Frozen, what: str) -> NoReturn:
    raise RuntimeError(
        f"this {type(module).__name__} is frozen, so {what} cannot be set; use load_state_dict, or "
        "change the original model and freeze it again"
    )


def hold_packed(
    module: nn.Module,
    kind: type[Frozen],
    format: torch.dtype,
    weights: Mapping[str, Tensor],
    matrices: dict[str, Matrix],
) -> None:
    """Makes `module` a `kind`, with the `matrices` among its `weights` packed."""
    like = weights[next(iter(matrices))].new_empty(0)
    if format == torch.int8 and not (like.is_cpu or like.is_meta):
        refuse_int8_on(like.device)
    for name, weight in weights.items():
        for store in (vars(module), module._parameters, module._buffers):
            store.pop(name, None)
        if name in matrices:
            module._buffers[matrices[name].buffer] = matrices[name].pack(weight, format)
        else:  # A copy, since the weights may share one storage.
            module._parameters[name] = nn.Parameter(weight.detach().clone(), requires_grad=False)
    module.register_buffer("_fastrnn_like", like, persistent=False)
    vars(module).update(_fastrnn_format=format, _fastrnn_matrices=matrices)
    module.__class__ = kind


@cache
def frozen_subclass(own: type, ours: type[Frozen]) -> Any:
    """A class that keeps the methods of a user's class, and puts `ours` beneath them."""
    namespace = {
        "__module__": own.__module__,
        "__qualname__": own.__qualname__,
        "__doc__": own.__doc__,
        "__reduce_ex__": Frozen.__reduce_ex__,
        "_fastrnn_bases": (own, ours),
    }
    return types.new_class(own.__name__, (own, ours), exec_body=lambda body: body.update(namespace))


def _allocate(*bases: Any) -> Any:  # Pickles name this.
    return object.__new__(frozen_subclass(*bases) if len(bases) == 2 else bases[0])
