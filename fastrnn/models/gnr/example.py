"""Questions that need no download: a generated log of shipments between ports."""

import random

from fastrnn.models.gnr.options import Config
from fastrnn.models.gnr.squad import Question, Reference
from fastrnn.models.options import Settings

CONFIG = Config(embed_size=18, hidden_size=16, span_size=16, passage_layers=1, dropout=0.0)
SETTINGS = Settings(epochs=2, batch_size=16, learning_rate=1e-2, cooldown=0.5)

_GOODS = "tea,green coffee,salt,copper wire,wool,olive oil,rice,sawn timber,paper,dried fish"
_PORTS = "Lisbon,Cape Town,Oslo,Buenos Aires,Mumbai,New York,Osaka,Rio de Janeiro,Genoa,Dakar"
_SENTENCES = (
    "In {year}, {amount} tons of {goods} went from {source} to {target}.",
    "{target} received {amount} tons of {goods} from {source} in {year}.",
    "A ship left {source} for {target} in {year} with {amount} tons of {goods}.",
)
_QUESTIONS = {
    "year": "When was the {goods} shipped?",
    "amount": "How many tons of {goods} were shipped?",
    "source": "Where did the {goods} come from?",
    "target": "Which port got the {goods}?",
    "goods": "What was sent to {target}?",
}


def shipping_questions(count: int) -> list[Question]:
    """Each has a passage of its own, about two to four shipments."""
    generator = random.Random(0)
    return [_question(str(number), generator) for number in range(count)]


def _question(name: str, generator: random.Random) -> Question:
    ports, sentences = generator.sample(_PORTS.split(","), 8), []
    for goods in generator.sample(_GOODS.split(","), generator.randint(2, 4)):
        facts = {
            "goods": goods,
            "source": ports.pop(),
            "target": ports.pop(),
            "year": str(generator.randrange(1850, 1950)),
            "amount": str(generator.randrange(100, 1000)),
        }
        sentences.append((generator.choice(_SENTENCES).format(**facts), facts))
    chosen, wanted = generator.randrange(len(sentences)), generator.choice(list(_QUESTIONS))
    sentence, facts = sentences[chosen]
    start = sum(len(text) + 1 for text, _ in sentences[:chosen])
    start += f" {sentence}".rindex(f" {facts[wanted]}" + " " * (wanted == "amount"))
    passage, text = " ".join(text for text, _ in sentences), _QUESTIONS[wanted].format(**facts)
    return Question(name, text, passage, [Reference(facts[wanted], start)], f"question {name}")
