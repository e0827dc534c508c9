import torch

from fastrnn import Ragged, kmax_seq_score
from tests.support.cases import Case


def case(name, lengths, k, fill=torch.randn, **flags):
    def build():
        return (Ragged.from_lengths(fill(sum(lengths)), lengths),)

    return Case(name, lambda scores: kmax_seq_score(scores, k), build, **flags)


def specials(count):
    pool = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.0, -1.0])
    return pool[torch.randint(len(pool), (count,))]


def rising(count):
    return torch.linspace(-4, 4, count)


def striped(count):
    """High scores at a few positions modulo 256, so that many reach the floor."""
    return torch.randn(count) + 8 * (torch.arange(count) % 256 < 100)


def nested_columns():
    rows = Ragged.from_lengths(torch.randn(12, 2), [3, 0, 5, 4])
    return (Ragged.from_lengths(rows, [1, 0, 3]),)


AROUND_TILES = [0, 1, 3, 4, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257]

CASES = [
    case("full-rows", [4, 3, 6], 3, core=True),
    case("spare-slots", [2, 0, 5, 1], 3),
    case("no-rows", [], 2),
    case("no-tokens", [0, 0], 2),
    case("best-only", AROUND_TILES, 1),
    case("around-tiles", AROUND_TILES, 8),
    case("wide-beam", [1023, 1024, 1025, 5000], 1024),
    case("specials", [7, 40, 300, 1500], 20, specials),
    case("constant", [50, 3000], 9, torch.ones),
    case("rising", [50, 3000], 9, rising),
    case("striped", [7000], 120, striped),
    case("tiles-inside-rows", [100, 17000, 9000], 5),
    Case(
        "nested-strided-column",
        lambda x: kmax_seq_score(x.with_values(x.innermost.values[:, :1]), 4),
        nested_columns,
    ),
    case("many-tiny-rows", [0, 1, 2, 3, 4] * 4000, 2, large=True),
    case("million", [5, 1_000_000, 40_000], 2048, large=True),
    case("million-rising", [1_000_001], 32, rising, large=True),
]
