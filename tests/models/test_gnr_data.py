"""The reader's words, sentences, features, files, labels and metrics."""

import gzip
import json
import random

import pytest
import torch
from torch.testing import assert_close

from fastrnn.models import InputError, VocabEntry
from fastrnn.models.flaws import Flaws
from fastrnn.models.gnr.batch import collate, encode_passage, encode_question
from fastrnn.models.gnr.metrics import squad_scores
from fastrnn.models.gnr.options import Search
from fastrnn.models.gnr.squad import Question, Reference, read_squad
from fastrnn.models.gnr.task import Reading
from fastrnn.models.gnr.text import split_words
from fastrnn.models.gnr.vectors import read_vectors
from tests.support import DATA
from tests.support.readers import QUESTIONS, random_reader, squad_json

XQUAD = DATA / "squad"


def sentences_of(string, language="en"):
    passage = encode_passage(string, VocabEntry(), language)
    bounds = zip(passage.sentences, passage.sentences[1:] - 1, strict=False)
    return [string[slice(*passage.characters(*words))] for words in bounds]


def question(passage, *answers, text="What?"):
    references = [Reference(answer, passage.index(answer)) for answer in answers]
    return Question("q", text, passage, references, "here")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("The U.S. team's $1,000.50 (re-paid).", "The U.S. team 's $ 1,000.50 ( re - paid ) ."),
        ("the team 's 'star'", "the team 's ' star '"),
        ("NFL队丢了308分。", "NFL 队 丢 了 308 分 。"),
        ("すしをタベる", "す し を タ ベ る"),
        ("ที่นี่", "ที่ นี่"),
        ("हिन्दी 한국어 cafe\u0301", "हिन्दी 한국어 cafe\u0301"),
        ("\ufeffa\u00a0👩\u200d🔬\u2028b\x00", "a 👩\u200d🔬 b"),
    ],
)
def test_words(text, words):
    assert split_words(text) == words.split(" ")


def test_sentences():
    sentences = ["Dr. J. Lee 😀 came.", "It\r\nrained?", "A title", "下雨了。", "好。"]
    assert sentences_of(" {} {}  {}\r\n\r\n{}{}\n".format(*sentences)) == sentences
    assert sentences_of("Am 3. Mai kam sie. Gut.", "de") == ["Am 3. Mai kam sie.", "Gut."]


def test_sentences_of_a_long_text_ignore_its_windows():
    generator = random.Random(0)
    sentences = [f"Dr. Lee (b. 1950) saw{' it' * generator.randrange(60)}." for _ in range(300)]
    assert sentences_of(" ".join(sentences)) == sentences


def test_features_tell_matches_and_repeats_within_a_pair_alone():
    vocab = VocabEntry.from_corpus([["tea", "Oslo"]], 9, 1)
    passage = encode_passage("Tea ships left. Salt ships", vocab, "en")
    asked = [encode_question(text, vocab) for text in ("tea ship", "Salt ships Oslo")]
    batch = collate([(text, passage) for text in asked])
    assert batch.passages.values.values[:2].tolist() == [vocab["tea"], vocab.unk_id]
    assert batch.passages.values.lengths.tolist() == [4, 2, 4, 2]
    repeated, lower, exact, stem, bigram = batch.passage_features[:, [7, 11, 12, 13, 14]].T.tolist()
    assert repeated == [0, 1, 0, 0, 0, 1] * 2
    assert lower == [1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 1, 1]
    assert exact == [0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 1, 1]
    assert stem == [1, 1, 0, 0, 0, 1, 0, 1, 0, 0, 1, 1]
    assert bigram == [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]
    assert batch.question_features[:, 11].tolist() == [1, 0, 1, 1, 0]


def test_decomposed_accents_match_composed_ones():
    vocab = VocabEntry.from_corpus([["café"]], 9, 1)
    batch = collate([(encode_question("café", vocab), encode_passage("Cafe\u0301", vocab, "fr"))])
    assert batch.passages.values.values.tolist() == [4] and batch.passage_features[0, 11] == 1


def test_composed_accents_match_a_decomposed_vocabulary():
    vocab = VocabEntry.from_corpus([["cafe\u0301", "E\u0301cole"]], 9, 1)
    assert encode_question("café Café École", vocab).ids.tolist() == [4, 4, 5]


def test_labels_and_the_reasons_for_none():
    passage = "Tea went to the big port, far off. Salt stayed at home."
    train = [
        question(passage, "the big port,"),
        question(passage, "ome"),
        question(passage, "off. Salt", "Tea", "Salt stayed", "Salt stayed"),
        question(passage, "off. Salt"),
        question(passage, "Tea went to the big"),
        question(passage),
        question(passage, " "),
        question(passage, "Tea", text=" "),
    ]
    task = Reading(random_reader(), train, train[:1], Search())
    assert [example.gold for example in task.examples] == [(0, 4, 1), (1, 3, 0), (1, 0, 1)]
    assert task.left_out == {
        "an answer that crosses a sentence": 1,
        "an answer of over 4 words": 1,
        "no answer": 2,
        "an empty question or passage": 1,
    }


@pytest.mark.parametrize("language", ["en", "es", "de", "zh"])
def test_nearly_all_real_answers_are_reachable(language):
    if not (path := XQUAD / f"xquad.{language}.json.gz").exists():
        pytest.skip("needs XQuAD")
    questions, model = read_squad(path), random_reader(max_answer_words=30)
    model.language = language
    task = Reading(model, questions, questions[:1], Search())
    assert len(task.examples) > 0.98 * len(questions)


