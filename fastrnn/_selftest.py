"""`fastrnn check`: every kernel against the float64 reference, on this machine's hardware."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import fastrnn
from fastrnn import Beam, Ragged, _backend
from fastrnn._comparison import TOLERANCE, fp32_precision, verify
from fastrnn._worker import Worker, WorkerError
from fastrnn.models.nmt.stepping import Stepper
from fastrnn.reference.decoder_step import Weights

_BATCH, _STEPS = 11, 9
# Time enough for Triton to compile a sample, and for a stalled kernel to give up by itself.
SAMPLE_SECONDS = 90


class Sample(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: Sequence[Any]
    needs_cuda_build: bool = False
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext
    tf32: bool = False


def check() -> int:
    """Print the report. Returns 0 if every kernel for this hardware is installed and right."""
    print(f"fastrnn {version('fastrnn')}, torch {torch.__version__}")
    devices = [torch.device("cpu")]
    devices += [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    problems = sum(check_device(device) for device in devices)
    other = torch.accelerator.current_accelerator(check_available=True)
    if other is not None and other.type != "cuda":
        print(f"\nGPU: {other.type}")
        report_choices(other)
    elif len(devices) == 1:
        cause = (
            "this torch is a CPU-only build" if torch.version.cuda is None else "torch sees none"
        )
        built = "built" if _backend.has_cuda_build() else "not built (nvcc was not found)"
        print(f"\nGPU: not in use, because {cause}. The CUDA extension is {built}.")
    print(f"\n{problems} problems." if problems else "\nAll kernels agree with the reference.")
    return 1 if problems else 0


def check_device(device: torch.device) -> int:
    """Print each sample's largest relative errors. Returns the number of problems."""
    if device.type == "cuda":
        capability = "{}.{}".format(*torch.cuda.get_device_capability(device))
        title = f"GPU {device.index}: {torch.cuda.get_device_name(device)}, capability {capability}"
    else:
        title = (
            f"CPU: {_backend.instruction_sets()[-1]} kernels, as torch reports "
            f"{torch.backends.cpu.get_cpu_capability()}, on {torch.get_num_threads()} threads"
        )
    print(f"\n{title}")
    report_choices(device)
    if device.type == "cuda" and not _backend.reason_unavailable(device, needs_cuda_build=True):
        print(
            "  RNN, RNNCell and proj_size: torch's fused op, because only a CPU has their kernels"
        )
        plan = import_module("fastrnn.kernels.rnn").plan
        for hidden in (64, 256, 512, 1024, 2048):
            variant = plan(hidden, 32, 100, dtype=torch.float32, device=device).variant
            print(f"  (an LSTM of {hidden} units at batch 32 gets: {variant})")
    names = (str(dtype).removeprefix("torch.") for dtype in _backend.KERNEL_DTYPES)
    print(f"  {'largest relative error':<44}" + "".join(f"{name:>10}" for name in names))
    problems = 0
    with Worker(SAMPLE_SECONDS) as worker:
        for sample in samples(device):
            for problem in _check_sample(sample, device, worker):
                print(f"  PROBLEM: {problem}", flush=True)
                problems += 1
    return problems


def report_choices(device: torch.device) -> None:
    """Print which code runs for each dtype, and why if it is not our kernels."""
    for dtype in (*_backend.KERNEL_DTYPES, torch.float64):
        if device.type == "mps" and dtype == torch.float64:
            continue  # The device has no such type.
        print(f"  {str(dtype).removeprefix('torch.')}: {_backend.describe_choice(device, dtype)}")


def _check_sample(sample: Sample, device: torch.device, worker: Worker) -> list[str]:
    """Print the sample's row. Returns its problems."""
    if reason := _backend.reason_unavailable(device, sample.needs_cuda_build):
        return [f"{sample.name} has no kernel: {reason}"]
    cells, problems = [], []
    for dtype in [torch.float32] if sample.tf32 else _backend.KERNEL_DTYPES:
        try:
            cells.append(f"{worker.call(largest_error, sample.name, dtype, device):.0e}")
        except WorkerError as error:
            cells.append("FAILED")
            problems.append(f"{sample.name} in {dtype}: {error}")
    print(f"  {sample.name:<44}" + "".join(f"{cell:>10}" for cell in cells), flush=True)
    return problems


@cache
def samples(device: torch.device) -> list[Sample]:
    """A small call of every kernel."""
    torch.manual_seed(0)
    found = [*_recurrent_samples(device), *other_samples(), _translator_sample()]
    return [*found, *_frozen_samples()] if device.type == "cpu" else found


