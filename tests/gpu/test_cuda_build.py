"""What nvcc made of the CUDA kernels, read from the built extension. Nothing runs."""

import re
import subprocess
from functools import cache
from importlib.util import find_spec

import pytest
import triton

pytestmark = pytest.mark.toolchain

EXTENSION = find_spec("fastrnn._cuda")
RECURRENT = re.compile("(rnn_step|rnn_team_|decoder_step)")
OVERLAPPING = re.compile(r"\d(rnn_step|decoder_step_\w+?|decoder_attend)I")


@cache
def dump(what, architecture):
    """cuobjdump's text for each kernel, by its mangled name."""
    command = [triton.knobs.nvidia.cuobjdump.path, what, "-arch", architecture, EXTENSION.origin]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    _, *parts = re.split(r"Function (?:: )?(\w+)", text)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.fixture(params=["sm_80", "sm_90"])
def architecture(request):
    if EXTENSION is None or not dump("--dump-resource-usage", request.param):
        pytest.skip(f"the build has no code for {request.param}")
    return request.param


def recurrent_kernels(architecture):
    kernels = {
        name: code
        for name, code in dump("--dump-sass", architecture).items()
        if RECURRENT.search(name) and (architecture != "sm_80" or "Cluster" not in name)
    }
    assert {RECURRENT.search(name)[1] for name in kernels} == {
        "rnn_step",
        "rnn_team_",
        "decoder_step",
    }
    return kernels


def test_no_kernel_spills_or_uses_local_memory(architecture):
    usage = dump("--dump-resource-usage", architecture)
    assert [name for name, text in usage.items() if not re.search("STACK:0 .*LOCAL:0", text)] == []


def test_the_recurrence_uses_tensor_cores_and_wide_loads(architecture):
    for name, code in recurrent_kernels(architecture).items():
        # The decoder's last matmul reads no gates, so its wide loads are those of its operands.
        wide = "LDGSTS.E.BYPASS.128" if "combine" in name else "LDG.E.128"
        for instruction in ("HMMA.16816.F32", "LDSM.16.MT88.4", wide):
            assert instruction in code, (name, instruction)


def test_exchanges_use_the_instructions_they_were_designed_for(architecture):
    for name, code in recurrent_kernels(architecture).items():
        if "Cluster" in name:
            assert "STAS.128" in code and "SYNCS.PHASECHK.TRANS64.TRYWAIT" in code, name
        if "Group" in name:
            assert "MEMBAR.ALL.GPU" in code and "LDG.E.STRONG.GPU" in code, name
            # Such a load may return what the cache held before another block wrote.
            assert not re.search(r"LDG\S*\.CONSTANT", code), name


def test_overlapping_launches_wait_before_they_store_or_end():
    if EXTENSION is None or not (kernels := dump("--dump-sass", "sm_90")):
        pytest.skip("the build has no code for sm_90")
    codes = [code for name, code in kernels.items() if OVERLAPPING.search(name)]
    assert len(codes) == 14
    for code in codes:
        before, wait, _ = code.partition("ACQBULK")
        assert wait and not re.search("STG|EXIT", before)
        assert not re.search(r"LDG\S*\.CONSTANT", code)  # It may miss the last launch's writes.


def test_no_kernel_adds_floats_atomically(architecture):
    for name, code in dump("--dump-sass", architecture).items():
        assert not re.search(r"\b(RED|ATOM)\w*\.\S*F(16|32|64)", code), name


def test_bounds_checks_are_compiled_in(architecture):
    (code,) = (
        code for name, code in dump("--dump-sass", architecture).items() if "11rnn_prepareE" in name
    )
    assert "CALL.ABS" in code  # To __assertfail, which the driver supplies.
