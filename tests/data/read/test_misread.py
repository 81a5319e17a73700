"""Files that are easily read as something else. Each gives its documents, or an error with the cause."""

import bz2
import csv
import gzip
import json
import lzma

import numpy as np
import pytest
from texts import documents, prepared, prose, write_jsonl

from treadle.data.prepare import share
from treadle.data.prepare.account import warn_of_losses
from treadle.data.read import compression
from treadle.data.rules import Rules
from treadle.errors import InputError

PACKERS = {
    "xz": lzma.compress,
    "bz2": bz2.compress,
    "gz": gzip.compress,
    "zst": lambda content: compression._zstd().compress(content),
}


def streams(suffix):
    return [PACKERS[suffix](b'{"text": "%b"}\n' % text) for text in (b"one", b"two", b"three")]


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("suffix", ["xz", "bz2", "gz"])
@pytest.mark.parametrize("zeros", [0, 4, 20_000])
def test_streams_after_padding_are_read(tmp_path, suffix, zeros):
    path = saved(tmp_path / f"padded.jsonl.{suffix}", b"".join(one + bytes(zeros) for one in streams(suffix)))
    assert documents(prepared(path)) == ["one", "two", "three"]


@pytest.mark.parametrize("suffix", PACKERS)
def test_no_changed_byte_of_a_later_stream_loses_a_document_unsaid(tmp_path, suffix):
    first, second, third = streams(suffix)
    for at in [0, 1, *range(2, len(second), 9)]:
        damaged = second[:at] + bytes([second[at] ^ 0x41]) + second[at + 1 :]
        path = saved(tmp_path / f"damaged.jsonl.{suffix}", first + damaged + third)
        try:
            assert len(documents(prepared(path))) == 3
        except InputError as error:
            assert f"damaged.jsonl.{suffix}, line" in str(error)


def test_a_letter_changed_in_a_later_xz_stream_is_an_error(tmp_path):
    first, second, third = streams("xz")
    path = saved(tmp_path / "damaged.jsonl.xz", first + second.replace(b"two", b"twa") + third)
    with pytest.raises(InputError, match=r"damaged\.jsonl\.xz, line 2: the file is truncated or damaged"):
        prepared(path)


@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.write_bytes(b"".join(path.read_bytes().splitlines(True)[:5])),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes() * 2),
        lambda path: path.unlink(),
    ],
)
def test_a_source_that_changes_during_prepare_gives_no_dataset(tmp_path, monkeypatch, change, skip_bad):
    path, make = write_jsonl(tmp_path / "a.jsonl", [prose(9, seed) for seed in range(9)]), share.make_shard
    monkeypatch.setattr(share, "make_shard", lambda *call: (change(path), make(*call))[1])
    with pytest.raises(InputError, match=r"a\.jsonl changed while it was read"):
        prepared(path, tmp_path / "out", skip_bad=skip_bad)
    assert not (tmp_path / "out" / "manifest.json").exists()


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"source": "web", "doc": {"text": "The real text"}}, r"source, doc\. .* inner fields: doc\.text"),
        ({"title": "T1", "paragraphs": ["The real text"]}, "fields are: title, paragraphs"),
        ({"topic": "a title longer than its text", "pages": [["short"]]}, "fields are: topic, pages"),
        ({"topic": "sport", "body": None}, "fields are: topic, body"),
        ({"source": "web", "input_ids": [1, 2]}, "fields are: source, input_ids"),
    ],
)
def test_a_label_is_not_taken_for_the_text(tmp_path, record, problem):
    with pytest.raises(InputError, match=problem):
        prepared(write_jsonl(tmp_path / "a.jsonl", [record]))


@pytest.mark.parametrize(
    "record",
    [
        {"page_content": "short", "metadata": {"source": "a longer label"}},
        {"poem": prose(40), "tags": ["old"]},
        {"poem": "short", "year": 1900},
    ],
)
def test_the_only_string_field_is_the_text_where_that_is_plain(tmp_path, record):
    assert documents(prepared(write_jsonl(tmp_path / "a.jsonl", [record]))) == [next(iter(record.values()))]


