"""One recurrent layer of any cell as a standard ONNX node, for either of torch's exporters."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastrnn.ops.rnn.rows import Rows
from fastrnn.reference.cells import Node


def refuse(options: Mapping[str, object]) -> None:
    """Raises if any of these options, which ONNX lacks, is in use."""
    if used := [name for name, in_use in options.items() if in_use]:
        raise NotImplementedError(f"ONNX has no recurrent node with {', '.join(used)}")


def export_layer(
    node: Node,
    rows: Rows,
    states: Sequence[Tensor | None],
    weights: Sequence[Sequence[Tensor]],
    reverse: bool,
    more_inputs: Sequence[Tensor] = (),
) -> tuple[Tensor, ...]:
    """The output and then the last states, over padded rows. `weights` is as `all_weights`."""

    def stacked(*kinds: int) -> Tensor:
        return torch.stack(
            [torch.cat([_reordered(group[i], node.gates) for i in kinds]) for group in weights]
        )

    x, lengths = rows.x.transpose(0, 1) if rows.batch_first else rows.x, rows.lengths
    directions, hidden = len(weights), int(weights[0][1].shape[1])
    direction = "bidirectional" if directions == 2 else "reverse" if reverse else "forward"
    attributes: dict[str, Any] = {"direction": direction, "hidden_size": hidden}
    for name, value in node.attributes.items():
        attributes[name] = value * directions if isinstance(value, list) else value
    bias = stacked(2, 3) if len(weights[0]) == 4 else None
    sequence_lens = None if lengths is None else lengths.int()
    inputs = [x, stacked(0), stacked(1), bias, sequence_lens, *states, *more_inputs]
    state_shape = (directions, x.shape[1], hidden)
    shapes = [(x.shape[0], *state_shape), *[state_shape] * len(states)]
    if torch.jit.is_tracing():
        known = [[None if isinstance(n, Tensor) else n for n in shape] for shape in shapes]
        out, *last = _TracedNode.apply(node.kind, attributes, known, *inputs)
    else:
        out, *last = torch.onnx.ops.symbolic_multi_out(
            node.kind, inputs, attributes, dtypes=[x.dtype] * len(shapes), shapes=shapes
        )
    out = (out.permute(2, 0, 1, 3) if rows.batch_first else out.transpose(1, 2)).flatten(2)
    if lengths is not None:  # ONNX leaves an empty sequence's last state open.
        empty = (lengths == 0)[:, None]
        last = [
            torch.where(empty, torch.zeros_like(state) if first is None else first, state)
            for first, state in zip(states, last, strict=True)
        ]
    return out, *last


def _reordered(tensor: Tensor, gates: Sequence[int]) -> Tensor:
    size = int(tensor.shape[0]) // len(gates)
    return torch.cat([tensor[gate * size : (gate + 1) * size] for gate in gates])


class _TracedNode(torch.autograd.Function):
    """The node for `dynamo=False`. As with `symbolic_multi_out`, its values are placeholders."""

    @staticmethod
    def forward(ctx: Any, kind: str, attributes: Any, shapes: Any, x: Tensor, *_: Any) -> Any:
        sizes = (x.shape[0], 0, x.shape[1], 0)
        return tuple(
            x.new_zeros([n or size for n, size in zip(shape, sizes[-len(shape) :], strict=True)])
            for shape in shapes
        )

    @staticmethod
    def symbolic(graph: Any, kind: str, attributes: Any, shapes: Any, *inputs: Any) -> Any:
        def absent() -> Any:
            value = graph.op("prim::Constant")
            value.setType(torch.OptionalType.ofTensor())
            return value

        typed = {
            f"{name}_{'i' if isinstance(value, int) else 's'}": value
            for name, value in attributes.items()
        }
        given = [absent() if value is None else value for value in inputs]
        return graph.op(kind, *given, outputs=len(shapes), **typed)
