"""The `fastrnn` command.

Whatever imports torch is listed in `__lazy_modules__`, so from Python 3.15 `--help` is instant.
"""

__lazy_modules__ = ["torch", "fastrnn.check"]

import argparse
import io
import os
import sys

import torch

from fastrnn.check import check
from fastrnn.cli import gnr, nmt
from fastrnn.cli.arguments import add_command
from fastrnn.models.extras import MissingExtra
from fastrnn.models.files import InputError


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fastrnn")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "test every kernel on this hardware, and say which are in use"
    add_command(commands, "check", summary, lambda _: check())
    nmt.add_commands(commands)
    gnr.add_commands(commands)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # As every file is read, whatever the locale.
    try:
        status = args.run(args) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `head`. Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (MemoryError, torch.OutOfMemoryError):
        print("fastrnn: error: out of memory; try a smaller batch, beam or model", file=sys.stderr)
        return 1
    except (InputError, MissingExtra, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        cause = f"{error.filename}: {error.strerror}" if named else error  # type: ignore[union-attr]
        print(f"fastrnn: error: {cause}", file=sys.stderr)
        return 1
