"""What the GPU path asks of the host, counted in the emulators: `python -m benchmarks.gpu_host`.

Launches are our kernels, cuBLAS's, and torch's kernels and copies. A synchronisation is a read of
the device's data.

Host time is an estimate, and no GPU timing. It counts Python, autograd, the Triton launchers up to
Triton itself, and the native boundary: checks, allocations and the kernels' arguments. torch's ops
and allocator run on tiny CPU tensors in the place of the GPU's. It leaves out Triton's launches,
all that happens inside the CUDA library (planning and launches), asking torch for the device,
stream and cuBLAS handle, and all that only emulation costs.
"""

import ctypes
import os
import statistics
import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import fastrnn
from benchmarks.cases import reader
from benchmarks.measure import Job
from benchmarks.runner import fresh_leaves
from fastrnn import Beams, Ragged, _backend, _validation, beam_step
from fastrnn._comparison import tensors_in
from fastrnn._selftest import other_samples
from fastrnn.models import NMT, Vocab, VocabEntry
from fastrnn.models.gnr import indices
from fastrnn.models.gnr.network import Network
from fastrnn.models.gnr.options import Config
from fastrnn.models.vocab import MARKERS

COLUMNS = ("our launches", "torch's launches", "allocations", "synchronisations")
_SYNCHRONISING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "unique_consecutive")
_READ_ONLY_BY_KERNELS = ("cache", "scratch", "workspace")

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


def _emulated_library() -> Any:
    return import_module("tests.support.emulator.build").native()


@contextmanager
def gpu_path(on_triton: Interceptor, on_cuda: Interceptor) -> Iterator[None]:
    """Send CPU tensors down the GPU path, and each call of a kernel through an interceptor.

    Those from NumPy stay on the host until `move` takes them.
    """
    from_numpy = torch.from_numpy
    os.environ["TRITON_INTERPRET"] = "1"
    interpreted = import_module("triton.runtime.interpreter").InterpretedFunction
    emulator = import_module("tests.support.emulator")
    interpret, emulate = interpreted.run, emulator.Emulator._call

    def run_triton(*args: Any, **kwargs: Any) -> Any:
        return on_triton(partial(interpret, *args, **kwargs), (*args, *kwargs.values()))

    def run_cuda(self: Any, kernel: Any, params: dict[str, Any]) -> Any:
        return on_cuda(partial(emulate, self, kernel, params), params)

    with ExitStack() as stack:
        stack.enter_context(emulator.emulate())
        stack.enter_context(import_module("tests.support.libraries").host_as_gpu(_is_on_device))
        for owner, name, replacement in (
            (torch, "from_numpy", lambda array: _on_host(from_numpy(array))),
            (indices, "move", lambda tensor, device: _upload(tensor)),
            (_validation, "is_subclass_like", _is_on_device),  # `host_can_read` is as on a GPU.
            (interpreted, "run", run_triton),
            (emulator.Emulator, "_call", run_cuda),
        ):
            stack.enter_context(patch.object(owner, name, replacement))
        yield


@contextmanager
def _cpu_kernels() -> Iterator[None]:
    """Native code cannot see the mark of `_on_host`."""
    _backend.native().configure(False, True)
    try:
        yield
    finally:
        _backend.native().configure(True, True)


class _Census(TorchDispatchMode):
    """Counts what happens on the device.

    Native code allocates unseen, so memory counts when an op or a kernel first takes or gives it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self._seen: dict[int, torch.UntypedStorage] = {}  # Kept, so that no address is reused.
        self._inside_our_op = False

    def _first_sightings(self, tree: Any) -> int:
        before = len(self._seen)
        storages = (tensor.untyped_storage() for tensor in tensors_in(tree) if tensor.numel())
        self._seen |= {storage.data_ptr(): storage for storage in storages}
        return len(self._seen) - before

    def _take(self, arguments: Any) -> None:
        self.counts["allocations"] += self._first_sightings(arguments) * self._inside_our_op

    def launch_triton(self, call: Job, arguments: Any) -> Any:
        self.counts["our launches"] += 1
        return self.launch_cuda(call, arguments)

    def launch_cuda(self, call: Job, arguments: Any) -> Any:
        before = _emulated_library().emulator_launches({})
        with _disable_current_modes():
            self._take(arguments)
            result = call()
        self.counts["our launches"] += _emulated_library().emulator_launches({}) - before
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = op.overloadpacket.__name__, tensors_in((args, kwargs))
        ours, on_device = op.namespace == "fastrnn", all(map(_is_on_device, given))
        self._take(given)
        if ours and on_device:
            with self, patch.object(self, "_inside_our_op", True):
                result = op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
                self._take(result)
            return result
        with _cpu_kernels() if ours else nullcontext():
            result = op(*args, **(kwargs or {}))
        fresh = self._first_sightings(result)
        if not on_device:
            for tensor in tensors_in(result):
                _on_host(tensor)
            return result
        writes = op._schema.is_mutable and any(tensor.numel() for tensor in tensors_in(result))
        masks = name in ("index", "index_put_") and any(t.dtype == torch.bool for t in given[1:])
        self.counts["allocations"] += fresh
        self.counts["torch's launches"] += bool(writes or (fresh and "empty" not in name))
        self.counts["synchronisations"] += name in _SYNCHRONISING or masks
        return result


def count(job: Job) -> Counter[str]:
    census, tolist = _Census(), torch.Tensor.tolist

    def read(tensor: torch.Tensor) -> Any:
        census.counts["synchronisations"] += _is_on_device(tensor)
        return tolist(tensor)

    def fetch(tensor: torch.Tensor) -> torch.Tensor:
        census.counts["synchronisations"] += 1
        with _disable_current_modes():
            return _on_host(tensor.clone())

    reads = patch.multiple(torch.Tensor, tolist=read, cpu=fetch)
    # A dispatch mode would keep this op, which only eager code calls, from running.
    in_place = import_module("fastrnn.ops.vocab_cross_entropy")._backward_in_place
    eager = patch.object(in_place, "call_eagerly", in_place.call)
    with gpu_path(census.launch_triton, census.launch_cuda), census, reads, eager:
        job()
    return census.counts


def _bytes_written(call: Job, tensors: dict[Any, Any]) -> tuple[Any, dict[Any, torch.Tensor]]:
    """The call's result, and a copy of the bytes of each contiguous tensor that it changed."""
    views = {
        key: tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        for key, tensor in tensors.items()
        if isinstance(tensor, torch.Tensor) and tensor.numel() > 0 and tensor.is_contiguous()
    }
    before = {key: view.clone() for key, view in views.items()}
    result = call()
    return result, {key: view.clone() for key, view in views.items() if not view.equal(before[key])}


