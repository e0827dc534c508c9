"""Converts public programs, compares their results and gradients, and times them whole.

    pip install flair openunmix sb3-contrib darts pytorch-lightning torchrl torchaudio
    python -m benchmarks.programs [NAME ...]

The weights are random, so nothing else is downloaded.
"""

import argparse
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
from benchmarks.runner import differences
from fastrnn._comparison import TOLERANCE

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


def darts_gru() -> Program:
    """A forecaster of two layers of 64 units, which reads 96 steps and predicts 24."""
    values = (torch.arange(1500) / 9).sin() + torch.randn(1500) / 5
    series = import_module("darts").TimeSeries.from_values(values.numpy())
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    trainer = {"accelerator": "cpu", **dict.fromkeys(quiet, False)}
    forecaster = import_module("darts.models").BlockRNNModel(
        96,
        24,
        model="GRU",
        hidden_dim=64,
        n_rnn_layers=2,
        random_state=0,
        pl_trainer_kwargs=trainer,
    )
    forecaster.fit(series[:130], epochs=1)  # It builds its network here.
    windows = values.unfold(0, 96, 40)[:32, :, None]
    batch = import_module("darts.utils.data.torch_datasets.utils").PLModuleInput(windows)

    def loss() -> Tensor:
        return forecaster.model(batch).prediction.square().sum()

    jobs: dict[str, Job] = {
        "an epoch": partial(forecaster.fit, series, epochs=1),
        "a backtest": partial(forecaster.historical_forecasts, series, retrain=False),
    }
    return forecaster.model, loss, jobs


def torchrl_gru() -> Program:
    """A recurrent policy of 256 units, over 64 rollouts of 64 steps in which episodes end."""
    modules, tensordict = import_module("torchrl.modules"), import_module("tensordict")
    model = import_module("tensordict.nn").TensorDictSequential(
        modules.GRUModule(48, 256, in_key="observation", out_key="features"),
        tensordict.nn.TensorDictModule(modules.MLP(256, 12, num_cells=[128]), "features", "action"),
    )
    starts = torch.rand(64, 64, 1) < 0.02
    starts[:, 0] = True
    fields = {"observation": torch.randn(64, 64, 48), "is_init": starts}
    rollouts = tensordict.TensorDict(fields, [64, 64])

    def loss() -> Tensor:
        with modules.set_recurrent_mode(True):
            return model(rollouts.clone())["action"].square().sum()

    @torch.no_grad()
    def act() -> None:
        state = torch.zeros(64, 1, 256)
        for step in rollouts.unbind(1):
            state = model(step.set("recurrent_state", state))["next", "recurrent_state"]

    return model, loss, {"training step": partial(_step, loss, model), "64 steps of acting": act}


def tacotron2() -> Program:
    """Its decoder loops over two LSTM cells of 1,024 units."""
    settings = {"decoder_max_step": 100, "decoder_early_stopping": False}
    model = import_module("torchaudio.models").Tacotron2(**settings)
    tokens, frames = torch.randint(148, (8, 40)), torch.randn(8, 80, 60)
    lengths = torch.arange(40, 32, -1)

    def loss() -> Tensor:
        return (model(tokens, lengths, frames, lengths + 20)[1] - frames).square().sum()

    @torch.no_grad()
    def speak() -> None:
        model.eval().infer(tokens[:1])

    return model, loss, {"training step": partial(_step, loss, model), "100 frames": speak}


PROGRAMS = (flair_tagger, open_unmix, recurrent_ppo, darts_gru, torchrl_gru, tacotron2)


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
    by_name = {program.__name__: program for program in PROGRAMS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", choices=by_name, help="the default is all")
    for program in [by_name[name] for name in parser.parse_args().names] or PROGRAMS:
        expected, stock = build(program, lambda model: model)
        actual, ours = build(program, fastrnn.convert)
        error = max(differences(actual, expected, 2 * TOLERANCE[torch.float32]))
        print(f"{program.__name__}: the loss and gradients differ by {error:.0e}")
        if error > 2 * TOLERANCE[torch.float32]:
            raise SystemExit("the results do not agree")
        for name in stock:
            timings = race({"stock": stock[name], "ours": ours[name]}, torch.device("cpu"), 3)
            before, after = (timing.seconds for timing in timings.values())
            print(f"  {name}: {before * 1e3:.0f} ms to {after * 1e3:.0f} ms, {before / after:.2f}x")


if __name__ == "__main__":
    main()
