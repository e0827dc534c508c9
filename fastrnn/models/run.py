"""Where a training run lives: its folder, its device and its fellow processes."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fastrnn.models import checkpoint
from fastrnn.models.files import InputError, PathLike, blaming
from fastrnn.models.options import TEXT_RULES, rules_in
from fastrnn.models.output import require_replaceable

_PLACE = ("RANK", "WORLD_SIZE")


@dataclass(frozen=True)
class Run:
    """Only the process of rank 0 touches the folder, so machines need share no disk."""

    folder: Path
    device: torch.device
    resumes: bool
    rank: int = 0
    processes: int = 1

    def agree(self, value: Any) -> Any:
        """Rank 0's `value`, in every process."""
        box = [value]
        if self.processes > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def text_rules(self) -> int:
        """Those with which the run began."""
        rules = TEXT_RULES
        if self.resumes:
            record = checkpoint.read_record(self.folder, checkpoint.TRAINING)
            with blaming(f"cannot resume the run in {self.folder}"):
                rules = rules_in(record["identity"])
        return self.agree(rules)

    def say(self, message: str) -> None:
        """Print to standard error, in one process."""
        if self.rank == 0:
            print(message, file=sys.stderr, flush=True)


def choose_device(name: Any = None) -> torch.device:
    """The device of this name; by default this process's GPU if there is one, or else the CPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if str(name) == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device {name} cannot be used: {str(error).splitlines()[0]}") from None
    return device


@contextmanager
def open_run(
    folder: PathLike, device: Any = None, *, resume: bool = False, overwrite: bool = False
) -> Iterator[Run]:
    """Claim `folder` for a run, and join the other processes if `torchrun` started several.

    With `resume`, a run that is already there goes on; with `overwrite` it is replaced. A
    folder in which someone else's file has the name of one of the run's is refused in any case.
    """
    folder, device = Path(folder), choose_device(device)
    rank, processes = _place_among_processes()
    with ExitStack() as stack:
        resumes = rank == 0 and _claim(folder, resume, overwrite, stack)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(_repeatable())
        if processes > 1 and not dist.is_initialized():
            with blaming(f"cannot join the WORLD_SIZE={processes} processes"):
                dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        yield Run(folder, device, resumes, rank, processes)


def _place_among_processes() -> tuple[int, int]:
    """This process's rank and the number of processes, as `torchrun` sets them."""
    rank, processes = os.environ.get("RANK") or "0", os.environ.get("WORLD_SIZE") or "1"
    if not (rank.isdecimal() and processes.isdecimal() and int(rank) < int(processes)):
        given = [f"{name}={os.environ[name]}" for name in _PLACE if name in os.environ]
        raise InputError(
            f"the environment has {' and '.join(given)}, but RANK must be a number below "
            "WORLD_SIZE; unset both, or start with torchrun"
        )
    return int(rank), int(processes)


@contextmanager
def _repeatable() -> Iterator[None]:
    """Exact resuming needs this on a GPU, where torch may sum gradients in any order."""
    options: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), options.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(mode or "warn")
    options.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        options.fill_uninitialized_memory = fills


def _claim(folder: Path, resume: bool, overwrite: bool, stack: ExitStack) -> bool:
    """Lock the folder until `stack` closes. Returns whether it has a run to go on with."""
    for name in (checkpoint.TRAINING, checkpoint.MODEL):
        checkpoint.require_writable(folder, name)
    require_replaceable(folder / ".lock", lambda _: True)  # Locking changes no regular file.
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder / ".lock", os.O_WRONLY | os.O_CREAT, 0o666)
    stack.callback(os.close, lock)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another process is writing a model into {folder}") from None
    has_run = checkpoint.record_path(folder, checkpoint.TRAINING).exists()
    if has_run and resume:
        return True
    if not overwrite and (has_run or checkpoint.record_path(folder, checkpoint.MODEL).exists()):
        offer = "--resume to go on with it, or " if has_run else ""
        raise InputError(
            f"{folder} already holds a {'run' if has_run else 'model'}; choose another --out, or "
            f"pass {offer}--overwrite to replace it"
        )
    return False
