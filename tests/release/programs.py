"""Other people's models, converted: each trains to stock's losses, saves and loads.

`make release` runs this file, with the packages of the `programs` group. The weights are random and
the data is made up, so nothing else is downloaded.
"""

import io
import warnings

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import fastrnn
from fastrnn._comparison import tensors_in

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
TRAINER = {"accelerator": "cpu", "enable_checkpointing": False, **QUIET}
RECURRENT = (nn.RNNBase, nn.RNNCellBase)
OURS = (fastrnn.LSTM, fastrnn.GRU, fastrnn.LSTMCell, fastrnn.GRUCell)


def has_our_op(tensor):
    """Whether one of our layer ops is in this tensor's autograd graph."""
    waiting, seen = [tensor.grad_fn], {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            if "_layer" in node.name():
                return True
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return False


@pytest.fixture
def on_our_ops():
    """For each call of a recurrent module in training, whether our op served it."""
    calls = []

    def record(module, args, results):
        if isinstance(module, RECURRENT) and (out := tensors_in(results)[0]).requires_grad:
            calls.append(has_our_op(out))

    with nn.modules.module.register_module_forward_hook(record):
        yield calls


@pytest.fixture
def compare(on_our_ops):
    """Calls `train(swap)` without and with conversion. Returns the converted model.

    `train` returns its model and its losses.
    """

    def convert(model):
        with warnings.catch_warnings(action="error"):  # Nothing is left unconverted.
            return fastrnn.convert(model)

    def run(train):
        lightning.seed_everything(0, verbose=False)
        stock, expected = train(lambda model: model)
        assert set(on_our_ops) == {False}
        on_our_ops.clear()
        lightning.seed_everything(0, verbose=False)
        model, losses = train(convert)
        assert set(on_our_ops) == {True}
        assert len(set(losses)) >= 3
        assert_close(torch.tensor(losses), torch.tensor(expected), rtol=2e-5, atol=0)
        stock.load_state_dict(model.state_dict())
        return model

    return run


def descend(model, loss, steps=4):
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.2), []
    for _ in range(steps):
        optimiser.zero_grad()
        value = loss()
        value.backward()
        optimiser.step()
        losses.append(value.item())
    return model, losses


def reloaded(model):
    """Through a pickle of the whole model, which keeps its layers converted."""
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    twin = torch.load(file, weights_only=False)
    layers = [module for module in twin.modules() if isinstance(module, RECURRENT)]
    assert layers and all(isinstance(layer, OURS) for layer in layers)
    twin.eval()
    return twin


class Losses(lightning.Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, module, outputs, *args):
        self.values.append(outputs["loss"].item())


class BertTagger(transformers.BertPreTrainedModel):
    head = nn.LSTM

    def __init__(self, config):
        super().__init__(config)
        self.bert, self.lstm = transformers.BertModel(config), self.head(16, 8, batch_first=True)
        self.post_init()

    def forward(self, tokens):
        return self.lstm(self.bert(tokens)[0])[0]


class FastBertTagger(BertTagger):
    head = fastrnn.LSTM


@pytest.fixture
def bert(tmp_path):
    """A checkpoint without the head."""
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    return tmp_path / "bert"


def test_transformers_initialises_a_new_head(bert):
    heads = []
    for kind in (BertTagger, FastBertTagger):
        torch.manual_seed(0)
        heads.append(kind.from_pretrained(bert).lstm.state_dict())
    assert_close(*heads, rtol=0, atol=0)


def test_transformers(compare, bert, tmp_path):
    tokens = torch.randint(20, (3, 7))

    def train(swap):
        model = swap(BertTagger.from_pretrained(bert)).train()
        return descend(model, lambda: (model(tokens) - 0.5).square().mean())

    model = compare(train).eval()
    model.save_pretrained(tmp_path / "tagger")
    for kind in (BertTagger, FastBertTagger):
        assert_close(kind.from_pretrained(tmp_path / "tagger")(tokens), model(tokens))


