"""What `import fastrnn` and the command's `--help` import, each in a process of its own."""

import subprocess
import sys

import pytest
import torch

import fastrnn
from tests.support import ROOT
from tests.support.calls import defined_ops

LAZY = sys.version_info >= (3, 15)


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.fixture
def script(tmp_path):
    """The `fastrnn` command as pip writes it."""
    path = tmp_path / "fastrnn"
    path.write_text(
        f"import sys\nsys.path.append({str(ROOT)!r})\n"
        "from fastrnn.cli import main\nsys.exit(main())\n"
    )
    return path


@pytest.mark.parametrize(
    ("as_module", "command", "shown"),
    [(False, "", "translator"), (True, "nmt train", "--subwords"), (False, "gnr answer", "32")],
)
def test_help_imports_no_torch_where_imports_can_be_lazy(script, as_module, command, shown):
    program = ["-m", "fastrnn"] if as_module else [script]
    done = python("-X", "importtime", *program, *command.split(), "--help")
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert shown in done.stdout and "argparse" in imported
    assert bool({"torch", "numpy"} & imported) != LAZY


class Softmax(torch.nn.Module):
    def forward(self, scores, lengths):
        return fastrnn.masked_softmax(scores, lengths=lengths)


@pytest.mark.compile
@pytest.mark.parametrize("imports", ["fastrnn, torch", "torch, fastrnn"])
def test_a_plain_import_registers_every_op(tmp_path, imports):
    program = torch.export.export(Softmax(), (torch.randn(1, 3), torch.tensor([3])))
    assert "fastrnn.masked_softmax" in str(program.graph)
    torch.export.save(program, tmp_path / "program.pt2")
    code = f"""
import sys, {imports}
print(torch.export.load(sys.argv[1]).module()(torch.ones(1, 3), torch.tensor([2])).tolist())
print(*(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fastrnn::")))
"""
    weights, ops = python("-c", code, tmp_path / "program.pt2", "--help").stdout.splitlines()
    assert weights == "[[0.5, 0.5, 0.0]]"
    assert set(ops.split()) == defined_ops()
