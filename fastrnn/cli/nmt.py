"""`fastrnn nmt`: the translator's commands."""

__lazy_modules__ = [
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
from contextlib import ExitStack
from typing import Any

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
from fastrnn.cli.output import add_jsonl, print_row, warn
from fastrnn.models import checkpoint
from fastrnn.models.extras import require
from fastrnn.models.files import InputError, line_blocks, open_bytes
from fastrnn.models.flaws import Flaws
from fastrnn.models.nmt import example
from fastrnn.models.nmt.corpus import read_pairs
from fastrnn.models.nmt.course import import_course_model
from fastrnn.models.nmt.model import NMT
from fastrnn.models.nmt.options import ORDERS, SETTINGS, Config, Search
from fastrnn.models.nmt.picture import check_picture, draw_attention
from fastrnn.models.nmt.task import Translation
from fastrnn.models.nmt.text import (
    Translated,
    bleu,
    choose_tokenize,
    translate_lines,
    translate_tokens,
)
from fastrnn.models.options import Settings
from fastrnn.models.run import open_run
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
    add_jsonl(parser)
    parser.add_argument(
        "--attention", metavar="F", help="draw the first sentence's attention: .png, .svg or .pdf"
    )

    parser = add_command(commands, "evaluate", "print the BLEU of a test set", _evaluate)
    _add_model(parser)
    _add_corpus(parser, "", "test")
    parser.add_argument(
        "--tokenize",
        choices=["none", "13a", "intl", "char", "zh"],
        help="sacreBLEU's tokeniser (default: zh or char for a script without spaces, or else "
        "13a for a subword model and none for a word model)",
    )

    parser = add_command(commands, "import", "convert the CS224n course's model.bin", _import)
    parser.set_defaults(prints=False)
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
    add_precision(parser)
    add_options(parser, "search", Search())


def _train(args: Namespace) -> None:
    config, settings = read_options(Config, args), read_options(Settings, args)
    with run_of(args) as run:
        flaws = Flaws()
        pairs = read_pairs(args.source, args.target, flaws)
        dev = read_pairs(args.dev_source, args.dev_target, flaws)
        task = Translation(pairs, dev, config, settings.seed, run.text_rules())
        vocab = task.model.vocab
        run.say(
            f"{len(task.lengths):,} training pairs ({task.left_out:,} left out for a side that is "
            f"empty or over {config.max_tokens} tokens); vocabularies of {len(vocab.src):,} and "
            f"{len(vocab.tgt):,}; on {run.device}."
        )
        if unused := len(dev) - len(task.dev[0].lengths):
            run.say(f"  Validation pairs left out for the same reasons: {unused:,}")
        for line in flaws.report():
            run.say(f"  {line}")
        train(task, settings, run)


def _translate(args: Namespace) -> int:
    search = read_options(Search, args)
    if args.n_best is not None and not 1 <= args.n_best <= search.beam_size:
        raise InputError(f"--n-best must be from 1 to --beam-size, {search.beam_size}")
    if args.attention is not None:
        check_picture(args.attention)
    model = load_for_serving(NMT, args)
    name, picture = args.input or "standard input", args.attention
    report, undrawn = _Report(model, name), None
    with ExitStack() as stack:
        if args.input is None and (sys.stdin is None or sys.stdin.closed):
            raise InputError("standard input is closed; give --input")
        stream: Any = (
            sys.stdin.buffer if args.input is None else stack.enter_context(open_bytes(args.input))
        )
        for block in line_blocks(stream, name):
            lines = list(enumerate(block, report.lines + 1))
            for line in translate_lines(model, lines, name, search, args.n_best or 1):
                report.add(line)
                _print(model, line, args)
                if picture and line.source:
                    undrawn, picture = _draw(model, line, picture), None
            sys.stdout.flush()
    status = report.close()
    if picture or undrawn:
        raise undrawn or InputError(f"{name} has no sentence to draw")
    return status


def _print(model: NMT, line: Translated, args: Namespace) -> None:
    for hypothesis in line.hypotheses:
        text = model.vocab.tokenizer.join(hypothesis.tokens)
        if args.n_best or args.jsonl:
            print_row({"line": line.number, "score": hypothesis.score, "text": text}, args.jsonl)
        else:
            print(text)


def _draw(model: NMT, line: Translated, path: str) -> Exception | None:
    """A failure is returned, so that it does not cost the later lines."""
    try:
        if not draw_attention(model, line.source, line.hypotheses[0].tokens, path):
            warn(
                f"{path}: the font lacks some characters; draw an .svg, or set font.family in "
                "matplotlibrc"
            )
    except (InputError, OSError) as error:
        return error
    return None


class _Report:
    """Warns of each line that failed or was cut, and at the end of what concerns the whole file."""

    def __init__(self, model: NMT, name: str) -> None:
        self.words, self.name = model.vocab.src, name
        self.lines = self.failed = self.tokens = self.unknown = 0

    def add(self, line: Translated) -> None:
        self.lines += 1
        self.tokens += len(line.source)
        self.unknown += sum(self.words[token] == UNK for token in line.source)
        if line.failure:
            self.failed += 1
            warn(line.failure)
        elif not line.hypotheses[0].finished:
            warn(f"{self.name}, line {line.number}: the translation was cut at --max-length")

    def close(self) -> int:
        """The exit status."""
        if self.unknown > _MOST_UNKNOWN * self.tokens:
            warn(
                f"{self.name}: the model does not know {self.unknown:,} of its {self.tokens:,} "
                "tokens; check that the language, case and tokenisation are those of the training "
                "text"
            )
        return 1 if self.failed else 0


def _evaluate(args: Namespace) -> int:
    search, flaws = read_options(Search, args), Flaws()
    require("sacrebleu")  # Before the work, not after it.
    model = load_for_serving(NMT, args)
    pairs = read_pairs(args.source, args.target, flaws)
    warn(*flaws.report())
    lines = [(pair.line, pair.source) for pair in pairs]
    report, texts = _Report(model, args.source), []
    for line in translate_lines(model, lines, args.source, search):
        report.add(line)
        texts.append(model.vocab.tokenizer.join(line.hypotheses[0].tokens))
    references = [pair.target for pair in pairs]
    print(bleu(texts, references, args.tokenize or choose_tokenize(model.vocab, references)))
    return report.close()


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