def largest_error(name: str, dtype: torch.dtype, device: torch.device) -> float:
    sample = next(sample for sample in samples(device) if sample.name == name)
    tolerance = TOLERANCE[torch.float16 if sample.tf32 else dtype]  # TF32 has float16's mantissa.
    precision = fp32_precision(torch.backends.cudnn.rnn, "tf32" if sample.tf32 else "ieee")
    with sample.setting(), precision, fp32_precision(torch.backends.cuda.matmul, "ieee"):
        return verify(sample.function, sample.args, dtype, device, tolerance)


def _recurrent_samples(device: torch.device) -> Iterator[Sample]:
    gpu = device.type == "cuda"
    for name, kind in (("lstm", fastrnn.LSTM), ("gru", fastrnn.GRU)):
        if gpu and not _backend.reason_unavailable(device, needs_cuda_build=True):
            yield from _gpu_variant_samples(name, kind, device)
        else:
            yield from (_layer_sample(f"{name}, {size} units", kind, size) for size in (25, 200))
    yield _cell_sample(fastrnn.LSTMCell)
    yield _cell_sample(fastrnn.GRUCell)
    if not gpu:
        yield _cell_sample(fastrnn.RNNCell)
        yield _layer_sample("lstm, with a projection", partial(fastrnn.LSTM, proj_size=30), 70)
        yield _layer_sample("rnn, tanh", fastrnn.RNN, 70)
        yield _layer_sample("rnn, relu", _relu_far_from_zero, 70)


def _gpu_variant_samples(name: str, kind: type, device: torch.device) -> Iterator[Sample]:
    kernels = import_module("fastrnn.kernels.rnn")
    for variant, hidden in (("step", 200), ("block", 25), ("cluster", 200), ("group", 200)):
        with fp32_precision(torch.backends.cudnn.rnn, "ieee"):  # Needs the most room.
            if not kernels.can_run(variant, hidden, torch.float32, device):
                continue
        setting = partial(mock.patch.dict, os.environ, FASTRNN_LSTM_VARIANT=variant)
        sample = _layer_sample(f"{name}, {variant} kernel", kind, hidden)._replace(setting=setting)
        yield sample
        yield sample._replace(name=f"{sample.name}, TF32", tf32=True)


def _relu_far_from_zero(inputs: int, hidden: int, **options: Any) -> torch.nn.RNN:
    """Each unit stays on or off. One that rounding moved across zero would get another gradient."""
    module = fastrnn.RNN(inputs, hidden, nonlinearity="relu", **options).requires_grad_(False)
    for _, w_hh, b_ih, _ in module.all_weights:
        w_hh.div_(8)
        b_ih[::2], b_ih[1::2] = 4, -4
    return module


def _module_sample(name: str, module: torch.nn.Module, x: Tensor, **options: Tensor) -> Sample:
    def run(parameters: dict[str, Tensor], x: Tensor, options: dict[str, Tensor]) -> Any:
        call = partial(torch.func.functional_call, module, parameters)
        found = call(x, options)
        return call((x, found)) if isinstance(module, torch.nn.RNNCellBase) else found

    return Sample(name, run, (module.state_dict(), x, options), needs_cuda_build=True)


def _layer_sample(name: str, build: Callable[..., torch.nn.Module], hidden: int) -> Sample:
    x, lengths = torch.randn(_STEPS, _BATCH, 20), torch.arange(_BATCH) % (_STEPS + 1)
    return _module_sample(name, build(20, hidden, bidirectional=True), x, lengths=lengths)


def _cell_sample(kind: type) -> Sample:
    return _module_sample(f"{kind.__name__}, two steps", kind(20, 70), torch.randn(_BATCH, 20))


def _frozen_samples() -> Iterator[Sample]:
    """The narrow formats take one step, since a later one might round a value the other way."""

    def sample(name: str, module: torch.nn.Module, format: torch.dtype, *args: Any) -> Sample:
        frozen = fastrnn.freeze(module, format)
        tensors = dict(frozen.named_buffers()) | frozen.state_dict()
        run = partial(torch.func.functional_call, frozen)
        return Sample(f"frozen {name}", run, (tensors, args), setting=torch.no_grad)

    x, state = torch.randn(_STEPS, _BATCH, 131), tuple(torch.randn(2, _BATCH, 70))
    x[:, ::4, 0] = 40  # In int8 these rows take a second term.
    yield sample("gru, float32", fastrnn.GRU(131, 70, bidirectional=True), torch.float32, x)
    dots = _backend.cpu_extension().choose_frozen_dots({"native": 1}) if _has_cpu_kernels() else 0
    for bit, format in enumerate(("bfloat16", "int8"), 1):
        name = f"cell, {format}, {'dot' if dots >> bit & 1 else 'no dot'} instruction"
        yield sample(name, fastrnn.LSTMCell(131, 70), getattr(torch, format), x[0], state)


