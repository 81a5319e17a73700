import bz2
import csv
import gzip
import io
import json
import lzma
import os

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from texts import byte_tokens, documents, prepared, prose, tokens, write_jsonl

from treadle.data.read import compression, records
from treadle.data.read.raw import Blocks, Piece
from treadle.data.read.readers import open_reader
from treadle.errors import InputError

TEXTS = [prose(20, seed) for seed in range(30)]
COMPRESSORS = {"gz": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress}
COMPRESSORS["zst"] = lambda content: compression._zstd().compress(content)


def table(texts, **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([("n", "Text"), *enumerate(texts)])
    return out.getvalue()


FORMATS = {
    "a.jsonl": lambda texts: "".join(json.dumps({"id": "x", "text": text}) + "\n" for text in texts),
    "lines.json": lambda texts: "".join(json.dumps({"body": t}, ensure_ascii=False) + "\n" for t in texts),
    "array.json": lambda texts: (
        json.dumps([{"text": text, "m": [{"a": []}]} for text in texts], indent=1) + "\n"
    ),
    "strings.json": lambda texts: json.dumps(texts) + "\n",
    "a.csv": table,
    "semicolons.csv": lambda texts: table(texts, delimiter=";"),
    "a.tsv": lambda texts: table(texts, delimiter="\t"),
}
SAVED = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 big-endian, no mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    **{name: lambda text, pack=pack: pack(text.encode()) for name, pack in COMPRESSORS.items()},
}
UNTIDY = {
    "blank lines": lambda text: f"\n{text}\n \n\n".encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
}


def read(path, size=None, field=None):
    """What the reader gives, with the file divided into pieces of `size`."""
    whole = Piece(path, path.stat().st_size)
    pieces = open_reader(whole).divide(size) if size else [whole]
    return [item for piece in pieces for item in open_reader(piece).read(field)], pieces


@pytest.mark.parametrize("name", FORMATS)
def test_records_read_the_same_however_the_file_was_saved(tmp_path, name):
    for how, save in (SAVED | UNTIDY).items():
        path = tmp_path / (f"été à {name}" + f".{how}" * (how in COMPRESSORS))
        path.write_bytes(save(FORMATS[name](TEXTS)))
        assert [part.text for part in read(path)[0]] == TEXTS, how


@pytest.mark.parametrize("how", SAVED)
def test_plain_text_gives_the_same_tokens_however_it_was_saved(tmp_path, how):
    (tmp_path / "a.txt").write_bytes(SAVED[how](TEXTS[0]))
    assert np.array_equal(tokens(prepared(tmp_path / "a.txt")), byte_tokens(TEXTS[:1]))


def test_strings_inside_json_stay_as_written(tmp_path):
    texts = ["a\r\nb\rc", "\ufeffmark", "  padded \n", "line\u2028separator\x85", "nul\0", "e\u0301"]
    assert documents(prepared(write_jsonl(tmp_path / "a.jsonl", texts))) == texts


@pytest.mark.parametrize("name", FORMATS)
@given(
    texts=st.lists(st.text('ab ,;"\\\n\t[]{}é', min_size=1).map("x{}".format), min_size=1),
    size=st.integers(20, 90),
)
def test_any_records_survive_any_division_into_pieces_and_blocks(tmp_path_factory, name, texts, size):
    path = tmp_path_factory.getbasetemp() / name
    path.write_text(FORMATS[name](texts), "utf-8-sig")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Blocks.__init__, "__defaults__", (size // 10,))
        assert [part.text for part in read(path, size)[0]] == texts


@pytest.mark.parametrize("name", [*FORMATS, "a.txt", "a.parquet"])
def test_one_large_file_is_divided_among_workers(tmp_path, name):
    path, texts = tmp_path / name, [prose(50, seed) for seed in range(200)]
    if name == "a.parquet":
        pyarrow.parquet.write_table(
            pyarrow.table({"n": range(200), "content": texts}), path, row_group_size=9
        )
    else:
        path.write_text(FORMATS.get(name, "".join)(texts))
    parts, pieces = read(path, path.stat().st_size // 8)
    assert len(pieces) >= 6
    assert sum(piece.size for piece in pieces) == path.stat().st_size
    assert "".join(part.text for part in parts) == "".join(texts)
    assert sum(part.last for part in parts) == (1 if name == "a.txt" else 200)


def test_a_space_after_each_delimiter_is_not_part_of_the_text(tmp_path):
    (tmp_path / "a.csv").write_text('n, text\n1, one\n2, "two, quoted"\n')
    assert documents(prepared(tmp_path / "a.csv")) == ["one", "two, quoted"]


def test_a_tsv_that_is_not_quoted_keeps_its_quotes(tmp_path):
    (tmp_path / "a.tsv").write_text('n\ttext\n1\t"Stop," he said.\n2\t5" nail\n3\t"open\n')
    assert documents(prepared(tmp_path / "a.tsv")) == ['"Stop," he said.', '5" nail', '"open']


@pytest.mark.parametrize(
    ("first", "listed"),
    [
        ({"title": "a", "body": "b", "n": 1}, "title, body, n"),
        ({"name": "a", "turns": [{"from": "human", "value": "b"}]}, "name, turns"),
        ({"id": "a", "page": {"text": "b"}}, "id, page"),
    ],
)
def test_a_text_field_that_is_not_plain_is_an_error_that_lists_the_fields(tmp_path, first, listed):
    with pytest.raises(InputError, match=f"fields are: {listed}. Name one with --text-field"):
        prepared(write_jsonl(tmp_path / "a.jsonl", [first]))


def test_the_named_field_wins_and_a_missing_one_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "body": "b"}])
    assert documents(prepared(path, text_field="body")) == ["b"]
    with pytest.raises(InputError, match="no field 'bdy'"):
        prepared(path, text_field="bdy")


