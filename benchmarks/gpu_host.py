"""What the GPU path asks of the host, counted in the emulators: `python -m benchmarks.gpu_host`.

Launches are our kernels, and torch's kernels and copies. A wait is a read of the device's data.
Python time leaves out our kernels' launches, and has torch's ops on tiny CPU tensors in the place
of theirs, so it is an estimate and no GPU timing.
"""

import os
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from benchmarks.cases import reader
from benchmarks.measure import Job
from benchmarks.runner import fresh_leaves
from fastrnn import Beams, Ragged, _op, beam_step
from fastrnn._comparison import tensors_in
from fastrnn._selftest import samples
from fastrnn.models import NMT, Vocab, VocabEntry
from fastrnn.models.gnr import indices
from fastrnn.models.gnr.network import Network
from fastrnn.models.gnr.options import Config
from fastrnn.models.vocab import MARKERS

COLUMNS = ("our launches", "torch's launches", "allocations", "waits")
_WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "unique_consecutive")

# Takes a kernel's call and its arguments, and returns the call's result.
Interceptor = Callable[[Job, Any], Any]


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Marks a tensor that would be on the host in a real run."""
    tensor.__dict__["on_host"] = True
    return tensor


def _is_on_device(tensor: torch.Tensor) -> bool:
    return "on_host" not in tensor.__dict__


def _upload(tensor: torch.Tensor) -> torch.Tensor:
    del tensor.__dict__["on_host"]
    return tensor.clone()


@contextmanager
def gpu_path(intercept: Interceptor) -> Iterator[None]:
    """Send CPU tensors down the GPU path, and each call of a kernel through `intercept`.

    Those from NumPy stay on the host until `move` takes them.
    """
    from_numpy = torch.from_numpy
    os.environ["TRITON_INTERPRET"] = "1"
    interpreted = import_module("triton.runtime.interpreter").InterpretedFunction
    emulator = import_module("tests.support.emulator")

    def intercepted(run: Any) -> Any:
        return lambda *args, **kwargs: intercept(partial(run, *args, **kwargs), (args, kwargs))

    with ExitStack() as stack:
        stack.enter_context(emulator.emulate())
        stack.enter_context(import_module("tests.support.libraries").host_as_gpu(_is_on_device))
        stack.enter_context(patch.object(torch, "from_numpy", lambda a: _on_host(from_numpy(a))))
        stack.enter_context(patch.object(indices, "move", lambda tensor, device: _upload(tensor)))
        stack.enter_context(patch.object(_op, "_watched", lambda tensors: False))
        # With this, `host_can_read` answers as on a GPU, and the checks that it guards are skipped.
        unreadable = patch.object(torch._C, "_dispatch_isTensorSubclassLike", _is_on_device)
        stack.enter_context(unreadable)
        for owner, name in ((interpreted, "run"), (emulator.Emulator, "_call")):
            stack.enter_context(patch.object(owner, name, intercepted(getattr(owner, name))))
        yield


class _Census(TorchDispatchMode):
    """Counts what torch's ops do on the device."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name, given = op.overloadpacket.__name__, tensors_in((args, kwargs))
        if not all(map(_is_on_device, given)):
            for tensor in tensors_in(result):
                _on_host(tensor)
            return result
        known = {tensor.untyped_storage().data_ptr() for tensor in given}
        filled = [tensor for tensor in tensors_in(result) if tensor.numel()]
        fresh = sum(tensor.untyped_storage().data_ptr() not in known for tensor in filled)
        masks = name.startswith("index") and any(t.dtype == torch.bool for t in given[1:])
        computes = (fresh and "empty" not in name) or (filled and op._schema.is_mutable)
        self.counts.update({"allocations": fresh, "torch's launches": bool(computes)})
        self.counts["waits"] += name in _WAITING or (masks and name in ("index", "index_put_"))
        return result


