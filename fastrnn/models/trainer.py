"""The trainer that both models share.

    with open_run(folder) as run:
        train(task, settings, run)

The folder gets the best model so far, and the state of the run, from which it resumes exactly.
Batches and dropout are functions of the seed and the update's number, so no generator is stored.
"""

import hashlib
import json
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastrnn._torch_internals import lerp_each
from fastrnn.models import checkpoint
from fastrnn.models.batches import shuffled_batches
from fastrnn.models.checkpoint import TRAINING
from fastrnn.models.clipping import clipped_step
from fastrnn.models.extras import require
from fastrnn.models.files import InputError, blaming
from fastrnn.models.options import Settings
from fastrnn.models.precision import Precision
from fastrnn.models.run import Run

# The settings that may change when a run resumes: they say when it ends. `Precision` has its
# own rule.
_FREE_SETTINGS = ("epochs", "patience", "mixed_precision")
# Averaging is bound by memory, and loses nothing by skipping a few updates between validations.
_AVERAGE_EVERY = 4


class Task(Protocol):
    """A model with its data."""

    # Whether mixed precision is the default on a CPU whose bfloat16 instructions our kernels use.
    gains_from_bfloat16: bool

    @property
    def model(self) -> checkpoint.Saveable: ...

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each training example."""

    def identity(self) -> dict[str, Any]:
        """As JSON, what a resumed run must share: the task's options and a `digest` of its data."""

    def loss(self, batch: np.ndarray) -> Tensor:
        """The summed loss of these training examples, on the model's device."""

    def validate(self) -> tuple[float, dict[str, float]]:
        """A score, of which more is better, and figures to show. The model is in eval mode."""


@dataclass
class Progress:
    updates: int = 0
    rate_factor: float = 1.0
    best: float | None = None
    stale: int = 0
    seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)


def digest(*parts: Any) -> str:
    """A short checksum of arrays and of anything that JSON can hold."""
    checksum = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        checksum.update(np.ascontiguousarray(part).data if is_array else json.dumps(part).encode())
    return checksum.hexdigest()[:16]


def train(task: Task, settings: Settings, run: Run) -> Progress:
    """Train until the last epoch or early stopping. Reports go to standard error."""
    if len(task.lengths) == 0:
        raise InputError("there is no usable training example")
    return _Trainer(task, settings, run).train()


