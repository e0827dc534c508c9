import torch

from fastrnn import masked_attention


def train(dtype, queries, width):
    query = torch.zeros(2, queries, width, dtype=dtype, requires_grad=True)
    key = torch.zeros(2, 3, width, dtype=dtype, requires_grad=True)
    masked_attention(query, key, key, lengths=[1, 3]).sum().backward()


def drive(dtype):
    for width in (7, 64):  # Without and with vector loads.
        train(dtype, 1, width)
        for precision in ("high", "highest"):
            torch.set_float32_matmul_precision(precision)
            train(dtype, 2, width)