def test_a_dotted_path_names_an_inner_field(tmp_path):
    record = {"source": "web", "doc": {"text": "The real text", "a.b": {"c": ["x", "y"]}}, "doc.n": "flat"}
    path = write_jsonl(tmp_path / "nested.jsonl", [record, record | {"doc": None}])
    for field, expected in {
        "doc.text": ["The real text"],
        "doc.a.b.c.1": ["y"],
        "doc.n": ["flat"] * 2,
    }.items():
        assert documents(prepared(path, text_field=field)) == expected
    assert documents(prepared(path, text_field="source,doc.text")) == ["webThe real text"]
    with pytest.raises(InputError, match=r"no field 'doc\.txt'.*doc\.text"):
        prepared(write_jsonl(path, [record]), text_field="doc.txt")
    with pytest.raises(InputError, match=r"line 2: the record has no field 'doc\.text'"):
        prepared(write_jsonl(path, [record, {"doc": {}}]), text_field="doc.text")


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ('id\ttext\n1\t"Hello there\n2\tsecond row\n3\the said goodbye"\n4\tlast\n', 2),
        ('text\tlabel\r\nfirst\tpos\r\n"Hello\tneg\r\nten feet 2"\tpos\r\n', 3),
        ('text\na 5" nail\n"Hello\ngoodbye"\n', 3),
    ],
)
def test_a_stray_quote_does_not_merge_the_rows_of_a_tsv(tmp_path, content, line):
    with pytest.raises(InputError, match=rf"stray-quote\.tsv, line {line}: a quote opens here"):
        prepared(saved(tmp_path / "stray-quote.tsv", content))


def test_a_quoted_tsv_keeps_its_lines_and_tabs(tmp_path):
    texts = ["two\nlines", "def f():\n\treturn 1", 'said "x"\n7\ty']
    with (tmp_path / "a.tsv").open("w") as file:
        csv.writer(file, delimiter="\t").writerows([("id", "text"), *enumerate(texts)])
    assert documents(prepared(tmp_path / "a.tsv")) == texts


@pytest.mark.parametrize(
    "content",
    [
        "1,good film\n0,bad film here\n",
        "great,5\nawful,1\n",
        "good film\nbad film\n",
        "one\ntwo\n",
        "1,good film\n",
    ],
)
def test_a_first_row_that_may_be_data_is_not_taken_for_a_header(tmp_path, content):
    with pytest.raises(InputError, match="not a header"):
        prepared(saved(tmp_path / "no-header.csv", content))


@pytest.mark.parametrize("header", ["stars,verdict", ",verdict", "0,1", "text", "Review Text", "verdict"])
def test_a_header_is_known_by_how_it_differs_from_the_rows(tmp_path, header):
    lead = "1," * ("," in header)
    path = saved(tmp_path / "a.csv", f"{header}\n{lead}a good film\n{lead}a bad film\n")
    assert documents(prepared(path)) == ["a good film", "a bad film"]


@pytest.mark.parametrize(
    "title", ["Reviews\n", "Reviews of 2024,\n\n", '"Best" films\nExported: 1 May\n\n', "Film reviews, May\n"]
)
@pytest.mark.parametrize("table", ["id,text\n1,one\n2,two\n", "n;Text;m\r\n1;one;2\r\n2;two;3\r\n"])
def test_a_title_above_the_header_is_passed_over(tmp_path, title, table):
    dataset = prepared(saved(tmp_path / "a.csv", title + table))
    assert documents(dataset) == ["one", "two"] and "title" in dataset.manifest["sources"][0]["doubt"]
    with pytest.raises(InputError, match=f"line {title.count(chr(10)) + 4}: "):
        prepared(saved(tmp_path / "b.csv", title + table + '3,"open'))