@pytest.mark.parametrize("name", ["LSTMModule", "GRUModule"])
def test_torchrl_with_episodes_that_end(compare, name):
    from tensordict import TensorDict
    from torchrl import modules

    starts = torch.zeros(3, 9, 1, dtype=torch.bool)
    starts[:, 0] = starts[0, 4] = starts[2, 7] = True
    batch = TensorDict({"observation": torch.randn(3, 9, 4), "is_init": starts}, [3, 9])

    def features(model):
        with modules.set_recurrent_mode(True):
            return model(batch.clone())["features"]

    def train(swap):
        model = swap(getattr(modules, name)(4, 8, 2, in_key="observation", out_key="features"))
        return descend(model, lambda: (features(model) - 0.5).square().mean())

    model = compare(train).eval()
    assert_close(features(reloaded(model)), features(model))


def test_torchrls_dreamer_loops_over_a_gru_cell(compare):
    from torchrl.data import Unbounded
    from torchrl.modules import RSSMPrior

    actions, noise = torch.randn(6, 3, 2), torch.randn(3, 4)

    def imagine(model):
        state, belief = torch.zeros(3, 4), torch.zeros(3, 8)
        for action in actions:
            _, _, state, belief = model(state, belief, action, noise)
        return state

    def train(swap):
        model = swap(RSSMPrior(Unbounded(2), 8, 8, 4, action_dim=2))
        return descend(model, lambda: (imagine(model) - 0.5).square().mean())

    model = compare(train)
    assert_close(imagine(reloaded(model)), imagine(model))


def test_torchaudios_tacotron_2_loops_over_two_lstm_cells(compare):
    from torchaudio.models import Tacotron2

    names = ("symbol_embedding", "encoder_embedding", "decoder_rnn", "attention_rnn", "prenet")
    sizes = {f"{name}_dim": 16 for name in (*names, "postnet_embedding")}
    tokens, frames = torch.randint(148, (3, 7)), torch.randn(3, 80, 9)

    def predict(model):
        torch.manual_seed(0)  # Its dropout is on in evaluation too.
        return model(tokens, torch.tensor([7, 5, 2]), frames, torch.tensor([9, 9, 4]))[1]

    def train(swap):
        model = swap(Tacotron2(**sizes))
        return descend(model, lambda: (predict(model) - frames).square().mean())

    model = compare(train).eval()
    assert_close(predict(reloaded(model)), predict(model))


@pytest.mark.parametrize(
    ("name", "options"),
    [("DeepAR", {}), ("DeepAR", {"cell_type": "GRU"}), ("TemporalFusionTransformer", {})],
)
def test_pytorch_forecasting_with_its_own_subclass(compare, name, options, tmp_path):
    import pytorch_forecasting

    time, series = np.tile(np.arange(30), 3), np.repeat(np.arange(3), 30)
    frame = pd.DataFrame({"time": time, "series": series, "y": np.sin(time / 3 + series)})
    lengths = {"min_encoder_length": 3, "max_encoder_length": 8, "max_prediction_length": 2}
    data = pytorch_forecasting.TimeSeriesDataSet(
        frame, "time", "y", ["series"], time_varying_unknown_reals=["y"], **lengths
    )
    kind, path = getattr(pytorch_forecasting, name), tmp_path / "model.ckpt"

    def train(swap):
        model = swap(kind.from_dataset(data, hidden_size=8, dropout=0.0, **options))
        losses = Losses()
        trainer = lightning.Trainer(max_steps=4, callbacks=[losses], **TRAINER)
        trainer.fit(model, data.to_dataloader(batch_size=16))
        trainer.save_checkpoint(path)
        return model, losses.values

    model = compare(train).eval()
    layers = [module for module in model.modules() if isinstance(module, OURS)]
    theirs = getattr(pytorch_forecasting.models.nn, options.get("cell_type", "LSTM"))
    assert all(isinstance(layer, theirs) for layer in layers)
    x, _ = next(iter(data.to_dataloader(train=False, batch_size=16)))

    def predict(model):
        torch.manual_seed(0)
        return model.eval()(x)["prediction"]

    assert_close(predict(kind.load_from_checkpoint(path, weights_only=False)), predict(model))
    twins = reloaded(nn.ModuleList(layers))  # The whole model does not pickle, converted or not.
    assert list(map(type, twins)) == list(map(type, layers))


