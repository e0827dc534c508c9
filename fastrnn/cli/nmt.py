"""`fastrnn nmt`: the translator's commands."""

__lazy_modules__ = [
    "fastrnn.beams",
    "fastrnn.models",
    "fastrnn.models.nmt",
    "fastrnn.models.nmt.corpus",
    "fastrnn.models.nmt.course",
    "fastrnn.models.nmt.model",
    "fastrnn.models.nmt.picture",
    "fastrnn.models.nmt.task",
    "fastrnn.models.nmt.text",
    "fastrnn.models.run",
    "fastrnn.models.trainer",
    "fastrnn.models.vocab",
]

import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from contextlib import ExitStack
from typing import Any

from fastrnn.beams import Hypothesis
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
from fastrnn.models import checkpoint
from fastrnn.models.extras import require
from fastrnn.models.files import InputError, line_blocks, open_bytes
from fastrnn.models.nmt import example
from fastrnn.models.nmt.corpus import read_pairs
from fastrnn.models.nmt.course import import_course_model
from fastrnn.models.nmt.model import NMT
from fastrnn.models.nmt.options import ORDERS, SETTINGS, Config, Search
from fastrnn.models.nmt.picture import check_picture, draw_attention
from fastrnn.models.nmt.task import Translation
from fastrnn.models.nmt.text import bleu, tokenize_line, translate_tokens
from fastrnn.models.options import Settings
from fastrnn.models.run import choose_device, open_run
from fastrnn.models.trainer import train
from fastrnn.models.vocab import UNK

# Past this share of unknown tokens, text is likely not prepared as the training text was.
_MOST_UNKNOWN = 0.25


def add_commands(parent: Any) -> None:
    group = add_command(parent, "nmt", "the attentional translator")
    commands = group.add_subparsers(required=True, metavar="COMMAND")

    parser = add_command(commands, "train", "train on a parallel corpus", _train)
    _add_corpus(parser, "", "training")
    _add_corpus(parser, "dev-", "validation")
    add_options(parser, "model", Config())
    add_training(parser, SETTINGS)

    parser = add_command(commands, "translate", "translate each line of the input", _translate)
    _add_model(parser)
    parser.add_argument("--input", metavar="F", help="text file (default: standard input)")
    parser.add_argument(
        "--n-best",
        type=int,
        metavar="N",
        help="print up to N rows for each line: its number, a score and a text, tab-separated",
    )
    parser.add_argument(
        "--attention", metavar="F", help="draw the first sentence's attention: .png, .svg or .pdf"
    )

    parser = add_command(commands, "evaluate", "print the BLEU of a test set", _evaluate)
    _add_model(parser)
    _add_corpus(parser, "", "test")
    parser.add_argument(
        "--tokenize",
        choices=["none", "13a", "intl", "char", "zh"],
        help="sacreBLEU's tokeniser (default: 13a for a subword model, none for a word model)",
    )

    parser = add_command(commands, "import", "convert the CS224n course's model.bin", _import)
    parser.add_argument("file", metavar="F", help="the course's model.bin")
    parser.add_argument(
        "--order",
        required=True,
        choices=ORDERS,
        help="what your step() passed to combined_output_projection: cat([a_t, dec_hidden]) is "
        "attention-first, and cat([dec_hidden, a_t]) is hidden-first",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="a new checkpoint folder")
    parser.add_argument("--overwrite", action="store_true", help="replace the model in DIR, if any")

    add_example(commands, "learn to translate German numbers", _example)


def _add_corpus(parser: ArgumentParser, prefix: str, purpose: str) -> None:
    for side in ("source", "target"):
        summary = f"{purpose} text in the {side} language, one sentence a line, plain or .gz"
        parser.add_argument(f"--{prefix}{side}", required=True, metavar="F", help=summary)


def _add_model(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="checkpoint folder")
    add_device(parser)
    add_options(parser, "search", Search())


def _train(args: Namespace) -> None:
    config, settings = read_options(Config, args), read_options(Settings, args)
    with run_of(args) as run:
        pairs = read_pairs(args.source, args.target)
        dev = read_pairs(args.dev_source, args.dev_target)
        task = Translation(pairs, dev, config, settings.seed)
        vocab = task.model.vocab
        run.say(
            f"{len(task.lengths):,} training pairs ({task.left_out:,} left out for a side that is "
            f"empty or over {config.max_tokens} tokens); vocabularies of {len(vocab.src):,} and "
            f"{len(vocab.tgt):,}; on {run.device}."
        )
        train(task, settings, run)