class _Recording:
    """What a job's kernels wrote and returned, to give it back off the clock."""

    def __init__(self) -> None:
        self.tape: list[Any] = []  # Of the CUDA kernels, for tests/support/emulator/replay.cpp.
        self._triton: list[dict[int, torch.Tensor]] = []
        self._turn, self._paused = 0, 0.0

    def record_cuda(self, call: Job, params: dict[str, Any]) -> Any:
        result, written = _bytes_written(call, params | dict.fromkeys(_READ_ONLY_BY_KERNELS))
        names = (torch.tensor([*name.encode(), 0], dtype=torch.uint8) for name in written)
        pairs = zip(names, written.values(), strict=True)
        self.tape.append((result, [(name, values, len(values)) for name, values in pairs]))
        return result

    def record_or_replay_triton(self, call: Job, arguments: Any) -> None:
        start = time.perf_counter()
        flat = [x for item in arguments for x in (item if type(item) is tuple else (item,))]
        if self._turn == len(self._triton):
            self._triton.append(_bytes_written(call, dict(enumerate(flat)))[1])
        for position, values in self._triton[self._turn].items():
            ctypes.memmove(flat[position].data_ptr(), values.data_ptr(), values.numel())
        self._turn += 1
        self._paused += time.perf_counter() - start

    def time(self, job: Job) -> float:
        torch.default_generator.manual_seed(0)  # The same dropout, and so the same beam.
        played = _emulated_library().emulator_nanoseconds_played
        self._turn, self._paused, before, start = 0, 0.0, played({}), time.perf_counter()
        job()
        return time.perf_counter() - start - self._paused - (played({}) - before) / 1e9


def host_seconds(job: Job, repeats: int = 100) -> float:
    """The kernels run only to be recorded."""
    library, recording = _emulated_library(), _Recording()
    with gpu_path(lambda call, _: call(), lambda call, _: call()):
        job()  # A first call may ask the library what later ones remember.
    with gpu_path(recording.record_or_replay_triton, recording.record_cuda):
        recording.time(job)
        _backend.native().configure(True, False)  # Fresh memory is no longer filled with NaN.
        library.emulator_play({"tape": recording.tape})
        try:
            with import_module("tests.support.libraries").using_cuda(library):
                return statistics.median(recording.time(job) for _ in range(repeats))
        finally:
            library.emulator_play({"tape": []})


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


def _recurrent_jobs() -> dict[str, Job]:
    """Functions and modules over a padded batch with lengths, in both directions."""
    x, lengths = torch.randn(9, 11, 20, requires_grad=True), torch.arange(11) % 10
    found = {}
    for function, kind in ((fastrnn.lstm, fastrnn.LSTM), (fastrnn.gru, fastrnn.GRU)):
        module = kind(20, 25, bidirectional=True)
        run = partial(function, lengths=lengths, bidirectional=True)
        found[function.__name__] = _training(run, (x, module.all_weights))
        run = partial(module, lengths=lengths)
        found[kind.__name__] = _training(run, (x,), module.parameters())
    return found


def jobs() -> dict[str, Job]:
    """Forward and backward of each op, and of each model's loss."""
    torch.manual_seed(0)
    floor = _training(lambda x: x * 2, (torch.ones(3, requires_grad=True),))
    found = {"x * 2, for comparison": floor, **_recurrent_jobs()}
    for sample in other_samples():
        if sample.name == "beam_step":
            beams = Beams.start(6, 4, end=0, max_length=4)
            found[sample.name] = partial(beam_step, sample.args[0][0], beams)
        else:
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
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="only the rows whose names hold one of these")
    wanted = parser.parse_args().rows or [""]
    print(f"| Forward and backward | {' | '.join(COLUMNS)} | host, µs |\n{'|---' * 6}|")
    for name, job in jobs().items():
        if any(part in name for part in wanted):
            seconds, counts = host_seconds(job), count(job)
            cells = " | ".join(str(counts[column]) for column in COLUMNS)
            print(f"| {name} | {cells} | {1e6 * seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
