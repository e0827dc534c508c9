"""A tiny task for the trainer's tests: `python -m tests.support.toy_task DIR EPOCHS...`."""

import sys
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from fastrnn.models.checkpoint import Saveable
from fastrnn.models.options import Settings
from fastrnn.models.run import open_run
from fastrnn.models.trainer import digest, train

SETTINGS = Settings(epochs=3, batch_size=8, learning_rate=0.01)


class Toy(Saveable):
    kind = "toy"

    def __init__(self, dropout):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Dropout(dropout), nn.Linear(16, 1))

    def describe(self):
        return {"dropout": self.layers[1].p}

    @classmethod
    def from_description(cls, description):
        return cls(**description)


class ToyTask:
    gains_from_bfloat16 = False

    def __init__(self, dropout=0.1, examples=49):
        torch.manual_seed(0)
        self.model, self.x = Toy(dropout), torch.randn(examples, 4)
        self.lengths = np.arange(examples) % 7 + 1

    def identity(self):
        return {"data": digest(self.x.numpy())}

    def loss(self, batch):
        x = self.x[batch].to(self.model.layers[0].weight.device)
        return (self.model.layers(x)[:, 0] - x.sum(1)).square().sum()

    def validate(self):
        error = self.loss(np.arange(len(self.x))).item() / len(self.x)
        return -error, {"error": error}


def run(folder, task=None, *, resume=False, overwrite=False, **settings):
    with open_run(folder, "cpu", resume=resume, overwrite=overwrite) as opened:
        return train(task or ToyTask(), replace(SETTINGS, **settings), opened)


if __name__ == "__main__":
    with open_run(sys.argv[1], "cpu") as opened:
        for part, epochs in enumerate(sys.argv[2:]):
            settings = replace(SETTINGS, epochs=int(epochs))
            train(ToyTask(dropout=0), settings, replace(opened, resumes=part > 0))