@pytest.mark.parametrize(
    ("answer", "references", "exact", "f1"),
    [
        ("The  Denver Broncos!", ["denver broncos"], 100, 100),
        ("Denver", ["Denver Broncos", "Broncos"], 0, 200 / 3),
        ("b b c", ["b d", "e"], 0, 40),
        ("re-paid", ["repaid"], 100, 100),
        ("theatre", ["atre"], 0, 0),
        ("the", ["a"], 100, 0),  # As the official scorer has it.
        ("1914\u201318", ["191418"], 0, 0),  # Likewise.
        ("北部", ["城市北部"], 0, 200 / 3),
        ("“北部”。", ["北部"], 100, 100),
        ("308。", ["308分"], 0, 200 / 3),
        ("ที่", ["ที่นี่"], 0, 200 / 3),
        ("cafe\u0301", ["café"], 100, 100),
    ],
)
def test_metrics(answer, references, exact, f1):
    asked = question(" ".join(references), *references)
    assert squad_scores([asked], {"q": answer}) == pytest.approx({"exact_match": exact, "f1": f1})
    unanswered = asked._replace(id="other")
    assert squad_scores([asked, unanswered], {"q": answer})["f1"] == pytest.approx(f1 / 2)


def test_squad_as_people_save_it(tmp_path):
    path = tmp_path / "mes données.json.gz"
    path.write_bytes(gzip.compress(squad_json(QUESTIONS).replace("\n", "\r\n").encode("utf-8-sig")))
    assert [found[:-1] for found in read_squad(path)] == [wanted[:-1] for wanted in QUESTIONS]


def with_entries(*entries):
    return {"data": [{"paragraphs": [{"context": "Tea went.", "qas": list(entries)}]}]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([], 'has no "data"'),
        ({"data": []}, "holds no questions"),
        ({"data": [{"paragraphs": [{"context": 3, "qas": [{"question": ""}]}]}]}, "not a string"),
        (with_entries("What?"), 'data[0].paragraphs[0].qas[0] has no "question"'),
    ],
)
def test_bad_squad_names_the_file_and_place(tmp_path, content, cause):
    (path := tmp_path / "bad.json").write_text(json.dumps(content))
    with pytest.raises(InputError) as error:
        read_squad(path)
    assert cause in str(error.value) and str(path) in str(error.value)


@pytest.mark.parametrize(
    "content",
    [
        "the 1 2\n7 3 6\n\u00a0 2 4\n",
        "\ufeff3 2\r\nthe 1 2 \r\n\r\n7\t3  6\r\n\u00a0 2e0 4",
        "the 1 2\n. . . 5 5\n7 3 6\nthe 9 9\n<unk> 8 8\n\u00a0 2 4\n",
    ],
    ids=["GloVe", "word2vec", "phrases and repeats"],
)
def test_vectors_as_people_save_them(tmp_path, content):
    (path := tmp_path / "vecteurs é.txt.gz").write_bytes(gzip.compress(content.encode()))
    vocab, vectors = read_vectors(path, 10)
    assert vocab.indices2words(range(4, len(vocab))) == ["the", "7", "\u00a0"]
    centred = torch.tensor([[0.0, 0]] * 4 + [[-1, -2], [1, 2], [0, 0]])
    assert_close(vectors, centred / (10 / 6) ** 0.5)


@pytest.mark.parametrize("header", [b"", b"4 2\n"], ids=["GloVe", "word2vec"])
@pytest.mark.parametrize("at", [0, 2, 3])
@pytest.mark.parametrize(
    "line", [b"  0.5 0.5", b"\xe5\x8c 5 5", b"x 5", b"x 5 5 5", b"x y 5 5", b"x 5 nan", b"x 5 0,5"]
)
def test_a_flawed_line_of_vectors_is_skipped_and_counted(tmp_path, header, at, line):
    lines, flaws = [b"a 1 2", b"b 3 6", b"c 2 4"], Flaws()
    (path := tmp_path / "vectors").write_bytes(header + b"\n".join(lines))
    clean = read_vectors(path, 10)
    path.write_bytes(header + b"\n".join([*lines[:at], line, *lines[at:]]))
    vocab, vectors = read_vectors(path, 10, flaws=flaws)
    assert vocab.word2id == clean[0].word2id and torch.equal(vectors, clean[1])
    (report,) = flaws.report()
    assert f"skipped: 1 (first: {path}, line {at + 1 + bool(header)}: " in report


def test_rare_vectors_are_kept_only_if_wanted(tmp_path):
    (path := tmp_path / "vectors").write_text("a 1\nb 2\nc 3\nd 4\n")
    vocab, vectors = read_vectors(path, 2, {"d"})
    assert vocab.indices2words(range(4, len(vectors))) == ["a", "b", "d"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "holds no word vectors"),
        (b"a\nb\n", "line 1: expected a word and 1 numbers, got 0"),
        (b"2 2\n\nb 1\n", "line 3: expected a word and 2 numbers, got 1"),
        (b"b 1 0,5\n", "line 1: could not convert string to float"),
        (b"not vectors\n" * 1000 + b"a 1\n", "holds no word vectors"),
        (b"a 1 nan\n", "line 1: the vector holds a number that is not finite"),
        (b"a 1 1e99\n", "line 1: the vector holds a number that is not finite"),
        (b"1 2\na \x00\x00\x80?\x00\x00\x80?\n", "word2vec's binary format"),
        (b"1 2\na \xcd\xcc\x8c?\xcd\xcc\x8c?\n", "word2vec's binary format"),
    ],
    ids=range(9),
)
def test_bad_vectors_name_the_line(tmp_path, content, cause):
    (path := tmp_path / "vectors").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_vectors(path, 10)
