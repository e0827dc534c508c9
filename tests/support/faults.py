"""Planted faults. One sticks to its process, as on a GPU; where there is a GPU it is a real one."""

import os
import signal
import threading

import torch

import fastrnn
from tests.support.backends import HAS_GPU

FAULT = "device-side assert"
faulted = []


def use_the_device():
    if faulted:
        raise RuntimeError(f"CUDA error: {FAULT} triggered")
    if HAS_GPU:
        torch.ones(1, device="cuda").item()


def fault():
    if HAS_GPU:
        scores, offsets = torch.ones(1, device="cuda"), torch.tensor([0, 9], device="cuda")
        fastrnn.kmax_seq_score(fastrnn.Ragged(scores, offsets), 1)
    else:
        faulted.append(True)
    use_the_device()


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    threading.Event().wait()


def items_then(failure):
    yield from (1, 2)
    failure()