class _Loss(nn.Module):
    """The task's loss as a `forward`, which is what DistributedDataParallel hooks."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model, self.forward = task.model, task.loss


class _Trainer:
    def __init__(self, task: Task, settings: Settings, run: Run) -> None:
        self.task, self.settings, self.run = task, settings, run
        self.progress_bar = require("tqdm").tqdm  # Before a first save claims the folder.
        self.model = task.model.to(run.device).train()
        self.loss: nn.Module = _Loss(task)
        if run.processes > 1:
            self.loss = DistributedDataParallel(self.loss)
        self.weights = {k: p for k, p in self.model.named_parameters() if p.requires_grad}
        self.averages = {k: p.detach().clone() for k, p in self.weights.items() if settings.average}
        self.optimizer = torch.optim.AdamW(
            self.weights.values(), weight_decay=settings.weight_decay, fused=True
        )
        for weight in self.weights.values():
            self.optimizer.state[weight] = {
                "step": torch.zeros((), device=run.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
        # Since the last validation: the summed loss, its examples, and the updates skipped.
        self.totals = torch.zeros(3, device=run.device)
        self.progress = Progress()
        self.per_epoch = math.ceil(len(task.lengths) / settings.batch_size)
        self.average_every = min(_AVERAGE_EVERY, self.per_epoch, settings.validate_every)
        self.identity = {
            **{k: v for k, v in asdict(settings).items() if k not in _FREE_SETTINGS},
            **task.identity(),
            "model": digest(self.model.describe()),
        }
        asked, gains = settings.mixed_precision, task.gains_from_bfloat16
        self.precision: Precision = run.agree(Precision.of_new_run(asked, run.device, gains))
        self.clock = time.perf_counter()

    def train(self) -> Progress:
        if self.run.agree(self.run.resumes):
            self._restore()
        else:
            self._save()
        if self.precision.autocast:
            self.run.say("Training under bfloat16 autocast.")
        if self.run.processes > 1:
            # The first backward pass lays out the all-reduce, and with it the order of its sums.
            self._backward(np.arange(1))
        # Processes would have to agree on the update at which to stop, by synchronising at each.
        with _deferred_interrupts(self.run.processes == 1) as interrupts:
            while not self._finished() and not interrupts:
                self._epoch(interrupts)
            if interrupts:
                self._save()
                self.run.say(f"Saved after {self.progress.updates} updates; go on with --resume.")
                raise KeyboardInterrupt
        if self.progress.best is None:
            raise InputError("training diverged: no validation was finite; lower learning_rate")
        stopped = "Stopped early" if self.progress.stale >= self.settings.patience else "Finished"
        self.run.say(f"{stopped} after {self.progress.seconds:.0f} s.")
        return self.progress

    def _finished(self) -> bool:
        done = self.progress.updates >= self.settings.epochs * self.per_epoch
        return done or self.progress.stale >= self.settings.patience

    def _epoch(self, interrupts: list[int]) -> None:
        settings, lengths = self.settings, self.task.lengths
        epoch, first = divmod(self.progress.updates, self.per_epoch)
        batches = shuffled_batches(
            lengths, settings.batch_size, settings.bucket, settings.seed, epoch
        )
        tokens = [int(lengths[batch].sum()) for batch in batches]
        with self.progress_bar(
            desc=f"epoch {epoch + 1}",
            total=sum(tokens),
            initial=sum(tokens[:first]),
            unit=" tokens",
            unit_scale=True,
            leave=False,
            disable=self.run.rank > 0 or None,  # None: only on a terminal.
        ) as bar:
            began, counted = time.perf_counter(), first
            for done in range(first + 1, self.per_epoch + 1):
                self._update(batches[done - 1])
                bar.update(tokens[done - 1])
                if done % settings.validate_every == 0 or done == self.per_epoch:
                    bar.clear()
                    self._validate(sum(tokens[counted:done]) / (time.perf_counter() - began))
                    began, counted = time.perf_counter(), done
                if interrupts or self._finished():
                    return

    def _backward(self, batch: np.ndarray) -> Tensor:
        """Set the gradients of the batch's loss per example. Returns this process's part of it."""
        run = self.run
        entropy = np.random.SeedSequence([self.settings.seed, self.progress.updates, run.rank])
        seed = int(entropy.generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if run.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        share = batch[run.rank :: run.processes]
        self.optimizer.zero_grad()
        with torch.autocast(run.device.type, torch.bfloat16, enabled=self.precision.autocast):
            # A process without a share must still take part in the all-reduce.
            loss = self.loss(share) if len(share) else self.loss(batch[:1]) * 0
        loss.backward()
        return loss.detach()

    def _update(self, batch: np.ndarray) -> None:
        settings, progress = self.settings, self.progress
        loss = self._backward(batch)
        examples = len(batch) / self.run.processes  # The all-reduce takes a mean.
        self.optimizer.param_groups[0]["lr"] = self._learning_rate()
        skip = clipped_step(self.optimizer, settings.clip, examples)
        self.totals += torch.stack([loss.where(skip == 0, 0), (1 - skip) * examples, skip])
        progress.updates += 1
        if self.averages and progress.updates % self.average_every == 0:
            # A young average forgets faster, so that the initial weights do not linger in it.
            kept = min(settings.average, progress.updates / (progress.updates + 9))
            with torch.no_grad():
                averages, weights = list(self.averages.values()), list(self.weights.values())
                lerp_each(averages, weights, 1 - kept**self.average_every)  # type: ignore[arg-type]

    def _learning_rate(self) -> float:
        settings = self.settings
        left = 1 - self.progress.updates / (settings.epochs * self.per_epoch)
        cooling = min(1, left / settings.cooldown) if settings.cooldown else 1
        return settings.learning_rate * self.progress.rate_factor * cooling

    def _validate(self, tokens_per_second: float) -> None:
        progress = self.progress
        with self._averaged(), torch.no_grad():
            score, figures = self.run.agree(self.task.validate() if self.run.rank == 0 else None)
            improved = math.isfinite(score) and (progress.best is None or score > progress.best)
            if improved and self.run.rank == 0:
                self.model.save(self.run.folder)
        if improved:
            progress.best, progress.stale = score, 0
        else:
            progress.stale += 1
            progress.rate_factor *= self.settings.decay
        if self.run.processes > 1:
            torch.distributed.all_reduce(self.totals)
        loss, examples, skipped = self.totals.tolist()
        self.totals.zero_()
        shown = {
            "epoch": progress.updates / self.per_epoch,
            "loss": loss / max(examples, 1),
            **figures,
        }
        progress.history.append({k: v if math.isfinite(v) else None for k, v in shown.items()})
        self._save()
        notes = [f"{name} {value:.5g}" for name, value in shown.items()]
        notes += [f"{tokens_per_second:,.0f} tokens/s", f"{progress.seconds:.0f} s"]
        if skipped:
            notes.append(f"{skipped / self.run.processes:.0f} updates skipped as not finite")
        self.run.say(", ".join(notes) + (", best so far" if improved else ""))

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        """The model as users will get it: in eval mode, with the averaged weights."""

        def swap() -> None:
            for key, average in self.averages.items():
                weight = self.weights[key]
                weight.data, average.data = average.data, weight.data

        swap()
        self.model.eval()
        try:
            yield
        finally:
            swap()
            self.model.train()

    def _state(self) -> dict[str, Tensor]:
        state = {f"average.{key}": average for key, average in self.averages.items()}
        for key, weight in self.weights.items():
            state[f"weight.{key}"] = weight
            state |= {f"{name}.{key}": t for name, t in self.optimizer.state[weight].items()}
        return state | {"totals": self.totals}

    def _save(self) -> None:
        began, self.clock = self.clock, time.perf_counter()
        self.progress.seconds += self.clock - began
        if self.run.rank == 0:
            record: dict[str, Any] = {"identity": self.identity, "progress": asdict(self.progress)}
            record["precision"] = self.precision._asdict()
            checkpoint.write(self.run.folder, TRAINING, record, self._state())

    def _restore(self) -> None:
        folder = self.run.folder
        record, tensors = self.run.agree(
            checkpoint.read(folder, TRAINING) if self.run.rank == 0 else None
        )
        with blaming(f"{checkpoint.record_path(folder, TRAINING)} is damaged"):
            saved, self.progress = dict(record["identity"]), Progress(**record["progress"])
        if not saved.keys() >= self.identity.keys():
            raise InputError(f"cannot resume the run in {folder}: it trains another kind of model")
        for key, value in self.identity.items():
            if saved.get(key) != value:
                raise InputError(
                    f"cannot resume the run in {folder}: its {key} was {saved.get(key)}, and now "
                    f"is {value}; give the same files and options"
                )
        with blaming(f"cannot resume the run in {folder}"):
            self.precision = Precision.of_resumed_run(
                self.settings.mixed_precision, self.run.device, record
            )
        checkpoint.copy_tensors(self._state(), tensors)
        self.run.say(f"Resuming after {self.progress.updates} updates.")
        if self.progress.best is not None:
            self._check_best()

    def _check_best(self) -> None:
        """A run that has lost its best model needs another validation to have one."""
        run = self.run
        cause = checkpoint.why_not_saved(self.model, run.folder) if run.rank == 0 else None
        if cause := run.agree(cause):
            if self._finished():
                raise InputError(
                    f"the run has finished, but its best model is lost: {cause}; restore it, or "
                    "train on with a higher --epochs or --patience"
                )
            run.say(f"The best model so far is lost: {cause}. The next validation saves another.")
            self.progress.best = None


@contextmanager
def _deferred_interrupts(wanted: bool) -> Iterator[list[int]]:
    """Note a first SIGINT or SIGTERM in the yielded list. A second has its usual effect."""
    wanted = wanted and threading.current_thread() is threading.main_thread()
    received: list[int] = []
    usual = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if wanted
    }

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def note(number: int, _: Any) -> None:
        received.append(number)
        restore()

    for number in usual:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()
