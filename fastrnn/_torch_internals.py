"""All that fastrnn needs from torch and has no public way to get.

tests/pytorch/test_internals.py has a test for each name here, and finds any private name elsewhere.
The attributes that a subclass of nn.RNNBase inherits are not counted.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import functional_tensor
from torch.autograd import forward_ad
from torch.utils import _pytree

from fastrnn._imports import when_imported

# What is watching or transforming the ops. Each takes a fraction of its public wrapper's time.
is_tracing = torch._C._is_tracing
transforms_active = torch._C._are_functorch_transforms_active
any_autocast_enabled = torch._C._is_any_autocast_enabled
forward_gradients_enabled = torch._C._is_fwd_grad_enabled
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
saved_tensor_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, False)

# Of a tensor. The first is also true of every tensor while a dispatch mode is on.
is_subclass_like = torch._C._dispatch_isTensorSubclassLike
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
is_zero_tensor = Tensor._is_zerotensor

assert_on_device = torch._assert_async
assume = torch._check
add_to_each = torch._foreach_add
lerp_each = torch._foreach_lerp_
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # Absent without CUDA.
no_autocast = torch._C._DisableAutocast
never_compiled = torch._disable_dynamo
pytree = _pytree
register_namedtuple = _pytree._register_namedtuple
# What the compiler and export trace with.
FunctionalTensor = functional_tensor.FunctionalTensor
FunctionalTensorMode = functional_tensor.FunctionalTensorMode


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def compiling_ahead_of_time() -> bool:
    """Whether AOTInductor is at work, during which `torch.compiler.is_exporting()` is True too."""
    inductor = sys.modules.get("torch._inductor.virtualized")
    return inductor is not None and inductor.V.aot_compilation is True


def wrap_dispatch(op: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Calling this overload from Python then calls `wrap(what enters the dispatcher)`."""
    op._op = wrap(op._op)


def bare_function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    """The `apply` of a new `autograd.Function`, with no Python between torch and either method.

    It does not work under torch.func.
    """
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    function._backward_cls.apply = backward
    return super(torch.autograd.Function, function).apply


def facts_for_native_code() -> dict[str, Any]:
    """For `learn_torch` in csrc/torch/eager.cpp."""
    specimen = torch.empty(0, device="cpu")
    quiet = (
        torch.autograd._profiler_enabled,
        torch._C._is_torch_function_mode_enabled,
        is_tracing,
        transforms_active,
    )
    return {
        "tensor_type": Tensor,
        "parameter_type": torch.nn.Parameter,
        "is_subclass_like": is_subclass_like,
        "probes": [
            *((probe, False) for probe in quiet),
            (partial(getattr, forward_ad, "_current_level"), -1),
        ],
        "specimen": specimen,
        "specimen_address": specimen._cdata,
    }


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
