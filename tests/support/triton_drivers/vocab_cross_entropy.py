from unittest.mock import patch

import torch

from fastrnn import vocab_cross_entropy


def drive(dtype):
    # Two chunks, so that the second adds to the weight's gradient.
    hidden = torch.zeros(600, 128, dtype=dtype, requires_grad=True)
    weight = torch.zeros(30_001, 128, dtype=dtype, requires_grad=True)
    with patch("fastrnn.kernels.vocab_cross_entropy.Matmul"):  # cuBLAS needs a GPU.
        vocab_cross_entropy(hidden, weight, [0] * 600)