def test_lightning_logs_the_graph_and_exports(compare, tmp_path):
    import onnxruntime
    from lightning.pytorch.demos.lstm import SimpleLSTM
    from lightning.pytorch.loggers import TensorBoardLogger

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = SimpleLSTM(vocab_size=20, ninp=8, nhid=8, nlayers=2, dropout=0.0)
            self.example_input_array = torch.zeros(2, 5, dtype=torch.int64)

        def forward(self, tokens):
            return self.network(tokens, self.network.init_hidden(tokens.shape[0]))[0]

        def training_step(self, tokens):
            return nn.functional.nll_loss(self(tokens), tokens.flatten())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    tokens = torch.randint(20, (8, 5))

    def train(swap):
        model, losses = swap(Model()), Losses()
        logger = TensorBoardLogger(tmp_path, log_graph=True)
        trainer = lightning.Trainer(
            max_epochs=1, callbacks=[losses], **TRAINER | {"logger": logger}
        )
        trainer.fit(model, torch.utils.data.DataLoader(tokens, 2))
        trainer.save_checkpoint(tmp_path / "model.ckpt")
        return model, losses.values

    model = compare(train).eval()
    events = tmp_path.glob("lightning_logs/version_1/events*")
    assert any(b"aten::lstm" in path.read_bytes() for path in events)
    assert_close(Model.load_from_checkpoint(tmp_path / "model.ckpt")(tokens), model(tokens))
    model.to_onnx(tmp_path / "model.onnx", input_names=["tokens"])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (found,) = session.run(None, {"tokens": tokens[:2].numpy()})
    assert_close(torch.from_numpy(found), model(tokens[:2]))


def test_stanza_character_model(compare, tmp_path):
    from stanza.models.common.char_model import CharacterLanguageModel
    from stanza.models.common.vocab import CharVocab

    vocabulary = {"char": CharVocab([list("abcdefgh")])}
    sizes = {"char_emb_dim": 6, "char_hidden_dim": 8, "char_num_layers": 2}
    options = {"char_dropout": 0.0, "char_rec_dropout": 0.0, **sizes}
    chars, lengths = torch.randint(4, 12, (3, 7)), [7, 4, 2]

    def train(swap):
        model = swap(CharacterLanguageModel(options, vocabulary))
        return descend(
            model, lambda: nn.functional.cross_entropy(model(chars, lengths)[2].mT, chars)
        )

    model = compare(train)
    model.eval()
    # Its own `save` writes a format that its `load` cannot read on torch 2.16.
    torch.save(model.full_state(), tmp_path / "model.pt")
    for twin in (CharacterLanguageModel.load(tmp_path / "model.pt"), reloaded(model)):
        assert_close(twin(chars, lengths), model(chars, lengths))


def test_fastai_drops_weights(compare):
    from fastai.text.models import AWD_LSTM

    tokens = torch.randint(2, 20, (3, 7))

    def outputs(model):
        model.reset()
        return model(tokens)

    def train(swap):
        # The other kinds of dropout draw their masks in the order of an output's strides.
        model = swap(AWD_LSTM(20, 6, 8, 2, weight_p=0.5, hidden_p=0.0))
        return descend(model, lambda: (outputs(model) - 0.5).square().mean())

    model = compare(train).eval()
    assert_close(outputs(reloaded(model)), outputs(model))


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_darts(compare, name, tmp_path):
    import pytorch_lightning
    from darts import TimeSeries
    from darts.models import RNNModel

    series, forecasters = TimeSeries.from_values(np.sin(np.arange(40, dtype="float32") / 3)), []

    def train(swap):
        class Converting(pytorch_lightning.Callback):  # darts builds its network inside `fit`.
            def on_fit_start(self, trainer, module):
                swap(module)

            def on_train_batch_end(self, trainer, module, outputs, *args):
                losses.append(outputs["loss"].item())

        losses = []
        sizes = {"input_chunk_length": 5, "training_length": 8, "hidden_dim": 8, "batch_size": 8}
        settings = {"callbacks": [Converting()], **TRAINER}
        forecaster = RNNModel(model=name, **sizes, random_state=0, pl_trainer_kwargs=settings)
        forecasters.append(forecaster.fit(series, epochs=1))
        return forecaster.model, losses

    compare(train)
    forecasters[1].save(str(tmp_path / "model.pt"), clean=True)
    twin = RNNModel.load(str(tmp_path / "model.pt"), pl_trainer_kwargs=TRAINER)
    assert_close(*[model.predict(3, series).values() for model in (twin, forecasters[1])])
