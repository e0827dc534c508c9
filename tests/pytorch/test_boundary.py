"""csrc/torch/: torch's C ABI as we declare it, and what reaches native code without Python."""

import gc
import subprocess
import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch

import fastrnn
from fastrnn import Ragged, _backend
from fastrnn._comparison import placed, results_and_gradients
from fastrnn._torch_internals import facts_for_native_code
from tests.support import ROOT, THOROUGH
from tests.support.calls import CORE, Recorder, assert_agree, recorded_calls
from tests.support.libraries import using_cpu

PACKAGE = str(Path(fastrnn.__file__).parent)


@contextmanager
def python_calls():
    """Counts the calls of fastrnn's Python functions, and of native ops as "native"."""
    calls = Counter()

    def count(frame, event, function):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            calls[frame.f_code.co_qualname] += 1
        elif event == "c_call" and function.__name__ in ("call", "call_eagerly"):
            calls["native"] += 1

    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def test_our_declarations_are_those_of_torchs_headers():
    recent = "FASTRNN_TORCH_RECENT_FUNCTIONS(SAME)" * (torch.__version__ >= "2.16")
    source = f"""
        #define USE_CUDA
        #include <torch/csrc/inductor/aoti_torch/c/shim.h>
        #include <torch/csrc/stable/c/shim.h>
        #include <type_traits>
        #include "{ROOT / "csrc/torch/abi.h"}"
        using namespace fastrnn::boundary;
        #define SAME(result, name, ...) \\
          static_assert(std::is_same_v<decltype(&::name), decltype(Abi::name)>, #name);
        FASTRNN_TORCH_FUNCTIONS(SAME) FASTRNN_TORCH_CUDA_FUNCTIONS(SAME) {recent}
        static_assert(kAbiVersion == TORCH_VERSION_2_11_0);
    """
    headers = Path(torch.__file__).with_name("include")
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{headers}", "-x", "c++", "-"]
    compiler = subprocess.run(command, input=source, capture_output=True, text=True)
    assert compiler.returncode == 0, compiler.stderr


def test_the_binaries_link_to_neither_torch_nor_one_python():
    for path in (_backend.native().__file__, _backend.cpu_extension().path):
        assert path.endswith(".abi3.so")
        listing = subprocess.run(["readelf", "-d", path], capture_output=True, text=True).stdout
        needed = "".join(line for line in listing.splitlines() if "NEEDED" in line)
        assert "libstdc++" in needed
        assert not any(name in needed for name in ("torch", "c10", "python"))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="this torch has no such conversion")
def test_tensors_are_still_read_if_torch_changes_their_layout():
    library = str(Path(torch.__file__).with_name("lib") / "libtorch_python.so")
    facts = facts_for_native_code()
    facts["probes"].append((partial(getattr, _backend.choice, "reference"), False))
    x = torch.randn(3, 4)
    _backend.native().connect(library, facts | {"specimen_address": 0}, _backend)
    try:
        with python_calls() as calls:
            weights = fastrnn.masked_softmax(x)
    finally:
        _backend.native().connect(library, facts, _backend)
    assert calls["native"] == 1 and not calls["Op._dispatch"]
    torch.testing.assert_close(weights, x.softmax(-1))


@pytest.mark.parametrize("name", CORE)
def test_a_valid_call_is_checked_by_native_code_alone(name):
    case = CORE[name]
    args = placed(case.args(), torch.float32, "cpu")
    with python_calls() as calls:
        results_and_gradients(case.function, args, torch.float32)
    assert calls["native"]
    assert not [name for name in calls if "check_shapes" in name or name == "Op._dispatch"]


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("form", ["dense", "unbatched", "lengths", "listed", "ragged", "packed"])
def test_inference_runs_all_layers_in_one_call(kind, form):
    module = getattr(fastrnn, kind)(3, 5, 3, bidirectional=True).eval()
    x, lengths = torch.randn(4, 2, 3), torch.tensor([2, 4])
    ragged = Ragged.from_padded(x.transpose(0, 1), lengths)
    input, more = {
        "dense": (x, {}),
        "unbatched": (x[:, 0], {}),
        "lengths": (x, {"lengths": lengths}),
        "listed": (x, {"lengths": [2, 4]}),
        "ragged": (ragged, {}),
        "packed": (ragged.to_packed(), {}),
    }[form]
    with torch.no_grad():
        with fastrnn.backend("reference"):
            hx = module(input, **more)[1]
            expected = module(input, hx, **more)
        with python_calls() as calls:
            actual = module(input, hx, **more)
    assert not calls["Op.__call__"]
    assert_agree(actual, expected)


