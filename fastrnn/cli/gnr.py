"""`fastrnn gnr`: the reader's commands."""

__lazy_modules__ = [
    "torch",
    "fastrnn.models.gnr",
    "fastrnn.models.gnr.batch",
    "fastrnn.models.gnr.metrics",
    "fastrnn.models.gnr.model",
    "fastrnn.models.gnr.squad",
    "fastrnn.models.gnr.task",
    "fastrnn.models.run",
    "fastrnn.models.trainer",
]

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

import torch

from fastrnn.cli.arguments import (
    add_command,
    add_device,
    add_example,
    add_options,
    add_training,
    example_run,
    read_options,
    run_of,
)
from fastrnn.models.extras import require
from fastrnn.models.files import InputError, read_text
from fastrnn.models.gnr import example
from fastrnn.models.gnr.batch import MAX_CHARACTERS
from fastrnn.models.gnr.metrics import squad_scores
from fastrnn.models.gnr.model import GNR, Answer
from fastrnn.models.gnr.options import SETTINGS, TRAINING_SEARCH, Config, Search
from fastrnn.models.gnr.squad import Question, read_squad
from fastrnn.models.gnr.task import Reading, answerable, build_model, predict, require_references
from fastrnn.models.options import Settings
from fastrnn.models.run import choose_device
from fastrnn.models.trainer import train

_SQUAD = "SQuAD JSON, plain or .gz"
_EXPLAINED_PATHS, _BAR_WIDTH, _TEXT_WIDTH = 5, 10, 64


def add_commands(parent: Any) -> None:
    group = add_command(parent, "gnr", "the Globally Normalized Reader")
    commands = group.add_subparsers(required=True, metavar="COMMAND")

    parser = add_command(commands, "train", "train on questions with answers", _train)
    add = parser.add_argument
    add("--train", required=True, nargs="+", action="extend", metavar="F", help=_SQUAD)
    add("--dev", required=True, metavar="F", help="questions whose F1 chooses the checkpoint")
    add("--vectors", metavar="F", help="GloVe or word2vec text (default: learn the embeddings)")
    add("--language", default="en", metavar="CODE", help="for splitting sentences (default: en)")
    add_options(parser, "model", Config())
    add_options(parser, "search", TRAINING_SEARCH)
    add_training(parser, SETTINGS)

    parser = add_command(commands, "answer", "answer one question, or those of a file", _answer)
    _add_model(parser)
    add = parser.add_argument
    add("--input", metavar="F", help=f"{_SQUAD}; prints the predictions for SQuAD's scorer")
    passage = parser.add_mutually_exclusive_group()
    passage.add_argument("--context", metavar="TEXT", help="the passage")
    passage.add_argument("--context-file", metavar="F", help="a text file that holds the passage")
    add("--question", metavar="TEXT", help="the question about it")
    add("--explain", action="store_true", help="show what each step of the search kept")
    add(
        "--n-best",
        type=int,
        metavar="N",
        help="print up to N answers: probability, start, end and text, tab-separated; "
        f"with --explain, show N paths a step (default: {_EXPLAINED_PATHS})",
    )

    parser = add_command(commands, "evaluate", "print exact match and F1 on a file", _evaluate)
    _add_model(parser)
    parser.add_argument("--input", required=True, metavar="F", help=_SQUAD)

    add_example(commands, "learn to read a log of shipments", _example)


def _add_model(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="checkpoint folder")
    add_device(parser)
    add_options(parser, "search", Search())


def _train(args: Namespace) -> None:
    config, search = read_options(Config, args), read_options(Search, args)
    settings = read_options(Settings, args)
    with run_of(args) as run:
        questions = [question for path in args.train for question in read_squad(path)]
        dev = read_squad(args.dev)
        torch.manual_seed(settings.seed)
        model = build_model(answerable(questions), config, args.vectors, args.language)
        task = Reading(model, questions, dev, search)
        run.say(
            f"{len(task.examples):,} of {len(questions):,} training questions are usable; "
            f"{len(model.vocab):,} words, which miss {task.unknown_share():.1%} of the passages; "
            f"on {run.device}."
        )
        for reason, count in (+task.left_out).most_common():
            run.say(f"  Left out for {reason}: {count:,}")
        train(task, settings, run)


