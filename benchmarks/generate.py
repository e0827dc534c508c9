"""A search step's own time, beside transformers' `generate`: `python -m benchmarks.generate`.

It needs transformers, and downloads the model. `generate` is timed from the model's logits to the
reordering of its cache, which leaves out its test for stopping. `beam_step` and `done` then get the
same logits.
"""

import statistics
import sys
import time
from importlib import import_module
from itertools import product
from typing import Any
from unittest.mock import patch

import torch

from fastrnn import Beams, beam_step

MODEL = "google-t5/t5-small"
_WHO = ["The old baker", "A child", "My sister and her friend", "Nobody here", "Our new teacher"]
_WHAT = ["sings", "repairs a red bicycle", "wrote two long letters", "will not wait", "saw the sea"]
_WHEN = ["today", "every morning before work", "when it rains", "after the last train has left"]
SENTENCES = [f"translate English to German: {' '.join(p)}." for p in product(_WHO, _WHAT, _WHEN)]
LIMIT = 30


def load() -> tuple[Any, Any]:
    """The model and its tokenizer."""
    # In a checkout, transformers would take our folder `kernels` for its package of that name.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    transformers = import_module("transformers")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL, use_kernels=False).eval()
    return model, transformers.AutoTokenizer.from_pretrained(MODEL)


def time_generate(model: Any, inputs: Any, width: int) -> tuple[float, Any]:
    """The median step's seconds, and what `generate` returns."""
    cache = import_module("transformers").EncoderDecoderCache
    update, reorder = model._update_model_kwargs_for_generation, cache.reorder_cache
    times: list[float] = []

    def start(*args: Any, **kwargs: Any) -> Any:
        result = update(*args, **kwargs)
        times.append(-time.perf_counter())
        return result

    def stop(*args: Any) -> None:
        times[-1] += time.perf_counter()
        reorder(*args)

    options = {"num_beams": width, "max_new_tokens": LIMIT, "return_dict_in_generate": True}
    with (
        patch.object(model, "_update_model_kwargs_for_generation", start),
        patch.object(cache, "reorder_cache", stop),
    ):
        model.generate(**inputs, **options)
    found = model.generate(**inputs, **options, output_logits=True, output_scores=True)
    return statistics.median(times), found


def time_beam_step(found: Any, batch: int, width: int, end: int) -> float:
    beams, times = Beams.start(batch, width, end=end, max_length=LIMIT, early_stopping=False), []
    for logits in found.logits:
        logits = logits.clone()  # In cache, as after the model.
        start = time.perf_counter()
        beams = beam_step(logits.view(batch, width, -1), beams)
        beams.done()
        times.append(time.perf_counter() - start)
    torch.testing.assert_close(beams.finished_scores[:, 0], found.sequences_scores)
    return statistics.median(times)


@torch.no_grad()
def main() -> None:
    model, tokenizer = load()
    print(
        "| Sentences | Width | `generate`, µs | `beam_step`, µs | Ratio |",
        "|---" * 5 + "|",
        sep="\n",
    )
    for batch, width in ((1, 4), (8, 2), (8, 8), (32, 5)):
        inputs = tokenizer(SENTENCES[::3][:batch], return_tensors="pt", padding=True)
        theirs, found = time_generate(model, inputs, width)
        ours = time_beam_step(found, batch, width, tokenizer.eos_token_id)
        print(
            f"| {batch} | {width} | {1e6 * theirs:.0f} | {1e6 * ours:.0f} | {theirs / ours:.1f}x |"
        )


if __name__ == "__main__":
    main()
