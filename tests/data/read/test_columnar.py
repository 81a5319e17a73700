import os

import pyarrow as pa
import pyarrow.parquet
import pytest
from texts import documents, prepared

from treadle.errors import InputError


def write(path, columns):
    table = pa.table(columns)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=2)
    else:
        with (pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file)(path, table.schema) as file:
            file.write_table(table, max_chunksize=2)
    return path


@pytest.fixture(params=["a.parquet", "a.arrow", "a.feather"])
def path(request, tmp_path):
    return tmp_path / request.param


def test_a_column_that_is_not_used_cannot_fail_the_read(path):
    texts = ["one", "two", "three"]
    never = pa.array([2**62] * 3, pa.timestamp("us"))
    awkward = {"when": never, "where": pa.array([0] * 3, pa.timestamp("ms", "Nowhere/Town"))}
    broken = pa.array([b"\xff"] * 3).view(pa.string())
    assert documents(prepared(write(path, awkward | {"poem": texts}))) == texts
    assert documents(prepared(write(path, awkward | {"name": broken, "Text": texts}))) == texts
    inner = pa.StructArray.from_arrays([never, pa.array(texts)], ["when", "text"])
    assert documents(prepared(write(path, {"doc": inner}), text_field="doc.text")) == texts


def test_binary_text_is_read_and_the_label_beside_it_is_not(path):
    write(path, {"topic": ["a", "b", "c"], "blob": ["é".encode(), b"two", b"\xff"]})
    with pytest.raises(InputError, match="fields are: topic, blob"):
        prepared(path)
    with pytest.raises(InputError, match=r"row 3: in 'blob', byte 0xff is not UTF-8"):
        prepared(path, text_field="blob")
    assert documents(prepared(path, text_field="blob", skip_bad=True)) == ["é", "two"]


def test_a_string_that_is_not_utf_8_costs_only_its_own_row(path):
    write(path, {"text": pa.array([b"\xff", b"two", b"three"]).view(pa.string())})
    dataset = prepared(path, skip_bad=True)
    assert (documents(dataset), dataset.manifest["skipped"]) == (["two", "three"], 1)


def test_a_cut_anywhere_is_an_error(path):
    size = write(path, {"text": list("abcde")}).stat().st_size
    for length in range(size - 8, 8, -8 if path.suffix == ".arrow" else -200):
        os.truncate(path, length)
        with pytest.raises(InputError, match="truncated or damaged"):
            prepared(path)
