"""Trains into DIR/whole undisturbed, and into DIR/killed under SIGKILL: `... DIR KILLS`.

The runs are forked, which saves importing torch for each. Every update is saved, so that most
kills fall within a save. Prints the number of updates saved at each kill.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import torch

from fastrnn.models import checkpoint
from tests.support import toy_task

SETTINGS = {"epochs": 40, "validate_every": 1, "patience": 999, "decay": 0.99, "average": 0.9}


def main(folder, kills):
    torch.set_num_threads(1)
    toy_task.run(folder / "whole", **SETTINGS)
    killed, generator = folder / "killed", random.Random(0)
    for _ in range(kills):
        started, tell = os.pipe()
        if (child := os.fork()) == 0:
            task = toy_task.ToyTask()
            validate, pause = task.validate, iter(range(10))

            def validate_a_few_times(validate=validate, pause=pause, tell=tell):
                os.write(tell, b".")
                if next(pause, None) is None:  # A fast disk must not let the run finish.
                    signal.pause()
                return validate()

            task.validate = validate_a_few_times
            try:
                toy_task.run(killed, task, resume=True, **SETTINGS)
            finally:
                os._exit(1)
        os.close(tell)
        assert os.read(started, 1) and os.read(started, 1)
        time.sleep(generator.uniform(0, 0.01))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        toy_task.Toy.load(killed)
        print(checkpoint.read(killed, "training")[0]["progress"]["updates"])
    toy_task.run(killed, resume=True, **SETTINGS)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
