"""Two processes train as one process does on both of their batches."""

import copy
from datetime import timedelta

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastrnn
from fastrnn import Beam, Beams, Ragged
from fastrnn._comparison import TOLERANCE, relative_error

LENGTHS = torch.tensor([5, 2, 3, 4])


class Pooler(nn.Module):
    """Tensors in, and a loss out."""

    def __init__(self):
        super().__init__()
        self.lstm = fastrnn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, peepholes=True)
        self.query = nn.Linear(8, 8)

    def forward(self, x, lengths):
        states = self.lstm(x, lengths=lengths)[0]
        pooled = fastrnn.masked_attention(self.query(states[:, 0]), states, states, lengths=lengths)
        return pooled.square().mean()

    @staticmethod
    def loss(model, x, lengths):
        return model(x, lengths)


class Tagger(nn.Module):
    """A Ragged in and out, at the root and at the LSTM. Its loss reads no state."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(3, 3)
        self.lstm = fastrnn.LSTM(3, 4, 2, bidirectional=True)
        self.score = nn.Linear(8, 1)

    def forward(self, tokens):
        states = self.encode(tokens.with_values(self.embed(tokens.innermost.values)))
        return states.with_values(self.score(states.innermost.values))

    def encode(self, tokens):
        return self.lstm(tokens)[0]

    @staticmethod
    def loss(model, x, lengths):
        return (model(Ragged.from_padded(x, lengths)).values - 1).square().sum() / len(x) / 8


class NestedTagger(Tagger):
    @staticmethod
    def loss(model, x, lengths):
        tokens = Ragged.from_lengths(Ragged.from_padded(x, lengths), [len(x)])
        return (model(tokens).innermost.values - 1).square().sum() / len(x) / 8


class CheckpointedTagger(Tagger):
    def encode(self, tokens):
        return checkpoint(super().encode, tokens, use_reentrant=False)


class ProjectedTagger(Tagger):
    def __init__(self):
        super().__init__()
        self.lstm = fastrnn.LSTM(3, 5, 2, bidirectional=True, proj_size=4)


class ReferenceTagger(Tagger):
    def encode(self, tokens):
        with fastrnn.backend("reference"):
            return super().encode(tokens)


class Ranker(Tagger):
    """A list of Beam out."""

    def forward(self, tokens):
        scores = super().forward(tokens)
        best = fastrnn.kmax_seq_score(scores, 5)[1]
        return [Beam(scores, best, torch.zeros(len(scores), dtype=torch.int64))]

    @staticmethod
    def loss(model, x, lengths):
        return fastrnn.cross_entropy_over_beam(model(Ragged.from_padded(x, lengths)))


class Searcher(Tagger):
    """Beams in and out."""

    def forward(self, tokens, beams):
        logits = super().forward(tokens).to_padded()[:, None, :2, 0]
        return fastrnn.beam_step(logits, beams, banned=torch.tensor([True, False]))

    @staticmethod
    def loss(model, x, lengths):
        beams = Beams.start(len(x), 1, end=0, max_length=3)
        return -model(Ragged.from_padded(x, lengths), beams).scores.mean()


def train(model, loss, x, lengths):
    optimiser = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(3):
        optimiser.zero_grad()
        loss(model, x, lengths).backward()
        optimiser.step()
    return list(model.parameters())


def sharded(model, mesh, **options):
    model = copy.deepcopy(model)
    for module in (model.lstm, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def whole(shards):
    return [shard.full_tensor() for shard in shards]


def check_wrappers(kind, mesh, x, own):
    model = kind()
    expected = train(copy.deepcopy(model), kind.loss, x, LENGTHS)
    assert not any(map(torch.equal, expected[:-1], model.parameters()))
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        wrapped = DistributedDataParallel(copy.deepcopy(model), **options)
        assert_close(train(wrapped, kind.loss, *own), expected)
    for reshard in (True, False):
        wrapped = sharded(model, mesh, reshard_after_forward=reshard)
        assert_close(whole(train(wrapped, kind.loss, *own)), expected)


def check_an_unused_parameter(x, own):
    model = Tagger()
    model.unused = nn.Linear(1, 1)
    expected = train(copy.deepcopy(model), Tagger.loss, x, LENGTHS)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    assert_close(train(wrapped, Tagger.loss, *own), expected)


def check_casts(mesh, x, own):
    model = NestedTagger()
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float16)
    wrapped = copy.deepcopy(model)
    fully_shard(wrapped, mesh=mesh, mp_policy=policy)
    with torch.no_grad():
        out = wrapped(Ragged(x[0], [0, 2, 5], max_length=8))
    wrapped.reshard()
    assert (out.dtype, out.offsets.tolist(), out.max_length) == (torch.float16, [0, 2, 5], 8)
    expected = train(model, model.loss, x, LENGTHS)
    actual = whole(train(wrapped, model.loss, *own))
    assert max(map(relative_error, actual, expected)) <= TOLERANCE[torch.bfloat16]


def worker(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{store}", timedelta(minutes=5), world_size=2, rank=rank
    )
    torch.manual_seed(0)
    mesh, x = init_device_mesh("cpu", (2,)), torch.randn(4, 5, 3)
    own = (x.chunk(2)[rank], LENGTHS.chunk(2)[rank])
    for kind in (Pooler, Tagger, *Tagger.__subclasses__()):
        check_wrappers(kind, mesh, x, own)
    check_an_unused_parameter(x, own)
    check_casts(mesh, x, own)
    distributed.destroy_process_group()


@pytest.mark.skipif(not distributed.is_gloo_available(), reason="torch was built without gloo")
def test_ddp_and_fsdp2(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)
