"""An LSTM layer with `proj_size`: its h is W_hr m, where m is what h would otherwise be."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from fastrnn._storage import check_storages, check_storages_in_backward
from fastrnn.ops.rnn.layer import check_shapes
from fastrnn.reference.rnn import Layer

Run = Callable[[Layer], tuple[Tensor, ...]]


def projected_layer(layer: Layer, projections: Sequence[Tensor], run: Run) -> tuple[Tensor, ...]:
    """(out, cells, h_n, c_n). `projections` holds each direction's W_hr, which is [P, H].

    A `state_mask` has H + P units: those of m, then those of h_0. `run` runs a plain layer.
    """
    if torch.compiler.is_compiling():
        check_shapes(layer._replace(state_mask=None), projections)
        return _as_plain_layer(layer, projections, run)
    tensors = {"input": layer.x, "h_0": layer.h0, "c_0": layer.c0}
    tensors |= {f"weights[{i}]": weight for i, weight in enumerate(layer.weights)}
    tensors |= {f"weight_hr[{i}]": weight for i, weight in enumerate(projections)}
    check_storages(tensors)
    check_shapes(layer._replace(state_mask=None), projections)
    results = _as_plain_layer(layer, projections, run)
    if torch.is_grad_enabled():
        check_storages_in_backward(results, tensors)
    return results


def _as_plain_layer(layer: Layer, projections: Sequence[Tensor], run: Run) -> tuple[Tensor, ...]:
    """Runs on m, with W_hh W_hr as its recurrent weight, and projects the results afterwards.

    No m need project to a given h_0. So h_0 rides in P more units, which feed the first step
    through W_hh and, having no weights of their own, are zero from then on.
    """
    size, hidden = projections[0].shape
    spare = 0 if layer.h0 is None else size

    def with_spare_units(weight: Tensor) -> Tensor:
        by_gate = weight.reshape(4, hidden, -1)
        return pad(by_gate, (0, 0, 0, spare)).reshape(-1, *weight.shape[1:])

    weights = []
    for direction, w_hr in enumerate(projections):
        w_ih, w_hh, *biases = layer.weights_of(direction)
        recurrent = torch.cat([w_hh @ w_hr, w_hh[:, :spare]], 1)
        weights += [with_spare_units(weight) for weight in (w_ih, recurrent, *biases)]
    plain = layer._replace(
        weights=weights,
        h0=None if layer.h0 is None else pad(layer.h0, (hidden, 0)),
        c0=None if layer.c0 is None else pad(layer.c0, (0, spare)),
        peepholes=None if layer.peepholes is None else pad(layer.peepholes, (0, spare)),
        state_mask=None if layer.state_mask is None else layer.state_mask[..., : hidden + spare],
    )
    ms, cells, m_n, c_n = run(plain)[:4]

    def by_direction(tokens: Tensor) -> list[Tensor]:
        return [part[..., :hidden] for part in tokens.chunk(layer.directions, -1)]

    out = torch.cat([linear(m, w) for m, w in zip(by_direction(ms), projections, strict=True)], -1)
    h_n = m_n[..., :hidden] @ torch.stack(list(projections)).transpose(1, 2)
    if spare:
        h_n = h_n + m_n[..., hidden:]  # An empty sequence's h_0.
    if layer.return_cells:
        cells = torch.cat(by_direction(cells), -1)
    return out, cells, h_n, c_n[..., :hidden].contiguous()
