"""The ways to serve a recurrent module on CPU: ours, and each baseline that is installed."""

import copy
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import fastrnn

PRECISIONS = ("float32", "bfloat16", "int8")  # From wide to narrow.
OURS = "fastrnn"

# OpenVINO otherwise reports its use over the network, and does without this package.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


class Way(NamedTuple):
    runtime: str
    precision: str
    step: Callable[[Any], tuple[Any, Any]]  # From a state to the output and the next state.
    state: Any  # The first.
    weight_bytes: int | None = None

    @property
    def name(self) -> str:
        return f"{self.runtime} {self.precision}"

    @property
    def has_own_threads(self) -> bool:
        return self.runtime not in (OURS, "torch")


def weight_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def _as_hx(states: list[Tensor]) -> Any:
    return tuple(states) if len(states) == 2 else states[0]


def _in_torch(module: nn.RNNBase, x: Tensor, states: list[Tensor]) -> Iterator[Way]:
    hx = _as_hx(states)
    for precision in PRECISIONS:
        frozen = fastrnn.freeze(module, getattr(torch, precision))
        yield Way(OURS, precision, partial(frozen, x), hx, weight_bytes(frozen))
    yield Way("torch", "float32", partial(module, x), hx, weight_bytes(module))
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():  # Otherwise it is many times slower.
        narrow = copy.deepcopy(module).bfloat16()
        first = _as_hx([state.bfloat16() for state in states])
        yield Way("torch", "bfloat16", partial(narrow, x.bfloat16()), first, weight_bytes(narrow))
    if find_spec("torch.ao.quantization"):  # It is deprecated.
        quantise = import_module("torch.ao.quantization").quantize_dynamic
        yield Way("torch", "int8", partial(quantise(nn.Sequential(module))[0], x), hx)


class _WithFlatStates(nn.Module):
    def __init__(self, module: nn.RNNBase) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
        output, last = self.module(x, _as_hx(list(states)))
        return output, *(last if len(states) == 2 else [last])


def onnx_session(model: bytes) -> Any:
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Its idle threads otherwise spin for so long that they slow whatever is timed next.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    return runtime.InferenceSession(model, options)


def to_onnx(module: nn.Module, inputs: tuple[Tensor, ...]) -> bytes:
    model, names = io.BytesIO(), ["x", "h", "c"][: len(inputs)]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), inputs, model, input_names=names, dynamo=False)  # type: ignore[arg-type]
    return model.getvalue()


def quantised_onnx(model: bytes) -> bytes:
    """As ONNX Runtime quantises by default, which leaves GRUs alone."""
    with TemporaryDirectory() as folder:
        source, target = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        source.write_bytes(model)
        logging.disable(logging.WARNING)
        import_module("onnxruntime.quantization").quantize_dynamic(source, target)
        logging.disable(logging.NOTSET)
        return target.read_bytes()


def _in_onnx_runtime(model: bytes, precision: str, x: Any, states: list[Any]) -> Way:
    run = onnx_session(model).run

    def step(state: list[Any]) -> tuple[Any, Any]:
        fed = {"x": x, "h": state[0], "c": state[1]} if len(state) == 2 else {"x": x, "h": state[0]}
        results = run(None, fed)
        return results[0], results[1:]

    return Way("ONNX Runtime", precision, step, states, len(model))


def _in_openvino(model: bytes, precision: str, x: Any, states: list[Any]) -> Way:
    core = import_module("openvino").Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32" if precision == "float32" else "bf16",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # It would pin the thread that the others run on.
    }
    infer = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request().infer

    def step(state: Any) -> tuple[Any, Any]:
        results = infer([x, *state], share_inputs=True).to_tuple()
        return results[0], results[1:]

    return Way("OpenVINO", precision, step, states)


def ways(module: nn.RNNBase, x: Tensor, states: list[Tensor]) -> list[Way]:
    """Each runs on as many threads as torch has now."""
    with warnings.catch_warnings(action="ignore"):
        found = list(_in_torch(module, x, states))
    if not find_spec("onnx"):
        return found
    model = to_onnx(_WithFlatStates(module), (x, *states))
    arrays = x.numpy(), [state.numpy() for state in states]
    if find_spec("onnxruntime"):
        found.append(_in_onnx_runtime(model, "float32", *arrays))
        if isinstance(module, nn.LSTM):
            found.append(_in_onnx_runtime(quantised_onnx(model), "int8", *arrays))
    if find_spec("openvino"):
        found.append(_in_openvino(model, "float32", *arrays))
        # Without such instructions it would quietly run in float32.
        if "BF16" in import_module("openvino").Core().get_property(
            "CPU", "OPTIMIZATION_CAPABILITIES"
        ):
            found.append(_in_openvino(model, "bfloat16", *arrays))
    return found