def _translate(args: Namespace) -> None:
    search = read_options(Search, args)
    if args.n_best is not None and not 1 <= args.n_best <= search.beam_size:
        raise InputError(f"--n-best must be from 1 to --beam-size, {search.beam_size}")
    if args.attention is not None:
        check_picture(args.attention)
    model = NMT.load(args.folder, choose_device(args.device))
    name, picture, number = args.input or "standard input", args.attention, 0
    ids: Counter[int] = Counter()
    with ExitStack() as stack:
        stream: Any = (
            sys.stdin.buffer if args.input is None else stack.enter_context(open_bytes(args.input))
        )
        for lines in line_blocks(stream, name):
            sentences = [
                tokenize_line(model, line, name, number + i) for i, line in enumerate(lines, 1)
            ]
            ids.update(_source_ids(model, sentences))
            results = translate_tokens(model, sentences, search, args.n_best or 1)
            for tokens, hypotheses in zip(sentences, results, strict=True):
                number += 1
                best = _best(hypotheses, name, number)
                if args.n_best is None:
                    print(model.vocab.tokenizer.join(best))
                for hypothesis in hypotheses if args.n_best else []:
                    text = model.vocab.tokenizer.join(hypothesis.tokens)
                    print(number, f"{hypothesis.score:.4f}", text, sep="\t")
                if picture and tokens:
                    _draw(model, tokens, best, picture)
                    picture = None
            sys.stdout.flush()
    _report_unknown(ids, name)
    if picture:
        raise InputError(f"{name} has no sentence to draw")


def _draw(model: NMT, source: list[str], target: list[str], path: str) -> None:
    if not draw_attention(model, source, target, path):
        print(
            f"{path}: the font lacks some characters; draw an .svg, or set font.family in "
            "matplotlibrc",
            file=sys.stderr,
        )


def _source_ids(model: NMT, sentences: list[list[str]]) -> Counter[int]:
    return Counter(model.vocab.src[token] for tokens in sentences for token in tokens)


def _report_unknown(ids: Counter[int], name: str) -> None:
    if ids[UNK] > _MOST_UNKNOWN * ids.total():
        print(
            f"{name}: the model does not know {ids[UNK]:,} of its {ids.total():,} tokens; check "
            "that the language, case and tokenisation are those of the training text",
            file=sys.stderr,
        )


def _best(hypotheses: list[Hypothesis], name: str, number: int) -> list[str]:
    if not hypotheses:
        raise InputError(f"{name}, line {number}: the model's scores are not finite")
    if not hypotheses[0].finished:
        print(f"{name}, line {number}: the translation was cut at --max-length", file=sys.stderr)
    return hypotheses[0].tokens


def _evaluate(args: Namespace) -> None:
    search = read_options(Search, args)
    require("sacrebleu")  # Before the work, not after it.
    model = NMT.load(args.folder, choose_device(args.device))
    pairs, tokenizer = read_pairs(args.source, args.target), model.vocab.tokenizer
    sentences = [tokenize_line(model, pair.source, args.source, pair.line) for pair in pairs]
    _report_unknown(_source_ids(model, sentences), args.source)
    results = zip(pairs, translate_tokens(model, sentences, search), strict=True)
    texts = [tokenizer.join(_best(found, args.source, pair.line)) for pair, found in results]
    tokenize = args.tokenize or ("13a" if tokenizer.subwords else "none")
    print(bleu(texts, [pair.target for pair in pairs], tokenize))


def _import(args: Namespace) -> None:
    model = import_course_model(args.file, args.order)
    with open_run(args.out, "cpu", overwrite=args.overwrite) as run:
        checkpoint.remove(run.folder, checkpoint.TRAINING)  # Resuming it would undo the import.
        model.save(run.folder)
        run.say(f"The model is in {run.folder}")


def _example(args: Namespace) -> None:
    pairs = example.number_pairs(5_400)
    test, dev, training = pairs[:200], pairs[200:400], pairs[400:]
    with example_run(args) as run:
        train(Translation(training, dev, example.CONFIG, seed=0), example.SETTINGS, run)
        model = NMT.load(run.folder, run.device)
    results = translate_tokens(model, [pair.source.split() for pair in test], Search())
    texts = [" ".join(hypotheses[0].tokens) for hypotheses in results]
    for pair, text in zip(test[:5], texts, strict=False):
        print(f"{pair.source}\n  -> {text}")
    right = sum(text == pair.target for pair, text in zip(test, texts, strict=True))
    print(f"{right} of {len(test)} unseen numbers are translated exactly.")
