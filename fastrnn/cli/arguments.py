"""What the commands' parsers share."""

__lazy_modules__ = ["torch", "fastrnn.freezing", "fastrnn.models.checkpoint", "fastrnn.models.run"]

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from tempfile import TemporaryDirectory
from typing import Any

import torch

from fastrnn.freezing import freeze
from fastrnn.models import InputError
from fastrnn.models.checkpoint import Saveable
from fastrnn.models.options import Options, Settings
from fastrnn.models.run import Run, choose_device, open_run


def add_command(
    commands: Any, name: str, summary: str, run: Callable[[Namespace], int | None] | None = None
) -> ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run, prints=True)  # To standard output, which must then be open.
    return parser


def add_options(parser: ArgumentParser, title: str, defaults: Options) -> None:
    """An option for each field of `defaults`. `read_options` collects them."""
    group = parser.add_argument_group(title)
    for entry in fields(defaults):
        default = getattr(defaults, entry.name)
        kind: dict[str, Any] = {"type": entry.type, "metavar": "N" if entry.type is int else "X"}
        group.add_argument(
            f"--{entry.name.replace('_', '-')}",
            default=default,
            help=entry.metadata["help"] + f" (default: {default})" * (default is not None),
            **({"action": BooleanOptionalAction} if entry.type in (bool, bool | None) else kind),
        )


def read_options[SomeOptions: Options](kind: type[SomeOptions], args: Namespace) -> SomeOptions:
    """An option whose value is None takes the default of `kind`."""
    values = {entry.name: getattr(args, entry.name) for entry in fields(kind)}
    return kind(**{name: value for name, value in values.items() if value is not None})


def add_device(parser: ArgumentParser) -> None:
    """`--device`, for `fastrnn.models.run.choose_device`."""
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def add_precision(parser: ArgumentParser) -> None:
    """`--precision`, for `load_for_serving`."""
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16", "int8"],
        default="float32",
        help="of the weights; int8, the fastest, needs a CPU (default: float32)",
    )


def load_for_serving[Model: Saveable](kind: type[Model], args: Namespace) -> Model:
    """The model in `args.folder`, on `--device` and frozen to `--precision`."""
    device, dtype = choose_device(args.device), getattr(torch, args.precision)
    if dtype == torch.int8 and device.type != "cpu":
        raise InputError(f"--precision int8 runs on CPU only, not {device}; add --device cpu")
    model = kind.load(args.folder, device)
    # On a GPU the usual kernels run either way.
    return freeze(model, dtype) if device.type == "cpu" or dtype != torch.float32 else model


def add_training(parser: ArgumentParser, defaults: Settings) -> None:
    """The options of a `train` command, for `run_of` and `read_options(Settings, args)`."""
    parser.set_defaults(prints=False)
    parser.add_argument("--out", required=True, metavar="DIR", help="folder for the checkpoint")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on with the run in DIR, if any")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in DIR, if any")
    add_device(parser)
    add_options(parser, "training", defaults)


@contextmanager
def run_of(args: Namespace) -> Iterator[Run]:
    with open_run(args.out, args.device, resume=args.resume, overwrite=args.overwrite) as run:
        yield run
        run.say(f"The best model is in {run.folder}")


def add_example(commands: Any, summary: str, run: Callable[[Namespace], None]) -> None:
    """An `example` command, for `example_run`."""
    parser = add_command(commands, "example", summary, run)
    parser.add_argument("--out", metavar="DIR", help="keep the checkpoint in this folder")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in DIR, if any")
    add_device(parser)


@contextmanager
def example_run(args: Namespace) -> Iterator[Run]:
    with (
        TemporaryDirectory() as spare,
        open_run(args.out or spare, args.device, overwrite=args.overwrite) as run,
    ):
        yield run