def test_a_csv_with_no_header_does_not_lose_its_first_row(tmp_path):
    (tmp_path / "a.csv").write_text("It was a dark night.\nAnd a stormy one.\n")
    with pytest.raises(InputError, match="not a header"):
        prepared(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("name", "content", "line", "reason"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "x\n{"text": "b"}\n', 3, "not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}\n{"text": "b"}\n', 2, "0xe9 is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\\ud800"}\n{"text": "b"}\n', 2, "surrogate"),
        ("a.jsonl", b'{"id": "x"}\n{"text": "a"}\n{"text": "b", "score": NaN}\n', 1, "no field 'text'"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 5}\n{"text": "b"}\n', 2, "int, not text"),
        ("a.jsonl", b'{"text": "a"}\n[1]\n{"text": "b"}\n', 2, "not an object"),
        ("a.json", b'[{"text": "a"},\n{"text": oops},\n{"text": "b"}]', 2, "not valid JSON"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"},', 2, "truncated"),
        ("a.jsonl", b'// Notes\n{"text": "a"}\n{"text": "b"}\n', 1, "a comment"),
        ("a.csv", b"n,text\n1,a\n3,b\n```\n", 4, "Markdown fence"),
        ("a.csv", b"n,text\n1,a\n2,x,y\n3,b\n", 3, "3 fields"),
        ("a.csv", b'n,text\n1,a\n2,"x"y\n3,b\n', 3, "closing quote"),
        ("a.csv", b'n,text\n1,a\n2,"never closed\n3,b\n', 3, "not closed"),
        ("a.csv", b"n,text\n1,a\n2,\xff\n3,b\n", 3, "0xff is not UTF-8"),
    ],
)
def test_a_broken_record_is_an_error_with_its_line_or_is_skipped_and_counted(
    tmp_path, name, content, line, reason
):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=rf"{name}, line {line}: .*{reason}.*--skip-bad"):
        prepared(path)
    dataset = prepared(path, skip_bad=True)
    assert (documents(dataset), dataset.manifest["skipped"]) == (["a", "b"], 1)
    assert f"{name}, line {line}" in dataset.manifest["skipped_examples"][0]


def test_an_undecodable_line_of_plain_text_is_an_error_or_is_skipped(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"one\ncaf\xe9\nthree\n")
    with pytest.raises(InputError, match=r"a\.txt, line 2: byte 0xe9"):
        prepared(path)
    assert documents(prepared(path, skip_bad=True)) == ["one\nthree\n"]


def test_a_line_is_counted_from_the_start_of_a_divided_file(tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.data.prepare.build.SMALLEST_SHARD", 500)
    lines = FORMATS["a.jsonl"](TEXTS).splitlines(keepends=True)
    (tmp_path / "a.jsonl").write_text("".join([*lines[:24], "oops\n", *lines[24:]]))
    with pytest.raises(InputError, match="line 25:"):
        prepared(tmp_path / "a.jsonl", workers=1)


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_truncated_archive_is_an_error_and_what_it_holds_can_be_kept(tmp_path, name, suffix):
    write = FORMATS.get(name, lambda texts: "".join(f"{text}\n" for text in texts))
    first, second = (COMPRESSORS[suffix](write(part).encode()) for part in (TEXTS, TEXTS[::-1]))
    (path := tmp_path / f"{name}.{suffix}").write_bytes(first + second[: len(second) // 2])
    with pytest.raises(InputError, match=rf"{name}.{suffix}, line \d\d+: the file is truncated"):
        prepared(path)
    dataset = prepared(path, skip_bad=True)
    assert dataset.manifest["damaged_files"] == 1
    assert documents(dataset)[:30] == TEXTS or documents(dataset)[0].startswith(write(TEXTS))


def test_a_truncated_parquet_file_is_an_error(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), path := tmp_path / "a.parquet")
    os.truncate(path, path.stat().st_size - 20)
    with pytest.raises(InputError, match=r"a\.parquet, row 1: the file is truncated"):
        prepared(path)


@pytest.mark.parametrize(
    "find", [records.find_line, records.find_value, records.Table(b"text\n", False).find]
)
def test_a_record_past_the_limit_is_refused_without_reading_on(monkeypatch, find):
    monkeypatch.setattr(records, "RECORD_LIMIT", 2**12)
    blocks = iter([b'"', *[b"x" * 100] * 1000])
    fault = next(records.split(blocks, find, by_lines=find is records.find_line))
    assert "over the limit" in fault.reason
    assert len(list(blocks)) > 950


def test_skipping_goes_on_after_a_line_past_the_limit(monkeypatch):
    monkeypatch.setattr(records, "RECORD_LIMIT", 50)
    blocks = [b"a\nx", *[b"x" * 10] * 30, b"x\nb", b"\nc"]
    first, fault, *rest = records.split(blocks, records.find_line, by_lines=True)
    assert (first, fault.line, rest) == ((1, b"a\n"), 2, [(3, b"b\n"), (4, b"c")])
