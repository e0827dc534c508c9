"""Text files as people save them."""

import gzip
import io
import json

import pytest

from fastrnn.models import InputError, Vocab, VocabEntry, files
from fastrnn.models.files import line_blocks, read_json, read_lines
from fastrnn.models.tokenizer import Tokenizer

LINES = ["ein Haus", "", "zwölf\u2028Äpfel\x85und\x0b\x0c\x1c\rmehr", "三"]
TEXT = "\n".join(LINES) + "\n"
SAVED = {
    "plain.txt": TEXT.encode(),
    "crlf.txt": TEXT.replace("\n", "\r\n").encode(),
    "bom.txt": TEXT.encode("utf-8-sig"),
    "no final newline é.txt": TEXT[:-1].encode(),
    "packed.txt.gz": gzip.compress(TEXT.encode("utf-8-sig")),
}


@pytest.mark.parametrize("block", [1, 7, 2**16])
@pytest.mark.parametrize("name", SAVED)
def test_lines_do_not_depend_on_how_they_were_saved(tmp_path, monkeypatch, name, block):
    monkeypatch.setattr(files, "_BLOCK_BYTES", block)
    (tmp_path / name).write_bytes(SAVED[name])
    assert list(read_lines(tmp_path / name)) == LINES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\nzwölf\n".encode("latin-1"), "a.txt, line 2: byte 0xf6 is not UTF-8"),
        ("a.txt", TEXT.encode("utf-16"), "line 1: byte 0xff is not UTF-8"),
        ("a.txt", b"one\rtwo\r", "bare CR"),
        ("a.txt", b"one\n" + b"x" * 2**21, "line 2: longer than the limit"),
        ("a.gz", TEXT.encode(), "not a whole gzip file"),
        ("a.gz", gzip.compress(TEXT.encode())[:-9], "not a whole gzip file"),
    ],
    ids=["latin-1", "utf-16", "cr", "long", "not gzip", "cut gzip"],
)
def test_unreadable_text_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(read_lines(tmp_path / name))


@pytest.mark.parametrize(
    ("read", "limit"), [(read_json, files.MAX_JSON_BYTES), (read_lines, files.MAX_FILE_BYTES)]
)
def test_a_file_past_the_limit_is_refused(tmp_path, read, limit):
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(limit + 1)
    with pytest.raises(InputError, match="limit"):
        list(read(tmp_path / "sparse"))


@pytest.mark.parametrize("block", [1, 7, 2**16])
def test_an_unreadable_line_shifts_no_other(monkeypatch, block):
    monkeypatch.setattr(files, "_BLOCK_BYTES", block)
    content = b"a\n\xe9\n" + b"x" * 50 + b"\nb\n" + b"y" * 50
    lines = [line for some in line_blocks(io.BytesIO(content), "f", 9) for line in some]
    assert [str(line)[:15] for line in lines] == [
        "a",
        "f, line 2: byte",
        "f, line 3: long",
        "b",
        "f, line 5: long",
    ]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_wide_encoding_is_refused_whole(encoding):
    with pytest.raises(InputError, match="is not UTF-8"):
        list(line_blocks(io.BytesIO("zwölf\nelf\n".encode(encoding)), "f"))


def test_lines_come_as_they_arrive():
    class Trickle(io.BytesIO):
        def read1(self, size):
            return super().read1(5)

    assert list(line_blocks(Trickle(b"a\nb\ncccc\nd"), "input")) == [["a", "b"], ["cccc"], ["d"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a":\n\n"\xe9"}', "line 3: byte 0xe9"),
        (b'{"a": 1,\n]', "line 2"),
        (b"[" * 10**5, "JSON"),
        (b"{}\n{}\n", "must end in .jsonl"),
    ],
    ids=["latin-1", "syntax", "deep", "lines"],
)
def test_bad_json_is_placed(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_json(tmp_path / "a.json")


def test_a_vocabulary_keeps_common_words_and_survives_saving(tmp_path):
    vocab = Vocab.build([["b", "ä", "ä", "<s>", "<s>"], ["b", "ä", "rare"]], [["x", "x"]])
    assert vocab.src.indices2words(range(6)) == ["<pad>", "<s>", "</s>", "<unk>", "ä", "b"]
    assert vocab.src.to_input_tensor([["b"], ["rare", "ä"]]).tolist() == [[5, 3], [0, 4]]
    assert vocab.src["a\u0308"] == vocab.src["ä"]
    with pytest.raises(TypeError, match="a token must be a string, got int"):
        vocab.src[4]
    path = tmp_path / "vocab.json"
    vocab.save(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert Vocab.load(path).to_json() == vocab.to_json()


@pytest.mark.parametrize(
    ("source", "message"),
    [({"a": 0}, "ids 0 to 3"), ({**VocabEntry().word2id, "a": 9}, "no word with id 4"), (3, "int")],
)
def test_a_bad_vocabulary_is_refused(tmp_path, source, message):
    (tmp_path / "vocab.json").write_text(json.dumps({"src_word2id": source}))
    with pytest.raises(InputError, match=f"vocab.json is not a vocabulary.*{message}"):
        Vocab.load(tmp_path / "vocab.json")


def test_subwords_give_raw_text_back(tmp_path):
    lines = ["Ein Hund, der läuft.", "A dog's running!", "Zwei Hunde laufen."]
    tokenizer = Tokenizer.learn(lines, 50)
    assert tokenizer.subwords == Tokenizer.learn(lines, 50).subwords
    Vocab(VocabEntry(), VocabEntry(), tokenizer).save(tmp_path / "vocab.json")
    pieces = Vocab.load(tmp_path / "vocab.json").tokenizer.split("Zwei  Hunde,\tder dog!")
    assert len(pieces) > 4 and tokenizer.join(pieces) == "Zwei Hunde, der dog!"
    with pytest.raises(InputError, match=r"cannot learn 5 subwords.*Ask for more"):
        Tokenizer.learn(lines, 5)
