"""The recipe that turns kernels and a reference into a PyTorch op.

A call takes one of three routes:

- Straight to the op's native side, which is the usual one: torch's dispatcher costs more than a
  small kernel does.
- The reference, when it is asked for, when there is no kernel for the device or dtype, and under
  forward-mode differentiation, a `torch.func` transform or ONNX export.
- `torch.ops.fastrnn.<name>`, when anything watches the dispatcher: compile, export, the profiler,
  a dispatch mode or a tensor subclass. A call that the native side declined goes here too, and gets
  its error. The compiler swaps this op for `fastrnn_native::<name>`, which has no Python in it.

The first and the last share one `Gradient`. A backward pass is itself an `Op` without a `Gradient`:
when it must be differentiated, it runs its reference, which gives second derivatives.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from fastrnn import _backend
from fastrnn._flops import count_flops
from fastrnn._native_op import NativeOp
from fastrnn._saved_indices import copy_small_indices, private_indices
from fastrnn._storage import any_freed, check_storages, check_storages_in_backward
from fastrnn._torch_internals import (
    FunctionalTensorMode,
    any_autocast_enabled,
    bare_function,
    compiling_ahead_of_time,
    in_dual_level,
    is_legacy_batched,
    is_tracing,
    never_compiled,
    saved_tensor_hooks,
    transforms_active,
)

Outputs = tuple[Any, ...]

_library = torch.library.Library("fastrnn", "DEF")
_native_library = torch.library.Library("fastrnn_native", "DEF")
_EXACT_DTYPES = {torch.bool} | {
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class Gradient:
    """How to differentiate an op's first `outputs` results by its first `inputs` arguments.

    Each of those arguments is a tensor, None, or a list of tensors. With lists spliced in, they are
    the op's *leaves*.

    save: (arguments, results) -> (tensors to keep, anything else to keep). Of the integer and
        boolean tensors, private copies are kept.
    backward: (kept tensors, the rest, a gradient or None for each output, whether each leaf needs a
        gradient) -> a gradient or None for each leaf. At least one output has a gradient.
    """

    inputs: int
    outputs: int
    save: Callable[[Sequence[Any], Outputs], tuple[Sequence[Tensor | None], Any]]
    backward: Callable[[Sequence[Any], Any, Sequence[Any], Sequence[bool]], Sequence[Tensor | None]]

    def keep(self, ctx: Any, inputs: Sequence[Any], results: Outputs, plain: bool = False) -> None:
        tensors, ctx.rest = self.save(inputs, results)
        copied = plain and copy_small_indices(tensors)
        ctx.save_for_backward(*(copied[0] if copied else private_indices(tensors)))
        if len(results) > self.outputs:
            ctx.mark_non_differentiable(*results[self.outputs :])
        ctx.set_materialize_grads(False)

    def leaf_gradients(
        self, ctx: Any, grads: Sequence[Any], needs: Sequence[bool]
    ) -> Sequence[Any]:
        if len(grads) > self.outputs:
            grads = grads[: self.outputs]
        if grads[0] is None and all(grad is None for grad in grads):
            return [None] * len(needs)
        found = self.backward(ctx.saved_tensors, ctx.rest, grads, needs)
        if False not in needs:
            return found
        return [grad if needed else None for grad, needed in zip(found, needs, strict=True)]

    def register(self, name: str) -> None:
        """Attach this gradient to the dispatcher's op, which wants it shaped like the arguments."""

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Outputs | Tensor) -> None:
            ctx.needs = [t is not None and t.requires_grad for t in _splice(inputs[: self.inputs])]
            self.keep(ctx, inputs, output if isinstance(output, tuple) else (output,))

        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            found = iter(self.leaf_gradients(ctx, grads, ctx.needs))
            return tuple(
                [next(found, None) for _ in slot] if isinstance(slot, list) else next(found, None)
                for slot in ctx.needs_input_grad
            )

        torch.library.register_autograd(name, backward, setup_context=setup_context, lib=_library)


