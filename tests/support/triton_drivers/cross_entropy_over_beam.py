import torch

from fastrnn import Beam, Ragged, cross_entropy_over_beam


def drive(dtype):
    for k in (2, 200):
        scores = Ragged(torch.zeros(3, dtype=dtype, requires_grad=True), [0, 3])
        cross_entropy_over_beam([Beam(scores, [[0] * k], [1])]).backward()
