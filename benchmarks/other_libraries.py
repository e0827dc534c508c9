"""Recurrent baselines from outside torch. Each joins the race, or says why it is left out."""

import io
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.cases import Contender
from fastrnn._comparison import tensors_in


class _Exported(nn.Module):
    def __init__(self, stock: nn.RNNBase, ragged: bool) -> None:
        super().__init__()
        self.stock, self.ragged = stock, ragged

    def forward(self, x: Tensor, *rest: Tensor) -> Tensor:
        """`rest` is the lengths, longest first, or an initial state, or nothing."""
        if self.ragged:
            return pad_packed_sequence(self.stock(pack_padded_sequence(x, rest[0]))[0])[0]
        return self.stock(x, rest[0] if len(rest) == 1 else rest or None)[0]


def onnx_runtime(
    stock: nn.RNNBase, x: Tensor, state: Any = None, lengths: Tensor | None = None
) -> dict[str, Contender | str]:
    """For inference in float32 on CPU. Ragged rows reach it sorted, with their lengths."""
    if not (x.is_cpu and x.dtype == torch.float32) or stock.proj_size:  # ONNX has no projection.
        return {}
    if not find_spec("onnxruntime"):
        return {"ONNX Runtime": "it is not installed (the `peers` extra has it, up to Python 3.14)"}
    order = torch.arange(x.shape[1]) if lengths is None else lengths.argsort(descending=True)
    rest = tensors_in(state) if lengths is None else [lengths[order]]

    @cache
    def start() -> Any:
        runtime, model = import_module("onnxruntime"), io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            exported = _Exported(stock, lengths is not None)
            torch.onnx.export(exported, (x, *rest), model, dynamo=False)  # type: ignore[arg-type]
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Its idle threads otherwise spin for so long that they slow whatever is timed next.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
        return runtime.InferenceSession(model.getvalue(), options)

    def prepare(x: Tensor, *_: Any) -> list[Any]:
        pairs = zip(start().get_inputs(), (x[:, order], *rest), strict=True)
        return [start(), {entry.name: tensor.detach().numpy() for entry, tensor in pairs}]

    def finish(outputs: Any) -> Tensor:
        return torch.from_numpy(outputs[0])[:, order.argsort()]

    way = Contender(
        lambda session, fed: session.run(None, fed), prepare, finish, outside_torch=True
    )
    return {"ONNX Runtime": way}


def flashrnn(stock: nn.RNNBase, x: Tensor) -> dict[str, Contender | str]:
    """For a one-way LSTM on dense batches, from a zero state. It compiles for each shape."""
    if stock.bidirectional or stock.mode != "LSTM" or stock.proj_size:
        return {}
    if not find_spec("flashrnn"):
        return {"FlashRNN": "it is not installed"}
    recur, hidden = import_module("flashrnn").flashrnn, stock.hidden_size

    def call(x: Tensor, _: None) -> Tensor:
        x, dtype = x.transpose(0, 1), str(x.dtype).removeprefix("torch.")
        layers: Any = stock.all_weights
        for w_ih, w_hh, b_ih, b_hh in layers:
            gates = linear(x, w_ih).unflatten(2, (4, 1, hidden))
            weights = w_hh.view(4, 1, hidden, hidden), (b_ih + b_hh).view(4, 1, hidden)
            x = recur(gates, *weights, backend="cuda_fused", dtype=dtype)[0][0].flatten(2)
        return x.transpose(0, 1)

    way = Contender(call, parameters=list(stock.parameters()))
    try:
        call(x, None)
    except Exception as error:  # It refuses many sizes, in many ways.
        return {"FlashRNN": f"{error!r:.100}"}
    return {"FlashRNN": way}
