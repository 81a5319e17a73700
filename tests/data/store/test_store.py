import json
import os
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from texts import byte_level_tokenizer, byte_tokens, documents, prepared, prose, train_tokens, write_jsonl

from treadle.data.config import DataConfig
from treadle.data.corpus import open_corpus
from treadle.data.paths import Opener, find
from treadle.data.store.dataset import open_prepared, verify
from treadle.data.store.stream import Extent, Stream
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError
from treadle.experiments.benchmarks.feed import sparse_dataset

TEXTS = [prose(20, seed) for seed in range(40)]
IDS = byte_tokens(TEXTS)


def megatron(path, texts, dtype="<u2", separator=(256,)):
    ids = [np.array([*text.encode(), *separator], dtype) for text in texts]
    sizes = np.array([len(one) for one in ids], "<i4")
    offsets = ((np.cumsum(sizes) - sizes) * ids[0].itemsize).astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(ids), len(ids) + 1)
    index = sizes.tobytes() + offsets.tobytes() + np.arange(len(ids) + 1, dtype="<i8").tobytes()
    path.with_suffix(".idx").write_bytes(header + index)
    np.concatenate(ids).tofile(path.with_suffix(".bin"))


def llm_c(path, magic, version, dtype):
    path.write_bytes(
        struct.pack("<3i", magic, version, len(IDS)).ljust(1024, b"\0") + IDS.astype(dtype).tobytes()
    )


WRITERS = {
    "megatron.bin": lambda path: megatron(path, TEXTS),
    "megatron-wide.idx": lambda path: megatron(path, TEXTS, "<i4"),
    "megatron-prefix": lambda path: megatron(path, TEXTS),
    "llmc.bin": lambda path: llm_c(path, 20240520, 1, "<u2"),
    "llmc-wide.bin": lambda path: llm_c(path, 20240801, 7, "<u4"),
    "nanogpt.bin": lambda path: IDS.astype("<u2").tofile(path),
    "bare-wide.bin": lambda path: IDS.astype("<u4").tofile(path),
    "flat.npy": lambda path: np.save(path, IDS.astype(">i8")),
    "rows.npy": lambda path: np.save(path, IDS.astype("<u2")[None]),
}


def opened(path, **settings):
    return open_corpus(DataConfig(str(path), **settings), seq_len=16, batch_size=8, seed=0)


@given(
    lengths=st.lists(st.integers(0, 9), min_size=1).filter(any),
    start=st.integers(0, 99),
    length=st.integers(1, 30),
)
def test_a_stream_reads_as_its_extents_end_to_end_in_a_ring(tmp_path_factory, lengths, start, length):
    path, numbers = tmp_path_factory.getbasetemp() / "stream", np.arange(1000, dtype="<u2")
    numbers.tofile(path)
    stream = Stream(Extent(str(path), numbers.dtype, n, 20 * i) for i, n in enumerate(lengths))
    whole = np.concatenate([numbers[10 * i : 10 * i + n] for i, n in enumerate(lengths)])
    expected = whole.take(np.arange(start, start + length), mode="wrap").tolist()
    for dtype in ("<u2", "<u4"):
        assert stream.gather([start % len(whole)], length, np.dtype(dtype)).tolist() == [expected]


@pytest.mark.parametrize("name", WRITERS)
def test_other_tools_files_give_the_batches_of_the_same_text_prepared(tmp_path, name):
    WRITERS[name](tmp_path / name)
    before = sorted(tmp_path.iterdir())
    theirs = opened(tmp_path / name, pack=True)
    assert sorted(tmp_path.iterdir()) == before
    ours = opened(write_jsonl(tmp_path / "a.jsonl", TEXTS))
    np.testing.assert_equal(theirs.train.host_batch(3), ours.train.host_batch(3))
    assert documents(Opener(load_tokenizer("byte")).open(find(tmp_path / name))) == TEXTS


