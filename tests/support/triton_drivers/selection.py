import torch

from fastrnn import Ragged, seq_slice
from fastrnn.kernels import selection


def drive(dtype):
    sources, offsets = torch.tensor([0]), torch.tensor([0, 1])
    for k in (2, 200):
        seq_slice(Ragged(torch.zeros(1, dtype=dtype), offsets), [[0] * k])
    # Nothing runs, so the calls above select nothing and reach no copy.
    for token_bytes in (1, 2, 4, 8):
        token = torch.zeros(1, token_bytes, dtype=torch.uint8)
        selection.copy(token, token.clone(), sources, offsets, 1, token_bytes)
    for width in (1, 400):
        torch.ops.fastrnn.selection_backward(
            torch.zeros(1, width, dtype=dtype), sources, offsets, 1
        )