def _has_cpu_kernels() -> bool:
    return not _backend.reason_unavailable(torch.device("cpu"), needs_cuda_build=False)


def _translator_sample() -> Sample:
    """Two steps of the decoder in a search, which on a CPU has a kernel of its own."""

    def decode(weights: Weights, keys: Ragged, values: Ragged, first: Any, *choices: Any) -> Any:
        decoder: Any = Stepper(weights, keys, values, first, 2)
        return decoder.start().values.clone(), decoder.advance(*choices).values

    cell = torch.nn.LSTMCell(24 + 50, 50).parameters()
    weights = Weights(torch.randn(70, 24), *cell, *(torch.randn(50 + 70, 50) / 7).split([50, 70]))
    keys, values = (Ragged.from_lengths(torch.randn(45, 50), [37, 3, 5]) for _ in range(2))
    parents, tokens = torch.zeros(3, 2, dtype=torch.int64), torch.tensor([[4, 69], [9, 5], [4, 7]])
    args = (weights, keys, values, tuple(torch.randn(2, 3, 50)), parents, tokens)
    return Sample("the translator's step", decode, args, setting=torch.no_grad)


def other_samples() -> Iterator[Sample]:
    """Of the ops that are not recurrent layers."""
    lengths = torch.tensor([37, 0, 5, 70, 1, 12])
    key, value = torch.randn(6, 70, 24), torch.randn(6, 70, 50)

    def attend(query: Any, key: Any, value: Any, lengths: Any) -> Any:
        return fastrnn.masked_attention(query, key, value, lengths=lengths, scale=0.2)

    def normalise(scores: Any, lengths: Any) -> Any:
        return fastrnn.masked_softmax(scores, lengths=lengths)

    def beam_loss(*steps: Any) -> Any:
        return fastrnn.cross_entropy_over_beam([Beam(*step) for step in steps], "none")

    def search(steps: Any) -> Any:
        beams = fastrnn.Beams.start(6, 4, end=0, max_length=4, device=steps[0].device)
        for logits in steps:
            beams = fastrnn.beam_step(logits, beams)
        return beams[:5]

    yield Sample("masked_softmax", normalise, (torch.randn(6, 3, 70), lengths))
    yield Sample("masked_attention, one query", attend, (torch.randn(6, 24), key, value, lengths))
    many = torch.randn(6, 40, 24)
    yield Sample("masked_attention, many queries", attend, (many, key, value, lengths))
    words, keys = Ragged.from_padded(many, [9, 3, 0, 5, 1, 7]), Ragged.from_padded(value, lengths)
    cell = [*torch.nn.LSTMCell(24 + 50, 50).parameters(), torch.randn(50, 50) / 7]
    decoder = (words, keys, keys.with_values(keys.values.flip(1)), None, *cell)
    yield Sample("attention_decoder", fastrnn.attention_decoder, decoder, True)
    for k, scale in ((4, 1), (300, 400)):
        scores = Ragged.from_lengths(torch.randn(int(lengths.sum()) * scale), lengths * scale)
        yield Sample(f"kmax_seq_score, k = {k}", fastrnn.kmax_seq_score, (scores, k), True)
    yield Sample("beam_step", search, (list(3 * torch.randn(3, 6, 4, 1100)),), True)
    rows = Ragged.from_padded(value, lengths)
    picks = torch.tensor([[2, 0, 2], [1, -1, -1]])
    yield Sample("sub_nested_seq", fastrnn.sub_nested_seq, (Ragged(rows, [0, 4, 6]), picks))
    starts = torch.stack([lengths // 2, lengths // 3], 1).where(lengths[:, None] > 0, -1)
    yield Sample("seq_slice", fastrnn.seq_slice, (rows, starts))
    first = (Ragged(torch.randn(7), [0, 4, 7]), picks.new_tensor([[2, 0], [1, -1]]), [0, 2])
    second = (Ragged(torch.randn(9), [0, 2, 6, 9]), picks.new_tensor([[1], [3], [0]]), [1, 0])
    yield Sample("cross_entropy_over_beam", beam_loss, (first, second))
    smoothed = partial(fastrnn.vocab_cross_entropy, label_smoothing=0.1, ignore_index=0)
    projection = (torch.randn(70, 24), torch.randn(700, 24) / 4, torch.arange(70) % 9 * 87)
    yield Sample("vocab_cross_entropy", smoothed, (*projection, torch.randn(700)), True)