@pytest.mark.compile
def test_a_compiled_graph_calls_no_python_and_still_names_a_bad_value():
    torch.compiler.reset()
    layer = fastrnn.GRU(3, 4)

    @torch.compile(fullgraph=True)
    def scores(x, lengths):
        return fastrnn.masked_softmax(layer(x, lengths=lengths)[0].sum(2).T, lengths=lengths)

    x, lengths = torch.randn(5, 2, 3), torch.tensor([5, 2])
    scores(x, lengths)[0, 0].backward()
    with python_calls() as calls:
        scores(x, lengths)[0, 0].backward()
    assert not calls
    with pytest.raises(ValueError, match=r"lengths\[1\] is 9, outside 0 to 5"):
        scores(x, torch.tensor([5, 9]))


@pytest.mark.parametrize("name", CORE)
def test_the_boxed_kernels_give_the_same(name):
    """A dispatch mode sends them through the dispatcher, as AOTInductor does."""
    for op, args in recorded_calls(CORE[name], "cpu"):
        twin = getattr(torch.ops.fastrnn_native, op.overloadpacket.__name__).default
        with torch.no_grad():
            expected = op(*args)
            with Recorder(), python_calls() as calls:
                actual = twin(*args)
        assert calls.keys() == {"NativeOp._dispatch"}
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_a_boxed_kernel_names_a_bad_value():
    arguments = torch.ones(2, 3), None, torch.tensor([1, 7]), None
    op = torch.ops.fastrnn_native.masked_softmax
    with pytest.raises(RuntimeError, match=r"lengths\[1\] is 7"):
        op(*arguments)  # Not the overload, so straight to the dispatcher.
    with torch.profiler.profile(), pytest.raises(ValueError, match=r"lengths\[1\] is 7"):
        op.default(*arguments)


@pytest.mark.compile
@pytest.mark.skipif(not THOROUGH, reason="slow: `make release` runs it")
@torch.no_grad()
def test_aotinductor_calls_no_python(tmp_path):
    module, x = fastrnn.GRU(3, 4).eval(), torch.randn(5, 2, 3)
    program, path = torch.export.export(module, (x,)), str(tmp_path / "gru.pt2")
    compiled = torch._inductor.aoti_load_package(
        torch._inductor.aoti_compile_and_package(program, package_path=path)
    )
    with python_calls() as calls:
        actual = compiled(x)
    assert not calls
    torch.testing.assert_close(actual, module(x))


@pytest.mark.compile
def test_a_decomposed_export_keeps_the_public_op():
    program = torch.export.export(fastrnn.GRU(3, 4), (torch.randn(5, 2, 3),))
    code = program.run_decompositions().module().code
    assert "fastrnn.gru_layer" in code and "fastrnn_native" not in code


def test_tensors_whose_memory_is_not_their_value_go_through_the_dispatcher():
    x = torch.randn(3, 4)
    negated = torch.complex(x, x).conj().imag
    assert negated.is_neg()
    torch.testing.assert_close(fastrnn.masked_softmax(negated), (-x).softmax(-1))
    zeros = torch._efficientzerotensor(3, 4)
    torch.testing.assert_close(fastrnn.masked_softmax(zeros), torch.full((3, 4), 0.25))


def test_a_failed_allocation_raises_torchs_own_error():
    huge = torch.zeros(1).expand(2**30, 2**30)
    with pytest.raises(RuntimeError, match="allocate"):
        fastrnn.masked_softmax(huge)


def test_calls_keep_no_reference_even_when_they_fail():
    class Failing:
        def rnn_forward(self, params):
            raise ZeroDivisionError

    module, x = fastrnn.LSTM(3, 4, 2), torch.randn(5, 2, 3)
    weight = module.weight_hh_l1
    before = sys.getrefcount(weight)
    with torch.no_grad():
        output = weakref.ref(module(x)[0])
        with pytest.raises(ValueError, match="lengths"):
            module(x, lengths=torch.tensor([9, 1]))
        with using_cpu(Failing()), pytest.raises(ZeroDivisionError):
            module(x)
    given = weakref.ref(x)
    del x
    gc.collect()
    assert output() is None and given() is None and sys.getrefcount(weight) == before
