"""The translator's beam search, for many sentences at once."""

from collections.abc import Callable, Iterator, Sequence

import torch

from fastrnn.beams import Beams, Hypothesis
from fastrnn.models.nmt.stepping import Stepper
from fastrnn.models.vocab import END, PAD, START, Vocab
from fastrnn.ops.beam_step import beam_step

# The most hypotheses, logits and source tokens in one batch.
_CPU_BATCH = (2048, 2**23, 2**14)
_GPU_BATCH = (8192, 2**27, 2**17)


def batches(
    lengths: Sequence[int], beam_size: int, words: int, device: torch.device
) -> Iterator[list[int]]:
    """The sentences' numbers in batches of like length, whose searches end at about one time."""
    most_rows, most_logits, most_tokens = _CPU_BATCH if device.type == "cpu" else _GPU_BATCH
    most_sentences = max(min(most_rows, most_logits // words) // beam_size, 1)
    batch: list[int] = []
    for i in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) == most_sentences or len(batch) * lengths[i] > most_tokens):
            yield batch
            batch = []
        batch.append(i)
    if batch:
        yield batch


def search(
    decoder: Stepper, max_length: int, length_penalty: float, n_best: int, not_first: Sequence[int]
) -> list[list[Hypothesis]]:
    """Each sentence's hypotheses, as ids. None begins with a token of `not_first`."""
    count, device = len(decoder.keys), decoder.keys.device
    beams = Beams.start(
        count,
        decoder.width,
        end=END,
        max_length=max_length,
        length_penalty=length_penalty,
        n_best=n_best,
        device=device,
    )
    words = torch.arange(len(decoder.weights.embedding), device=device)
    banned = (words == PAD) | (words == START)
    at_first = banned.clone()
    for token in not_first:
        at_first[token] = True
    logits = decoder.start()
    while logits is not None:
        beams = beam_step(logits, beams, banned=banned if beams.length else at_first)
        logits = decoder.advance(beams.parents, beams.tokens) if beams.length < max_length else None
    return beams.hypotheses()


def never_blank(
    run: Callable[[list[list[int]], list[int]], list[list[Hypothesis]]],
    sources: list[list[int]],
    vocab: Vocab,
) -> list[list[Hypothesis]]:
    """`run(sources, not_first)`, with some text in every hypothesis.

    A subword may be a bare space, and many valid translations begin with it. So it is banned only
    in a second search, of the sentences whose best translation was nothing else.
    """
    join, results = vocab.tokenizer.join, run(sources, [END])
    if again := [i for i, found in enumerate(results) if found and not join(found[0].tokens)]:
        blank = [index for word, index in vocab.tgt.word2id.items() if not join([word])]
        for i, found in zip(again, run([sources[i] for i in again], [END, *blank]), strict=True):
            results[i] = found
    return [[h for h in found if join(h.tokens)] for found in results]