@pytest.mark.parametrize("name", ["megatron.bin", "llmc.bin", "nanogpt.bin", "flat.npy"])
def test_a_truncated_token_file_is_caught_on_opening(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(InputError, match="truncated"):
        opened(path)


@pytest.mark.parametrize(("wrong", "dtype"), [(257, "<u2"), (-1, "<i4"), (2**16, "<i8")])
def test_an_id_outside_the_vocabulary_is_an_error_on_opening_and_on_reading(tmp_path, wrong, dtype):
    np.save(path := tmp_path / "a.npy", IDS.astype(dtype))
    corpus = opened(path)
    np.save(path, np.where(ord("e") == IDS, wrong, IDS).astype(dtype))
    for attempt in (lambda: corpus.train.host_batch(0), lambda: opened(path)):
        with pytest.raises(
            InputError, match=rf"a\.npy holds token id {wrong}, and the tokenizer has only 257"
        ):
            attempt()


@pytest.mark.parametrize(
    "array", [np.ones(99, "f4"), np.array([print], object), np.ones((9, 9), "i4", order="F")]
)
def test_an_array_that_is_not_token_ids_is_refused(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match="Cannot read tokens"):
        opened(tmp_path / "a.npy")


def test_packing_refuses_token_files_whose_documents_lack_the_separator(tmp_path):
    megatron(tmp_path / "a.bin", TEXTS, separator=())
    IDS[IDS < 256].astype("<u2").tofile(tmp_path / "b.bin")
    for name in ("a.bin", "b.bin"):
        opened(tmp_path / name)
        with pytest.raises(InputError, match="needs each document to end with"):
            opened(tmp_path / name, pack=True)


def test_a_folder_of_training_and_validation_tokens_is_not_trained_on_unnoticed(tmp_path, capsys):
    for name in ("train.bin", "val.bin"):
        WRITERS["nanogpt.bin"](tmp_path / name)
    (tmp_path / "input.txt").write_text("the raw text")
    with pytest.raises(InputError, match=r"training data includes .*val\.bin"):
        opened(tmp_path, holdout=0)
    assert train_tokens(opened(tmp_path, holdout=0, strict=False)) == 2 * len(IDS)
    assert f"training data includes {tmp_path / 'val.bin'}" in capsys.readouterr().err


@pytest.fixture
def folder(tmp_path):
    return prepared(write_jsonl(tmp_path / "a.jsonl", TEXTS)).folder


@pytest.mark.parametrize("kind", ["tokens", "ends"])
def test_a_truncated_or_missing_shard_is_caught_on_opening(folder, kind):
    os.truncate(shard := folder / "shards" / f"00000.{kind}", 64)
    with pytest.raises(InputError, match=f"00000.{kind} is truncated"):
        open_prepared(folder)
    shard.unlink()
    with pytest.raises(InputError, match="Cannot read the shard"):
        open_prepared(folder)


def test_another_datasets_shards_and_checksums_are_noticed(folder, tmp_path):
    (tmp_path / "other").mkdir()
    other = prepared(write_jsonl(tmp_path / "other/a.jsonl", [text.swapcase() for text in TEXTS])).folder
    for name in ("00000.tokens", "checksums"):
        (folder / "shards" / name).write_bytes((other / "shards" / name).read_bytes())
    with pytest.raises(InputError, match="another dataset's"):
        opened(folder)


def test_a_shard_that_shrinks_under_a_run_is_an_error(folder):
    corpus = opened(folder)
    os.truncate(folder / "shards" / "00000.tokens", 10)
    with pytest.raises(InputError, match="shorter"):
        corpus.train.host_batch(0)


def test_verifying_finds_one_changed_byte(folder):
    verify(open_prepared(folder))
    with (folder / "shards" / "00000.tokens").open("r+b") as file:
        file.write(b"B")
    with pytest.raises(InputError, match=r"Wrong checksum: .*00000\.tokens"):
        verify(open_prepared(folder))


def test_a_newer_format_a_damaged_manifest_and_a_swapped_tokenizer_are_refused(folder, tmp_path):
    manifest = json.loads((folder / "manifest.json").read_text())
    for change, problem in (({"format": 2}, "has format 2"), ({"shards": [{}]}, "damaged")):
        (folder / "manifest.json").write_text(json.dumps(manifest | change))
        with pytest.raises(InputError, match=problem):
            open_prepared(folder)
    load_tokenizer(byte_level_tokenizer(tmp_path / "bpe")).save(folder / "tokenizer")
    with pytest.raises(InputError, match="not the one that made the shards"):
        open_prepared(folder)


def test_positions_are_64_bit_and_few_files_stay_open(tmp_path):
    folder = sparse_dataset(tmp_path / "huge", shards=400, tokens=2**31 + 5)
    with (folder / "shards" / "00399.tokens").open("r+b") as file:
        file.seek(2 * (2**31 + 4))
        file.write(b"z\0")
    before, dataset = len(os.listdir("/dev/fd")), open_prepared(folder)  # noqa: PTH208
    assert dataset.tokens.read(400 * (2**31 + 5) - 2, 2).tolist() == [0, ord("z")]
    train = open_corpus(DataConfig(str(folder), score_leaked=True), seq_len=8, batch_size=2000, seed=0).train
    train.host_batch(10**6)
    assert len(set(train.order.plan(10**6)[2] // (2**31 + 5))) > 350
    assert len(os.listdir("/dev/fd")) - before <= 128  # noqa: PTH208


@pytest.mark.parametrize("kind", ["tokens", "mask", "ends", "checksums"])
def test_a_zeroed_block_is_not_trained_on(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("treadle.data.prepare.build.SMALLEST_SHARD", 20_000)
    records = [{"prompt": "a", "completion": f"{n:9}"} for n in range(1500)]
    folder = prepared(write_jsonl(tmp_path / "a.jsonl", records), workers=1).folder

    def read_an_epoch():
        open_corpus(DataConfig(str(folder), holdout=0), seq_len=16, batch_size=1500, seed=0).train.host_batch(
            0
        )

    read_an_epoch()
    with (folder / "shards" / (kind if kind == "checksums" else f"00001.{kind}")).open("r+b") as file:
        file.seek(-32, os.SEEK_END)
        file.write(bytes(32))
    for attempt in (read_an_epoch, lambda: verify(open_prepared(folder))):
        with pytest.raises(InputError, match=rf"shards/(00001\.)?{kind}"):
            attempt()


def test_only_the_rows_that_meet_a_damaged_block_are_refused(tmp_path):
    dataset = prepared(write_jsonl(tmp_path / "a.jsonl", TEXTS * 3))
    with (dataset.folder / "shards" / "00000.tokens").open("r+b") as file:
        file.seek(4096)
        file.write(bytes(4096))
    rows = dataset.tokens.gather([2038, 4096], 10, np.dtype("<u2"))
    assert rows.tolist() == [np.tile(IDS, 3)[start : start + 10].tolist() for start in (2038, 4096)]
    for start in (2039, 4095):
        with pytest.raises(InputError, match=r"00000\.tokens is damaged"):
            dataset.tokens.gather([start], 10, np.dtype("<u2"))


def test_a_dataset_without_block_checksums_is_verified_whole_or_says_that_it_is_not(
    folder, monkeypatch, capsys
):
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["checksums"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with (folder / "shards" / "00000.tokens").open("r+b") as file:
        file.write(bytes(64))
    with pytest.raises(InputError, match="Wrong checksum"):
        opened(folder)
    monkeypatch.setattr("treadle.data.store.dataset._VERIFIED_ON_OPENING", 10)
    opened(folder)
    assert "no checksums of its blocks" in capsys.readouterr().err
