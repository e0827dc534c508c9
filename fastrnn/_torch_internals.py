"""What a drop-in needs from torch and has no public way to get. Each part has its own test."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

import torch

from fastrnn._imports import when_imported


def let_dynamo_trace(kind: type) -> None:
    """Dynamo refuses every subclass of nn.LSTM, nn.GRU and nn.RNN. Exempt those of `kind` alone."""

    @when_imported("torch._dynamo.variables.builder")
    def _(builder: Any) -> None:
        wrap_module = builder.VariableBuilder.wrap_module

        @wraps(wrap_module)
        def wrap_ours(self: Any, value: Any) -> Any:
            if not isinstance(value, kind):
                return wrap_module(self, value)
            with builder.config.patch(allow_rnn=True):
                return wrap_module(self, value)

        builder.VariableBuilder.wrap_module = wrap_ours


def restore_in_checkpoints(capture: Callable[[], Callable[[], AbstractContextManager]]) -> None:
    """A non-reentrant checkpoint calls `capture` as it starts, and recomputes inside the result.

    torch does the same for autocast, but lets only the caller of `checkpoint` add a context.
    """

    @when_imported("torch.utils.checkpoint")
    def _(checkpoint: Any) -> None:
        initialise = checkpoint._CheckpointFrame.__init__

        @wraps(initialise)
        def initialise_with_context(self: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
            context = capture()

            def recompute_in_context(*args: Any, **kwargs: Any) -> Any:
                with context():
                    return recompute(*args, **kwargs)

            initialise(self, recompute_in_context, *args, **kwargs)

        checkpoint._CheckpointFrame.__init__ = initialise_with_context


@contextmanager
def autograd_inside_an_op() -> Iterator[None]:
    """The dispatcher calls an op's implementation with autograd switched off. Switch it on."""
    exclude, keys = torch._C._SetExcludeDispatchKeyGuard, torch.DispatchKey
    autograd = keys.AutogradFunctionality
    with exclude(autograd, False), exclude(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


def constant_when_compiled[F: Callable[..., Any]](function: F) -> F:
    """`torch.compiler.assume_constant_result`, without its second-long import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def break_graph(message: str) -> None:
    """Ends the graph that Dynamo is tracing. With `fullgraph=True`, `message` is the error."""
    torch._dynamo.graph_break(msg=message)
