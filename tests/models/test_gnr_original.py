"""PaddlePaddle's reader, quirks included, built from the public ops alone."""

import torch
from torch.testing import assert_close

import fastrnn
from fastrnn import Beam, Ragged
from tests.support.backends import CPU_BACKENDS, HAS_GPU, backend_fixture
from tests.support.golden import golden_cases

backend = backend_fixture(["reference", CPU_BACKENDS[-1], *["cuda"] * HAS_GPU])


def regate(x):
    """From Paddle's order of gates along the last axis, g i f o, to torch's."""
    return x.unflatten(-1, (4, -1))[..., [1, 2, 0, 3], :].flatten(-2)


def join_rows(x):
    return Ragged(x.values.values, x.values.offsets[x.offsets])


class Original:
    def __init__(self, case, device):
        self.device, self.depth, self.k = device, case["depth"], case["k"]
        self.keep = 1 - case["eval_drop_rate"]
        self.weights = {
            name: torch.tensor(values, device=device, requires_grad=True)
            for name, values in case["params"].items()
        }

    def recur(self, layer, gates, peepholes, reverse, state=None):
        weights = [[None, regate(self.weights[f"{layer}.w_rec"]).t()]]
        rows = gates.with_values(regate(gates.values))
        return fastrnn.lstm(
            rows, weights, state, reverse=reverse, peepholes=[peepholes.view(3, -1)]
        )

    def plain_layer(self, layer, x, reverse):
        gates = x.values @ self.weights[f"{layer}.w_in"] + self.weights[f"{layer}.b_in"]
        rest, width = self.weights[f"{layer}.b_rec_and_peepholes"], gates.shape[1]
        return self.recur(layer, x.with_values(gates + rest[:width]), rest[width:], reverse)[0]

    def document_layer(self, layer, x, reverse):
        """Both directions visit the sentences in order. h crosses between them, and c does not."""
        gates = (x.innermost.values @ self.weights[f"{layer}.w_in"]).tanh()
        peepholes, pieces = self.weights[f"{layer}.peepholes"], []
        zeros = gates.new_zeros(1, 1, gates.shape[1] // 4)
        for sentences in x.with_values(gates).to_list():
            h = zeros
            for words in sentences:
                row = Ragged.from_list([words])
                out, (h, _) = self.recur(layer, row, peepholes, reverse, (h, zeros))
                pieces.append(out.values)
        return x.with_values(torch.cat(pieces))

    def towers(self, name, x, layer):
        """The directions meet only at the top."""
        forward = backward = x
        for level in range(self.depth):
            forward = layer(f"{name}.fwd.{level}", forward, False)
            backward = layer(f"{name}.bwd.{level}", backward, True)
        return torch.cat([forward.innermost.values, backward.innermost.values], 1)

    def embed(self, ids):
        return ids.with_values(self.keep * self.weights["embedding"][ids.innermost.values])

    def encode(self, questions, documents, flags):
        w, words = self.weights, self.embed(documents).innermost.values
        states = self.towers("question", self.embed(questions), self.plain_layer)
        forward, backward = states.chunk(2, 1)
        pooled = fastrnn.masked_attention(
            w["pool.w_score"].expand(len(questions), -1),
            questions.with_values(states),
            questions.with_values(states @ w["pool.w_value"]),
        )
        ends = forward[questions.offsets[1:] - 1], backward[questions.offsets[:-1]]
        # A score is a question word's term plus a document word's, so the latter cancels.
        asked, read = states @ w["align.w_question"], words @ w["align.w_word"]
        aligned = fastrnn.masked_attention(
            join_rows(documents).with_values(torch.stack([torch.ones_like(read), read], 1)),
            questions.with_values(torch.stack([asked, torch.ones_like(asked)], 1)),
            questions.with_values((states @ w["align.w_value"]).tanh()),
        )
        vectors = torch.cat([*ends, pooled], 1)[aligned.coordinates()[0]]
        x = torch.cat([words, vectors, flags.innermost.values[:, None], aligned.values], 1)
        encoded = self.towers("document", documents.with_values(x), self.document_layer)
        return documents.with_values(encoded)

    def search(self, examples):
        def nested(field):
            rows = [[torch.tensor(row) for row in example[field]] for example in examples]
            return Ragged.from_list(rows).to(self.device)

        def step(scores):
            gold = torch.tensor([example["gold"][len(beams)] for example in examples])
            beams.append(Beam(scores, fastrnn.kmax_seq_score(scores, self.k)[1], gold))
            return beams[-1].candidates

        w, beams = self.weights, []
        questions = Ragged.from_list([torch.tensor(e["question"]) for e in examples])
        text = self.encode(
            questions.to(self.device), nested("sentences"), nested("same_as_question")
        )
        last_words = text.values.values[text.values.offsets[1:] - 1]
        kept = fastrnn.sub_nested_seq(
            text, step(Ragged(last_words @ w["sentence.w"], text.offsets))
        )
        starts = step(kept.with_values(kept.innermost.values @ w["start.w"]))
        suffixes = fastrnn.seq_slice(kept, starts)
        leaky = self.towers("end", join_rows(suffixes), self.plain_layer)
        step(suffixes.with_values(self.keep * leaky @ w["end.w"]))
        return beams


@golden_cases("gnr_model")
def test_scores_loss_and_gradients(backend, case):
    def check(actual, expected):
        assert_close(actual.detach().cpu(), torch.tensor(expected), rtol=1e-4, atol=1e-4)

    network = Original(case, backend.device)
    beams = network.search(case["examples"])
    for beam, step in zip(beams, case["steps"], strict=True):
        assert beam.candidates.tolist() == step["ids"]
        assert beam.scores.innermost.offsets.tolist() == step["row_offsets"]
        check(beam.scores.innermost.values, step["scores"])
    if case["loss"] is not None:
        loss = fastrnn.cross_entropy_over_beam(beams, "none")
        check(loss, case["loss"])
        loss.sum().backward()
        for name, gradient in case["param_grads"].items():
            check(network.weights[name].grad, gradient)
