"""The `fastrnn` command.

Whatever imports torch is listed in `__lazy_modules__`, so from Python 3.15 `--help` is instant.
"""

__lazy_modules__ = ["torch", "fastrnn._selftest"]

import argparse
import errno
import io
import os
import sys

import torch

from fastrnn._selftest import check
from fastrnn.cli import gnr, nmt
from fastrnn.cli.arguments import add_command
from fastrnn.cli.output import warn
from fastrnn.models.extras import MissingExtra
from fastrnn.models.files import InputError, is_out_of_memory

# Our own writes name their file, so one of these without a name comes from standard output.
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fastrnn")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "test every kernel on this hardware, and say which are in use"
    add_command(commands, "check", summary, lambda _: check())
    nmt.add_commands(commands)
    gnr.add_commands(commands)
    args = parser.parse_args(argv)
    if sys.stderr is None:  # Closed. `print` would send the warnings to standard output.
        sys.stderr = io.StringIO()
    try:
        if args.prints:
            _prepare_stdout()
        status = args.run(args) or 0
        if args.prints:
            sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `head`.
        _flush_or_drop_stdout()
        return 141
    except (InputError, MissingExtra, OSError, MemoryError, RuntimeError) as error:
        if sys.flags.dev_mode:
            raise
        _flush_or_drop_stdout()
        warn(f"fastrnn: error: {_cause(error)}")
        return 1


def _prepare_stdout() -> None:
    if sys.stdout is None or sys.stdout.closed:
        raise InputError("standard output is closed")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # As every file is read, whatever the locale.


def _flush_or_drop_stdout() -> None:
    """If it cannot be flushed, Python must not try once more at exit."""
    try:
        if sys.stdout is not None and not sys.stdout.closed:
            sys.stdout.flush()
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and (error.filename or error.errno in _WRITE_ERRORS):
        return f"{error.filename or 'standard output'}: {error.strerror}"
    if is_out_of_memory(error) or isinstance(error, torch.OutOfMemoryError):
        return "out of memory; try a smaller batch, beam or model"
    if isinstance(error, RuntimeError):  # From a device or a fellow process. Advice follows it.
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return str(error)