@pytest.mark.parametrize(
    ("content", "field"), [("Export,May\nid,text\n1,one\n", None), ("Export,\nn,poem\n1,one\n", "poem")]
)
def test_a_title_that_could_be_a_header_is_named_as_the_cause(tmp_path, content, field):
    with pytest.raises(InputError, match="If line 2 is the header, delete the title"):
        prepared(saved(tmp_path / "a.csv", content), text_field=field)


def test_a_row_of_data_that_looks_like_a_header_is_data(tmp_path):
    assert documents(prepared(saved(tmp_path / "a.csv", "text\nid\ntext\n"))) == ["id", "text"]
    path = saved(tmp_path / "b.csv", "key,value\nid,text\n")
    assert documents(prepared(path, text_field="value")) == ["text"]


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<u4"])
def test_numbers_that_also_spell_characters_are_not_read_as_text(tmp_path, dtype):
    with pytest.raises(InputError, match="binary file"):
        prepared(saved(tmp_path / "ids", np.array([65, *range(20_000, 20_900)], dtype).tobytes()))


def test_a_column_of_a_table_that_is_not_used_may_be_broken_or_named_twice(tmp_path):
    path = saved(tmp_path / "a.csv", b"who,text,who\nRen\xe9,one,x\n")
    assert documents(prepared(path)) == ["one"]
    with pytest.raises(InputError, match="two columns have the name 'who'"):
        prepared(path, text_field="who")


def test_jl_is_json_lines_unless_it_is_julia_and_other_names_are_refused(tmp_path, capsys):
    lines, julia = '{"text": "one"}\n{"text": "two"}\n', '"doc"\nf(x) = [x]\n'
    assert documents(prepared(saved(tmp_path / "lines.jl", lines))) == ["one", "two"]
    assert documents(prepared(saved(tmp_path / "code.jl", julia))) == [julia]
    with pytest.raises(InputError, match=r"holds JSON Lines.*name it \.jsonl"):
        prepared(saved(tmp_path / "lines.txt", lines))
    assert documents(prepared(saved(tmp_path / "code.map", '{"version": 3}'))) == ['{"version": 3}']
    dataset = prepared(tmp_path / "lines.txt", rules=Rules(strict=False))
    warn_of_losses(dataset.manifest, dataset.tokenizer)
    assert documents(dataset) == [lines]
    assert "look like JSON Lines" in capsys.readouterr().err


def test_the_labels_in_lists_do_not_become_documents(tmp_path):
    pairs = [["good film", "pos"], ["bad film", "neg"]]
    path = write_jsonl(tmp_path / "pairs.jsonl", pairs)
    with pytest.raises(InputError, match="a list for each record"):
        prepared(path, skip_bad=True)
    assert documents(prepared(path, text_field="0")) == ["good film", "bad film"]
    for indent in (None, 1):
        with pytest.raises(InputError, match="several lists"):
            prepared(saved(tmp_path / "pairs.json", json.dumps(pairs, indent=indent)), skip_bad=True)


def test_a_readme_is_data_only_among_plain_text_or_when_it_is_named(tmp_path):
    (raw := tmp_path / "raw" / "data").mkdir(parents=True)
    readme = saved(raw.parent / "README.md", "About")
    saved(raw / "a.jl", "plain")
    assert documents(prepared(raw.parent)) == ["About", "plain"]
    (raw / "a.jl").unlink()
    write_jsonl(raw / "readme_texts.jsonl", ["record"])
    dataset = prepared(raw.parent)
    assert (documents(dataset), dataset.manifest["left_out"]) == (
        ["record"],
        {"notes on the data": [str(readme)]},
    )
    assert documents(prepared(readme, tmp_path / "named")) == ["About"]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_the_headers_of_tables_that_were_joined_are_not_documents(tmp_path, mark):
    path = saved(tmp_path / "a.csv", f"{mark}id,text\n1,one\n{mark}id,text\r\n2,text\n")
    assert documents(prepared(path)) == ["one", "text"]
