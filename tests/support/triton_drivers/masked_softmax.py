import torch

from fastrnn.ops.masked_softmax import masked_softmax


def drive(dtype):
    for width in (5, 100, 2000):
        scores = torch.zeros(2, width, dtype=dtype, requires_grad=True)
        masked_softmax(scores, lengths=[1, 2]).sum().backward()
