"""A corpus that needs no download: German numbers and their English, whose word order differs."""

import random

from fastrnn.models.nmt.corpus import Pair
from fastrnn.models.nmt.options import Config
from fastrnn.models.options import Settings

CONFIG = Config(embed_size=64, hidden_size=64, dropout=0.1, embedding_dropout=0, encoder_dropout=0)
SETTINGS = Settings(epochs=5, learning_rate=1e-2, decay=1.0, cooldown=0.5)

_GERMAN = (
    "ein zwei drei vier fünf sechs sieben acht neun",
    "zehn elf zwölf dreizehn vierzehn fünfzehn sechzehn siebzehn achtzehn neunzehn",
    "zwanzig dreißig vierzig fünfzig sechzig siebzig achtzig neunzig",
)
_ENGLISH = (
    "one two three four five six seven eight nine",
    "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen",
    "twenty thirty forty fifty sixty seventy eighty ninety",
)


def number_pairs(count: int) -> list[Pair]:
    """`count` different numbers below a million, of every length."""
    generator = random.Random(0)
    numbers: dict[int, None] = {}
    while len(numbers) < count:
        numbers[int(10 ** generator.uniform(1, 6))] = None
    pairs = []
    for line, number in enumerate(generator.sample(list(numbers), count), 1):
        german = " ".join(_spell(number, german=True)) + "s" * (number % 100 == 1)
        pairs.append(Pair(line, german, " ".join(_spell(number, german=False))))
    return pairs


def _spell(number: int, german: bool) -> list[str]:
    for unit, names in ((1000, ("thousand", "tausend")), (100, ("hundred", "hundert"))):
        if number >= unit:
            return [*_spell(number // unit, german), names[german], *_spell(number % unit, german)]
    ones, teens, tens = (words.split() for words in (_GERMAN if german else _ENGLISH))
    if number < 20:
        return [(ones + teens)[number - 1]] if number else []
    ten, rest = tens[number // 10 - 2], _spell(number % 10, german)
    return [*rest, "und", ten] if german and rest else [ten, *rest]
