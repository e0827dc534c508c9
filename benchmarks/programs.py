"""Converts three public programs, compares their results and gradients, and times them whole.

    pip install flair openunmix sb3-contrib
    python -m benchmarks.programs

The weights are random, so nothing else is downloaded.
"""

import random
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import fastrnn
from benchmarks.lengths import uniform
from benchmarks.measure import Job, race
from fastrnn._comparison import TOLERANCE, relative_error

# A model, the loss of one batch, and its user's jobs by name.
Program = tuple[Any, Callable[[], Tensor], dict[str, Job]]


def _step(loss: Callable[[], Tensor], model: Any) -> None:
    model.train().zero_grad()
    loss().backward()


def flair_tagger() -> Program:
    data, embeddings = import_module("flair.data"), import_module("flair.embeddings")
    words, tags = data.Dictionary(), data.Dictionary(add_unk=False)
    sentences = []
    for length in uniform(5, 60).sample(32).tolist():
        sentences.append(data.Sentence([f"w{random.randrange(2000)}" for _ in range(length)]))
        for token in sentences[-1]:
            words.add_item(token.text)
            token.add_label("pos", f"t{random.randrange(17)}")
            tags.add_item(token.get_label("pos").value)
    table = embeddings.OneHotEmbeddings(words, embedding_length=300)
    model = import_module("flair.models").SequenceTagger(table, tags, "pos", hidden_size=256)

    def loss() -> Tensor:
        for sentence in sentences:
            sentence.clear_embeddings()
        return model.forward_loss(sentences)[0]

    def predict() -> None:
        model.eval().predict(sentences, label_name="predicted")

    return model, loss, {"training step": partial(_step, loss, model), "predict": predict}


def open_unmix() -> Program:
    model = import_module("openunmix.model").OpenUnmix(nb_bins=2049, max_bin=1487)
    mixture, source = torch.rand(2, 16, 2, 2049, 259)

    def loss() -> Tensor:
        return (model(mixture) - source).square().sum()

    @torch.no_grad()
    def separate() -> Tensor:
        return model.eval()(mixture[:1].repeat(1, 1, 1, 5))

    return model, loss, {"training step": partial(_step, loss, model), "30 s of audio": separate}


def recurrent_ppo() -> Program:
    agent = import_module("sb3_contrib").RecurrentPPO(
        "MlpLstmPolicy", "CartPole-v1", seed=0, device="cpu"
    )
    batch = next(agent.learn(128).rollout_buffer.get())

    def loss() -> Tensor:
        inputs = (batch.observations, batch.actions.long().flatten())
        state = (batch.lstm_states, batch.episode_starts)
        values, log_probabilities, entropy = agent.policy.evaluate_actions(*inputs, *state)
        return values.sum() + log_probabilities.sum() + entropy.sum()

    return agent.policy, loss, {"rollout and update": partial(agent.learn, 128)}


def build(program: Callable[[], Program], swap: Callable[[Any], Any]) -> tuple[list, dict]:
    """The program's loss and gradients, and its jobs, with its model passed through `swap`."""
    random.seed(0)
    torch.manual_seed(0)
    model, loss, jobs = program()
    swap(model).eval()
    value = loss()
    grads = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
    return [value, *grads], jobs


def main() -> None:
    for program in (flair_tagger, open_unmix, recurrent_ppo):
        expected, stock = build(program, lambda model: model)
        actual, ours = build(program, fastrnn.convert)
        error = max(map(relative_error, actual, expected))
        print(f"{program.__name__}: the loss and gradients differ by {error:.0e}")
        if error > 2 * TOLERANCE[torch.float32]:
            raise SystemExit("the results do not agree")
        for name in stock:
            timings = race({"stock": stock[name], "ours": ours[name]}, torch.device("cpu"), 3)
            before, after = (timing.seconds for timing in timings.values())
            print(f"  {name}: {before * 1e3:.0f} ms to {after * 1e3:.0f} ms, {before / after:.2f}x")


if __name__ == "__main__":
    main()