class Op:
    """A fused op. Every callable takes the schema's arguments by position and returns a tuple.

    The first argument (or its first tensor) sets the device and dtype.

    native: the name of its `FASTRNN_OP` in csrc/torch/ops/, if not the schema's.
    fake: allocates the results.
    reference: the op in plain PyTorch. It may return None for results that only `gradient` reads.
    check_shapes: raises for bad shapes, dtypes and devices. It runs before the fake and the
        reference, and to say why the native side declined a call.
    check_values: the same for bad offsets, lengths and indices, except before the fake.
    fallback: what the registered op runs where it has no kernel. Without it, that raises.
    cpu_only: whether a GPU has no kernel for these arguments.
    only_copies: whether the kernels take integers and bools too.
    capturable: False keeps the op out of the CUDA graphs that `torch.compile` makes.
    """

    def __init__(
        self,
        schema: str,
        *,
        fake: Callable[..., Outputs],
        reference: Callable[..., Outputs],
        check_shapes: Callable[..., None],
        check_values: Callable[..., None],
        gradient: Gradient | None = None,
        needs_cuda_build: bool = False,
        fallback: Callable[..., Outputs] | None = None,
        cpu_only: Callable[..., bool] | None = None,
        only_copies: bool = False,
        capturable: bool = True,
        native: str | None = None,
    ) -> None:
        self.fake, self.reference = fake, reference
        self.check_shapes, self.check_values = check_shapes, check_values
        self.gradient, self.needs_cuda_build = gradient, needs_cuda_build
        self.fallback, self.cpu_only, self.only_copies = fallback, cpu_only, only_copies

        tags = [torch.Tag.pt2_compliant_tag, *([] if capturable else [torch.Tag.cudagraph_unsafe])]
        self.name = name = _library.define(schema, tags=tags)
        self.overload = getattr(torch.ops.fastrnn, name).default
        self.native = NativeOp(
            schema.replace(name, native or name, 1), self.explain, needs_cuda_build
        )
        self._call_eagerly = self.native.call_eagerly
        kinds = [parameter.kind for parameter in self.native.parameters]
        self._tensor_slots = [i for i, kind in enumerate(kinds) if kind in ("T", "T?")]
        self._list_slots = [i for i, kind in enumerate(kinds) if kind in ("T*", "T?*")]
        # `torch.jit.trace` cannot record these kinds.
        self._traceable = not {"b*", "T?*"} & set(kinds)
        # The compiler breaks its graph at a result of unknown size, and would trace into the op.
        dispatched = never_compiled(partial(self._dispatched)) if only_copies else self._dispatched
        for key in ("CompositeExplicitAutograd",) if fallback else ("CPU", "CUDA"):
            _library.impl(name, dispatched, key)
        _native_library.define(schema, tags=tags)
        _native_library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        self.native.register("fastrnn_native", name)
        for library in (_library, _native_library):
            torch.library.register_fake(f"{library.ns}::{name}", self._faked, lib=library)
        torch.library.register_torch_dispatch(
            self.overload, FunctionalTensorMode, self._lowered, lib=_library
        )
        count_flops(self.overload)
        if gradient:
            gradient.register(f"fastrnn::{name}")
            self._apply = _eager_function(self, gradient)

    def __call__(self, *args: Any) -> Outputs:
        if not is_dynamo_compiling():
            results = self._call_eagerly(*args)
            if results is True:
                if self.gradient and not (self.cpu_only and self._lacks_gpu_kernel(args)):
                    leaves = args[: self.gradient.inputs]
                    return self._apply(args, *(_splice(leaves) if self._list_slots else leaves))
            elif results is not None:
                return results
        if wants_reference():
            return self._refer(args)
        if not self._has_kernels(args):
            return self._dispatch(args) if self._falls_back() else self._refer(args)
        if is_compiling():
            return self._dispatch(args)
        tensors = self._readable_tensors(args)
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        # Batched tensors come from `is_grads_batched`, as in a vectorised Jacobian.
        if (tracked and self.gradient is None) or any(map(is_legacy_batched, tensors)):
            return self._refer(args)
        if not is_tracing():  # The dispatcher would word a wrong type in its own way.
            self.check_shapes(*args)
        return self._dispatch(args)

    def explain(self, *args: Any) -> NoReturn:
        """Raises the reason why the native side declined a call."""
        self._readable_tensors(args)
        if not self._has_kernels(args):
            raise NotImplementedError(
                f"fastrnn::{self.name} has no kernel for this dtype and device; the functions in "
                "`fastrnn` accept them"
            )
        self.check_shapes(*args)
        self.check_values(*args)
        raise IndexError(f"fastrnn::{self.name}: a size, offset, length or index is out of range")

    def _readable_tensors(self, args: Sequence[Any]) -> list[Tensor]:
        """The tensors among `args`. Raises if the storage of one was freed."""
        tensors = []
        for slot in self._tensor_slots:
            if (tensor := args[slot]) is not None:
                tensors.append(tensor)
        for slot in self._list_slots:
            for tensor in args[slot]:
                if tensor is not None:
                    tensors.append(tensor)
        if any_freed(tensors):
            check_storages(self._by_name(args))
        return tensors

    def _by_name(self, args: Sequence[Any]) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for argument, value in zip(self.native.parameters, args, strict=True):
            if isinstance(value, list):
                named |= {f"{argument.name}[{i}]": item for i, item in enumerate(value)}
            else:
                named[argument.name] = value
        return {f"{name} in {self.name}": value for name, value in named.items()}

    def _lacks_gpu_kernel(self, args: Sequence[Any]) -> bool:
        return self.cpu_only is not None and _backend.on_gpu(args[0]) and self.cpu_only(*args)

    def _has_kernels(self, args: Sequence[Any]) -> bool:
        like = args[0][0] if 0 in self._list_slots else args[0]
        if self._lacks_gpu_kernel(args):
            return False
        dtype = like.dtype
        if self.only_copies and dtype in _EXACT_DTYPES:
            dtype = torch.float32
        return _backend.has_kernels(like.device, dtype, self.needs_cuda_build)

    def _falls_back(self) -> bool:
        """In a graph, which would unroll the reference, and in that graph's backward pass."""
        last_pass = self.gradient is None and not torch.is_grad_enabled()
        return self.fallback is not None and (is_compiling() or is_tracing() or last_pass)

    def _refer(self, args: Sequence[Any]) -> Outputs:
        eager = not is_compiling()
        if eager:
            self._readable_tensors(args)
        self.check_shapes(*args)
        if eager and is_tracing():  # A trace must depend on neither values nor the grad mode.
            return self.reference(*args)
        if eager:
            self.check_values(*args)
        tracked = torch.is_grad_enabled() and (
            transforms_active()  # vmap hides `requires_grad`.
            or any(isinstance(item, Tensor) and item.requires_grad for item in _splice(args))
        )
        if not tracked:
            return self.reference(*args)
        private = [private_indices(a) if isinstance(a, list) else a for a in private_indices(args)]
        results = self.reference(*private)
        if eager:
            check_storages_in_backward(_splice(results), self._by_name(private))
        return results

    def _has_no_form_in_graph(self) -> bool:
        return _backend.exporting_to_onnx() or not (is_compiling() or self._traceable)

    def _dispatch(self, args: Sequence[Any]) -> Outputs:
        if (is_compiling() or is_tracing()) and self._has_no_form_in_graph():
            return self._refer(args)
        results = self.overload(*args)
        return results if isinstance(results, tuple) else (results,)

    def _dispatched(self, *args: Any) -> Any:
        args = self.native.with_defaults(args)
        if (results := self.native.call(*args)) is not None:
            return _unwrap(results)
        if self.fallback is None or self._has_kernels(args):
            self.explain(*args)
        self._readable_tensors(args)
        self.check_shapes(*args)
        self.check_values(*args)
        return _unwrap(self.fallback(*args))

    def _lowered(self, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """An exported program keeps the public op, and so its gradient."""
        if (not is_exporting() or compiling_ahead_of_time()) and self._has_kernels(args):
            op = getattr(torch.ops.fastrnn_native, self.name).default
        return mode.__torch_dispatch__(op, types, args, kwargs)

    def _faked(self, *args: Any) -> Any:
        args = self.native.with_defaults(args)
        self.check_shapes(*args)
        return _unwrap(self.fake(*args))


def wants_reference() -> bool:
    """Whether the user asked for the reference, or a transform that only it supports is active."""
    return _backend.choice.reference or in_dual_level() or transforms_active()


def spread(found: list[Any], needs: Sequence[bool]) -> list[Any]:
    """The gradients that `needs` marks, with None put in for the others."""
    for i, needed in enumerate(needs):
        if not needed:
            found.insert(i, None)
    return found


def reference_gradients(
    function: Callable[..., Outputs], leaves: Sequence[Tensor | None], grads: Sequence[Any]
) -> list[Any]:
    """Differentiable gradients of `function(*leaves)`: the reference of most backward ops.

    `grads` has an entry for each leading output; None counts as zero. A None leaf gets None.
    """
    present = {i: leaf for i, leaf in enumerate(leaves) if leaf is not None}

    def used_outputs(values: dict[int, Tensor]) -> list[Tensor]:
        outputs = function(*(values.get(i) for i in range(len(leaves))))
        return [output for output, grad in zip(outputs, grads, strict=False) if grad is not None]

    upstream = [grad for grad in grads if grad is not None]
    if is_compiling() or saved_tensor_hooks() is None:
        (found,) = torch.func.vjp(used_outputs, present)[1](upstream)
    else:
        found = _autograd_vjp(used_outputs, present, upstream)
    return [found.get(i) for i in range(len(leaves))]


def _autograd_vjp(
    function: Callable[..., list[Tensor]], leaves: dict[int, Tensor], upstream: list[Tensor]
) -> dict[int, Tensor]:
    """For use under hooks on saved tensors, such as `save_on_cpu`, which `torch.func` refuses."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view for each, since one tensor may be two of the leaves.
        own = {
            i: leaf.view_as(leaf)
            if again and leaf.requires_grad
            else leaf.detach().requires_grad_()
            for i, leaf in leaves.items()
        }
        pairs = zip(function(own), upstream, strict=True)
        outputs, grads = zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True)
        found = torch.autograd.grad(
            outputs, list(own.values()), grads, create_graph=again, materialize_grads=True
        )
    return dict(zip(own, found, strict=True))


def autocasts(tensor: Tensor) -> bool:
    """Whether autocast is on for this tensor's device."""
    return (
        any_autocast_enabled()
        and not tensor.is_meta
        and torch.is_autocast_enabled(tensor.device.type)
    )


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """The tensors as autocast would hand them to a matmul. The first sets the device."""
    if not autocasts(tensors[0]) or any_freed(tensors):  # The op names a freed one.
        return tensors
    dtype = torch.get_autocast_dtype(tensors[0].device.type)
    return tuple(
        t.to(dtype) if t is not None and t.dtype in _backend.KERNEL_DTYPES else t for t in tensors
    )


def _eager_function(op: Op, gradient: Gradient) -> Any:
    call = op.native.call

    # With a separate setup_context, `apply` would inspect the signature on every call.
    def forward(ctx: Any, args: Sequence[Any], *leaves: Tensor | None) -> Outputs:
        results = call(*args) or op.explain(*args)
        gradient.keep(ctx, args, results, True)
        return results

    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return None, *gradient.leaf_gradients(ctx, grads, ctx.needs_input_grad[1:])

    return bare_function(op.name, forward, backward)


def _splice(items: Iterable[Any]) -> list[Any]:
    flat: list[Any] = []
    for item in items:
        if isinstance(item, list):
            flat += item
        else:
            flat.append(item)
    return flat


def _unwrap(results: Outputs) -> Any:
    return results[0] if len(results) == 1 else results