def count(job: Job) -> Counter[str]:
    census, tolist = _Census(), torch.Tensor.tolist
    native = import_module("tests.support.emulator.build").native

    def launch(call: Job, arguments: Any) -> Any:
        before = native().emulator_launches({})
        with _disable_current_modes():
            result = call()
        triton = "grid" in arguments[1]
        census.counts["our launches"] += 1 if triton else native().emulator_launches({}) - before
        return result

    def read(tensor: torch.Tensor) -> Any:
        census.counts["waits"] += _is_on_device(tensor)
        return tolist(tensor)

    def fetch(tensor: torch.Tensor) -> torch.Tensor:
        census.counts["waits"] += 1
        with _disable_current_modes():
            return _on_host(tensor.clone())

    with gpu_path(launch), census, patch.multiple(torch.Tensor, tolist=read, cpu=fetch):
        job()
    return census.counts


def python_seconds(job: Job) -> float:
    """The kernels run once. Later calls get back their results, off the clock."""
    recorded: list[tuple[Any, list[torch.UntypedStorage]]] = []
    turn, paused = 0, 0.0

    def launch(call: Job, arguments: Any) -> Any:
        nonlocal turn, paused
        start = time.perf_counter()
        tensors = [t for t in tensors_in(arguments) if t.dtype != torch.uint8]  # Not scratch.
        storages = [tensor.untyped_storage() for tensor in tensors]
        if turn == len(recorded):
            recorded.append((call(), [storage.clone() for storage in storages]))
        result, kept = recorded[turn]
        for storage, values in zip(storages, kept, strict=True):
            storage.copy_(values)
        turn += 1
        paused += time.perf_counter() - start
        return result

    times = []
    with gpu_path(launch):
        for _ in range(30):
            torch.default_generator.manual_seed(0)  # The same dropout, and so the same beam.
            turn, paused, start = 0, 0.0, time.perf_counter()
            job()
            times.append(time.perf_counter() - start - paused)
    return statistics.median(times)


def _training(function: Callable[..., Any], args: Any, parameters: Any = ()) -> Job:
    leaves = [tensor for tensor in (*tensors_in(args), *parameters) if tensor.requires_grad]
    upstream: list[torch.Tensor] = []

    def job() -> object:
        outputs = [y for y in tensors_in(function(*args)) if y.requires_grad][:1]
        if not upstream:
            with _disable_current_modes():  # Not the job's own work, and so not counted.
                upstream[:] = map(torch.ones_like, outputs)
        return outputs and torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)

    return job


def jobs() -> dict[str, Job]:
    """Forward and backward of each op, and of each model's loss."""
    torch.manual_seed(0)
    found: dict[str, Job] = {}
    for sample in samples(torch.device("cpu")):
        if sample.name == "beam_step":
            beams = Beams.start(6, 4, end=0, max_length=4)
            found[sample.name] = partial(beam_step, sample.args[0][0], beams)
        elif sample.setting is not torch.no_grad:
            found[sample.name] = _training(sample.function, fresh_leaves(sample.args))
    words = VocabEntry({word: i for i, word in enumerate([*MARKERS, *"abcdef"])})
    translator = NMT(16, 16, Vocab(words, words))
    rows = Ragged.from_lengths(torch.randint(4, 10, (32,)), [11, 21])
    found["translator, 20 steps"] = _training(
        translator.loss, (rows, rows), translator.parameters()
    )
    network = Network(reader.WORDS, Config(embed_size=8, hidden_size=8, span_size=8))
    network.vectors.requires_grad_(False)
    batch, gold = reader.random_batch(2, False), torch.zeros(2, 3, dtype=torch.int64)
    found["reader"] = _training(
        lambda: reader.beam_loss(network(batch, reader.Search(4)), gold), (), network.parameters()
    )
    return found


def main() -> None:
    print(
        f"| Forward and backward | {' | '.join(COLUMNS)} | Python, µs |", "|---" * 6 + "|", sep="\n"
    )
    for name, job in jobs().items():
        seconds, counts = python_seconds(job), count(job)
        cells = " | ".join(str(counts[column]) for column in COLUMNS)
        print(f"| {name} | {cells} | {1e6 * seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
