"""An LSTM layer with `proj_size`: its h is W_hr m, where m is what h would otherwise be."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from fastrnn._op import wants_reference
from fastrnn._storage import check_storages, check_storages_in_backward
from fastrnn.ops.lstm_layer import check_shapes, check_values, lstm_layer
from fastrnn.reference.lstm import Layer


def projected_layer(layer: Layer, projections: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """(out, cells, h_n, c_n). `projections` holds each direction's W_hr, which is [P, H].

    A `state_mask` has H + P units: those of m, then those of h_0.
    """
    if torch.compiler.is_compiling():
        check_shapes(layer._replace(state_mask=None), projections)
        return _as_plain_layer(layer, projections)
    tensors = {"input": layer.x, "h_0": layer.h0, "c_0": layer.c0}
    tensors |= {f"weights[{i}]": weight for i, weight in enumerate(layer.weights)}
    tensors |= {f"weight_hr[{i}]": weight for i, weight in enumerate(projections)}
    check_storages(tensors)
    check_shapes(layer._replace(state_mask=None), projections)
    extras = (layer.lengths, layer.offsets, layer.resets, layer.state_mask, layer.peepholes)
    if (
        wants_reference()
        or any(extra is not None for extra in extras)
        or layer.return_cells
        or (layer.reverse and layer.directions == 1)
        or layer.x.numel() == 0
    ):
        results = _as_plain_layer(layer, projections)
    else:
        check_values(layer)
        results = _on_torch_kernel(layer, projections)
    if torch.is_grad_enabled():
        check_storages_in_backward(results, tensors)
    return results


def _as_plain_layer(layer: Layer, projections: Sequence[Tensor]) -> tuple[Tensor, ...]:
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
    ms, cells, m_n, c_n, _ = lstm_layer(plain)

    def by_direction(tokens: Tensor) -> list[Tensor]:
        return [part[..., :hidden] for part in tokens.chunk(layer.directions, -1)]

    out = torch.cat([linear(m, w) for m, w in zip(by_direction(ms), projections, strict=True)], -1)
    h_n = m_n[..., :hidden] @ torch.stack(list(projections)).mT
    if spare:
        h_n = h_n + m_n[..., hidden:]  # An empty sequence's h_0.
    if layer.return_cells:
        cells = torch.cat(by_direction(cells), -1)
    return out, cells, h_n, c_n[..., :hidden].contiguous()


def _on_torch_kernel(layer: Layer, projections: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """For what nn.LSTM can do. Its recurrent product is over P units, not H."""
    x = layer.x
    weights = [w for d, w_hr in enumerate(projections) for w in (*layer.weights_of(d), w_hr)]
    state = [
        x.new_zeros(layer.directions, layer.batch, size) if given is None else given.contiguous()
        for given, size in zip((layer.h0, layer.c0), projections[0].shape, strict=True)
    ]
    # cuDNN keeps what its backward pass needs only when it is told that this is training.
    biased = len(layer.weights_of(0)) == 4
    settings = (biased, 1, 0.0, torch.is_grad_enabled(), layer.directions == 2)
    with warnings.catch_warnings():
        # Neither is something that a user could act on.
        warnings.filterwarnings("ignore", "RNN module weights are not part|LSTM with projections")
        if layer.batch_sizes is None:
            out, h, c = torch.lstm(x, state, weights, *settings, layer.batch_first)
        else:
            out, h, c = torch.lstm(x, layer.batch_sizes, state, weights, *settings)
    return out, x.new_empty(0), h, c
