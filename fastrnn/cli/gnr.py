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
import math
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

import torch

from fastrnn.cli.arguments import (
    add_command,
    add_device,
    add_example,
    add_options,
    add_precision,
    add_training,
    example_run,
    load_for_serving,
    read_options,
    run_of,
)
from fastrnn.cli.output import add_jsonl, print_row, shown, warn
from fastrnn.models.extras import require
from fastrnn.models.files import InputError, read_text
from fastrnn.models.flaws import Flaws
from fastrnn.models.gnr import example
from fastrnn.models.gnr.batch import MAX_CHARACTERS
from fastrnn.models.gnr.metrics import squad_scores
from fastrnn.models.gnr.model import GNR, Answer
from fastrnn.models.gnr.options import SETTINGS, TRAINING_SEARCH, Config, Search
from fastrnn.models.gnr.squad import UNREADABLE, Question, read_squad
from fastrnn.models.gnr.task import (
    EMPTY,
    Reading,
    answerable,
    build_model,
    predict,
    scorable,
    suit_script,
    why_unanswerable,
)
from fastrnn.models.options import Settings
from fastrnn.models.trainer import train

_SQUAD = "SQuAD JSON or .jsonl, plain or .gz"
_NOT_FINITE = "the model's scores are not finite"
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
    parser.set_defaults(max_answer_words=None)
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
    add_jsonl(parser)

    parser = add_command(commands, "evaluate", "print exact match and F1 on a file", _evaluate)
    _add_model(parser)
    parser.add_argument("--input", required=True, metavar="F", help=_SQUAD)

    add_example(commands, "learn to read a log of shipments", _example)


def _add_model(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="checkpoint folder")
    add_device(parser)
    add_precision(parser)
    add_options(parser, "search", Search())


def _train(args: Namespace) -> None:
    config, search = read_options(Config, args), read_options(Search, args)
    settings = read_options(Settings, args)
    with run_of(args) as run:
        flaws, rules = Flaws(), run.text_rules()
        questions = [q for path in args.train for q in read_squad(path, flaws, ids=False)]
        dev = read_squad(args.dev, flaws, ids=False)
        usable = answerable(questions)
        if args.max_answer_words is None and rules > 1:
            config = suit_script(config, usable)
        torch.manual_seed(settings.seed)
        model = build_model(usable, config, args.vectors, args.language, flaws, rules)
        task = Reading(model, questions, dev, search, flaws, rules)
        run.say(
            f"{len(task.examples):,} of {len(questions):,} training questions are usable; "
            f"{len(model.vocab):,} words, which miss {task.unknown_share():.1%} of the passages; "
            f"on {run.device}."
        )
        for reason, count in task.left_out.most_common():
            run.say(f"  Left out for {reason}: {count:,}")
        for line in flaws.report():
            run.say(f"  {line}")
        train(task, settings, run)


def _answer(args: Namespace) -> int:
    if args.context_file is not None:  # A character takes up to 4 bytes.
        args.context = read_text(args.context_file, 4 * MAX_CHARACTERS["passage"])
    search, texts = read_options(Search, args), (args.question, args.context)
    if args.input is None and None in texts:
        raise InputError("give --context and --question, or --input")
    if args.input is not None and (
        texts != (None, None) or args.explain or args.jsonl or args.n_best is not None
    ):
        raise InputError(
            "--input goes with none of --context, --question, --explain, --n-best and --jsonl"
        )
    if args.explain and args.jsonl:
        raise InputError("--explain does not go with --jsonl")
    if require("regex").search(r"\p{Cs}", f"{args.question}{args.context}"):
        raise InputError("--context and --question must be UTF-8")
    if args.n_best is not None and args.n_best < 1:
        raise InputError(f"--n-best must be at least 1, got {args.n_best}")
    model = load_for_serving(GNR, args)
    if args.input is not None:
        return _answer_file(model, args.input, search)
    if args.explain:
        _explain(model, *texts, search, args.n_best or _EXPLAINED_PATHS)
        return 0
    for found in _finite(model.answer(*texts, **asdict(search)))[: args.n_best or 1]:
        if args.n_best or args.jsonl:
            fields = ("probability", "start", "end", "text")
            print_row({name: getattr(found, name) for name in fields}, args.jsonl)
        else:
            print(found.text)
    return 0


