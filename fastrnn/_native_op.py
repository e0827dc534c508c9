"""An op's native side, which checks its arguments, allocates and launches in one call."""

import re
from ast import literal_eval
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fastrnn import _backend
from fastrnn._torch_internals import is_subclass_like, pytree, wrap_dispatch

# As `Kind` in csrc/torch/python.h.
_KINDS = {"Tensor": "T", "int": "i", "SymInt": "i", "bool": "b", "float": "f", "str": "s"}
_PARAMETER = re.compile(r"(\w+)(\??)(\[\])?(?: (\w+))?(?:=(.+))?")


class Parameter(NamedTuple):
    name: str
    kind: str  # A letter, then "?" if it may be None, then "*" if it is a list of such.
    default: Any


def _parameters(listing: str) -> list[Parameter]:
    found = []
    for item in listing.strip("()").split(", "):
        kind, optional, many, name, default = _PARAMETER.fullmatch(item).groups()  # type: ignore[union-attr]
        letters = _KINDS[kind] + optional + "*" * bool(many)
        found.append(Parameter(name, letters, default and literal_eval(default)))
    return found


def _decline(*args: Any) -> None:
    return None


class NativeOp:
    """`FASTRNN_OP(name)` in csrc/torch/ops/, for a schema in torch's notation.

    `call` takes every argument by position. It returns the results as a tuple, or None if there is
    no kernel for the call or an argument is invalid.

    `call_eagerly` also returns None whenever skipping torch's dispatcher would be noticed, or would
    misread a tensor, and when the reference was asked for. It returns True if a tensor needs a
    gradient, and the first one's device and dtype have kernels. Dynamo cannot trace either.

    explain: raises the error for arguments that the op declined in a compiled graph.
    """

    def __init__(
        self,
        schema: str,
        explain: Callable[..., NoReturn] | None = None,
        needs_cuda_build: bool = False,
    ) -> None:
        name, arguments, results = re.split(r"\(|\) -> \(?", schema)
        self.parameters = _parameters(arguments)
        self.call: Callable[..., Any] = _decline
        self.call_eagerly: Callable[..., Any] = _decline
        self._binding, self._explain = None, explain
        try:
            native = _backend.native()
        except ImportError:  # `_backend.reason_unavailable` reports it.
            return
        kinds = ("".join(p.kind for p in each) for each in (self.parameters, _parameters(results)))
        self._binding, self.call_eagerly, self.call = native.bind(
            name, *kinds, explain, needs_cuda_build
        )

    def register(self, namespace: str, name: str) -> None:
        """Makes this the CPU and CUDA kernel of a dispatcher's op that has the same schema.

        A compiled graph's call of that op then skips the dispatcher, unless something watches it.
        """
        if self._binding is None:
            return
        native = _backend.native()
        native.register(self._binding, namespace, name)
        wrap_dispatch(
            getattr(getattr(torch.ops, namespace), name).default,
            lambda dispatch: native.shortcut(self._binding, partial(self._dispatch, dispatch)),
        )

    def with_defaults(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher leaves out trailing arguments that have their defaults."""
        return *args, *(parameter.default for parameter in self.parameters[len(args) :])

    def _dispatch(self, dispatch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return dispatch(*args, **kwargs)
        except RuntimeError:
            tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor)]
            if kwargs or self._explain is None or any(map(is_subclass_like, tensors)):
                raise
        # The dispatcher has lost the error's type, so the call is made again without it.
        args = self.with_defaults(args)
        with torch.no_grad():
            results = self.call(*args) or self._explain(*args)
        return results[0] if len(results) == 1 else results