def _answer(args: Namespace) -> None:
    if args.context_file is not None:  # A character takes up to 4 bytes.
        args.context = read_text(args.context_file, 4 * MAX_CHARACTERS["passage"])
    search, texts = read_options(Search, args), (args.question, args.context)
    if args.input is None and None in texts:
        raise InputError("give --context and --question, or --input")
    if args.input is not None and (
        texts != (None, None) or args.explain or args.n_best is not None
    ):
        raise InputError("--input goes with none of --context, --question, --explain and --n-best")
    if require("regex").search(r"\p{Cs}", f"{args.question}{args.context}"):
        raise InputError("--context and --question must be UTF-8")
    if args.n_best is not None and args.n_best < 1:
        raise InputError(f"--n-best must be at least 1, got {args.n_best}")
    model = GNR.load(args.folder, choose_device(args.device))
    if args.input is not None:
        print(json.dumps(_predictions(model, read_squad(args.input), search), indent=1))
    elif args.explain:
        _explain(model, *texts, search, args.n_best or _EXPLAINED_PATHS)
    elif args.n_best:
        for found in model.answer(*texts, **asdict(search))[: args.n_best]:
            print(f"{found.probability:.4f}", found.start, found.end, _shown(found.text), sep="\t")
    else:
        print(model.answer(*texts, **asdict(search))[0].text)


def _evaluate(args: Namespace) -> None:
    search, questions = read_options(Search, args), read_squad(args.input)
    require_references(questions)
    model = GNR.load(args.folder, choose_device(args.device))
    scores = squad_scores(questions, _predictions(model, questions, search))
    print(json.dumps({**scores, "questions": len(questions)}))


def _example(args: Namespace) -> None:
    questions = example.shipping_questions(2_400)
    test, dev, training = questions[:200], questions[200:400], questions[400:]
    with example_run(args) as run:
        torch.manual_seed(0)
        model = build_model(training, example.CONFIG, None, "en")
        train(Reading(model, training, dev, TRAINING_SEARCH), example.SETTINGS, run)
        model = GNR.load(run.folder, run.device)
    print(f"{test[0].passage}\n\n{test[0].text}\n")
    _explain(model, test[0].text, test[0].passage, Search(), 3)
    answers = _predictions(model, test, Search())
    right = sum(answers[question.id] == question.references[0].text for question in test)
    print(f"\n{right} of {len(test)} unseen questions are answered exactly.")


def _predictions(model: GNR, questions: list[Question], search: Search) -> dict[str, str]:
    """A question that is empty, or whose passage is, gets a warning and an empty answer."""
    usable = answerable(questions)
    found = dict(
        require("tqdm").tqdm(
            predict(model, usable, search), total=len(usable), leave=False, disable=None
        )
    )
    for question in questions:
        if question.id not in found:
            print(f"{question.place}: the question or its passage is empty", file=sys.stderr)
    return {question.id: found.get(question.id, "") for question in questions}


def _explain(model: GNR, question: str, passage: str, search: Search, most: int) -> None:
    steps = model.explain(question, passage, **asdict(search))
    for title, kept in zip(("Sentence", "Start word", "Span"), steps, strict=True):
        print(f"{title}: {len(kept)} kept")
        for found in kept[:most]:
            print(_explained(found, passage if kept is steps.starts else None))
        if rest := kept[most:]:
            print(f"  {sum(found.probability for found in rest):6.1%} in {len(rest)} more")
    print(f"Answer: {_shown(steps.answers[0].text)}")


def _explained(found: Answer, passage: str | None) -> str:
    """A row of the search's table. With `passage`, the piece is marked amid the text after it."""
    text = found.text
    if passage is not None:
        text = f"[{text}]{passage[found.end : found.end + _TEXT_WIDTH]}"
    if len(text) > _TEXT_WIDTH:
        text = f"{text[: _TEXT_WIDTH - 3]}..."
    bar = "#" * sum(found.probability * _BAR_WIDTH > mark + 0.5 for mark in range(_BAR_WIDTH))
    place = f"{found.start}:{found.end}"
    return f"  {found.probability:6.1%} {bar:{_BAR_WIDTH}} {place:>9}  {_shown(text)}"


def _shown(text: str) -> str:
    """On one line, and without the control characters that would steer a terminal."""
    return require("regex").sub(r"[\p{Cc}\p{Cs}\p{Zl}\p{Zp}\p{Bidi_Control}]", " ", text)