def _answer_file(model: GNR, path: str, search: Search) -> int:
    flaws = Flaws()
    questions = read_squad(path, flaws, answers=False)
    warn(*flaws.report())
    answers, failed = _predictions(model, questions, search)
    print(json.dumps(answers, indent=1))
    return 1 if failed or flaws.counts[UNREADABLE] else 0


def _finite(answers: list[Answer]) -> list[Answer]:
    if not all(math.isfinite(answer.probability) for answer in answers):
        raise InputError(_NOT_FINITE)
    return answers


def _evaluate(args: Namespace) -> int:
    search, flaws = read_options(Search, args), Flaws()
    every = read_squad(args.input, flaws, ids=False)
    questions = scorable(every, flaws)
    model = load_for_serving(GNR, args)
    warn(*flaws.report())
    answers, failed = _predictions(model, questions, search)
    left_out = {"unanswerable": len(every) - len(questions), "unreadable": flaws.counts[UNREADABLE]}
    counts = {"questions": len(questions)} | {name: n for name, n in left_out.items() if n}
    print(json.dumps(squad_scores(questions, answers) | counts))
    return 1 if failed else 0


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
    answers, _ = _predictions(model, test, Search())
    right = sum(answers[question.id] == question.references[0].text for question in test)
    print(f"\n{right} of {len(test)} unseen questions are answered exactly.")


def _predictions(
    model: GNR, questions: list[Question], search: Search
) -> tuple[dict[str, str], bool]:
    """The answers by id, and whether any failed. A question without one gets a warning and "".

    An empty question or passage is no failure: it has no answer to find.
    """
    usable = answerable(questions)
    found = dict(
        require("tqdm").tqdm(
            predict(model, usable, search), total=len(usable), leave=False, disable=None
        )
    )
    finite = {name: best.text for name, best in found.items() if math.isfinite(best.probability)}
    if found and not finite:
        raise InputError(_NOT_FINITE)
    failed = False
    for question in questions:
        if question.id not in finite:
            cause = why_unanswerable(question) or _NOT_FINITE
            warn(f"{question.place}: {cause}")
            failed |= cause != EMPTY
    return {question.id: finite.get(question.id, "") for question in questions}, failed


def _explain(model: GNR, question: str, passage: str, search: Search, most: int) -> None:
    steps = model.explain(question, passage, **asdict(search))
    _finite(steps.answers)
    for title, kept in zip(("Sentence", "Start word", "Span"), steps, strict=True):
        print(f"{title}: {len(kept)} kept")
        for found in kept[:most]:
            print(_explained(found, passage if kept is steps.starts else None))
        if rest := kept[most:]:
            print(f"  {sum(found.probability for found in rest):6.1%} in {len(rest)} more")
    print(f"Answer: {shown(steps.answers[0].text)}")


def _explained(found: Answer, passage: str | None) -> str:
    """A row of the search's table. With `passage`, the piece is marked amid the text after it."""
    text = found.text
    if passage is not None:
        text = f"[{text}]{passage[found.end : found.end + _TEXT_WIDTH]}"
    if len(text) > _TEXT_WIDTH:
        text = f"{text[: _TEXT_WIDTH - 3]}..."
    bar = "#" * sum(found.probability * _BAR_WIDTH > mark + 0.5 for mark in range(_BAR_WIDTH))
    place = f"{found.start}:{found.end}"
    return f"  {found.probability:6.1%} {bar:{_BAR_WIDTH}} {place:>9}  {shown(text)}"
