"""A user's rows get what text has, and a row that is wrong is named."""

import collections
import io
import itertools
import random
import threading
import time
from dataclasses import dataclass

import jax
import numpy as np
import pytest
import runs
from hypothesis import given as for_any
from hypothesis import settings
from hypothesis import strategies as st
from own_rows import Points, config, corpus, drawn, given

import treadle
from treadle.data.feed import open_feed
from treadle.data.source import same_content
from treadle.errors import InputError
from treadle.research.config.sections import from_tree
from treadle.research.loop.corpus import open_data

WHOLE = {"data.holdout": 0}


def sharding(devices):
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:devices], "data"), jax.P("data"))


def fed(kind, batches, steps, devices=1, start=0):
    with open_feed(kind, batches, sharding(devices), start) as feed:
        return jax.device_get(list(itertools.islice(feed, steps)))


@settings(max_examples=15)
@for_any(st.integers(2, 60), st.integers(1, 9), st.floats(0.01, 0.5), st.integers(0, 9))
def test_each_row_is_either_trained_on_once_an_epoch_or_scored_once(count, size, holdout, seed):
    changes = {"batch_size": size, "data.holdout": holdout, "seed": seed, "data.readers": 1}
    data = corpus(given(Points(count)), changes)
    held = data.validation[""]
    weights = np.array(drawn(held, held.count, "weights"))
    scored = np.array(drawn(held, held.count))[weights > 0].tolist()
    assert len(scored) == weights.sum() == max(1, round(holdout * count))
    epoch = drawn(data.train, count)[: count - len(scored)]
    assert sorted(epoch + scored) == list(range(count))


def test_what_is_held_out_of_sorted_rows_is_spread_and_the_same_for_any_seed():
    first, other = (drawn(corpus(given(Points(400)), {"seed": seed}).validation[""], 5) for seed in (0, 1))
    assert first == other and {place // 100 for place in first} == {0, 1, 2, 3}


X, Y = np.arange(60.0).reshape(20, 3), np.arange(20)
Pair = collections.namedtuple("Pair", ["inputs", "targets"])


class Batched(list):
    def __getitems__(self, places):
        return [self[place] for place in places]


@pytest.mark.parametrize(
    "rows",
    [
        {"inputs": X, "targets": Y},
        np.array(list(zip(X, Y, strict=True)), [("inputs", float, 3), ("targets", int)]),
        list(zip(X, Y, strict=True)),
        list(map(Pair, X, Y)),
        Batched({"inputs": x.tolist(), "targets": int(y)} for x, y in zip(X, Y, strict=True)),
    ],
    ids=["columns", "records", "pairs", "named pairs", "lists, many at once"],
)
def test_each_form_of_rows_gives_the_same_batch(rows):
    batch = corpus(given(rows), WHOLE).train.host_batch(0)
    places = drawn(corpus(given(Points(20)), WHOLE).train, 1)
    expected = {"inputs": X[places].astype("f"), "targets": Y[places].astype("i"), "weights": np.ones(8, "f")}
    assert batch.keys() == expected.keys()
    for name, x in expected.items():
        np.testing.assert_array_equal(batch[name], x, strict=True)


@pytest.mark.slow
def test_both_feeds_give_the_hosts_batches_in_each_type_through_a_ramp():
    kinds = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int64", "float16", "float64"]
    rows = {kind: (np.arange(40)[:, None] % [3, 7]).astype(kind) for kind in kinds} | {"id": np.arange(40)}
    train = corpus(given(rows), {"batch_size": {0: 4, 3: 8}}).train
    for kind in ("dali", "numpy"):
        for index, batch in enumerate(fed(kind, train, 4, devices=2, start=1), 1):
            for name, x in train.host_batch(index).items():
                np.testing.assert_array_equal(batch[name], x, strict=True)


def test_a_host_reads_only_its_rows():
    train = corpus(given(rows := Points())).train
    expected = drawn(train, 1)[2:4]
    rows.asked.clear()
    train.read_arrays(0, range(2, 4))
    assert rows.asked == expected


def test_a_mixture_takes_sources_with_or_without_weights_and_survives_being_stored():
    a, b = given(Points(), "a"), given(Points(first=100), "b")
    mixed = config(a, {"data.train": {"a": a, "b": {"path": b, "weight": 3}}})
    assert mixed == config(a, {"data.train": {"a": a, "b": b}, "data.train.b.weight": 3})
    assert from_tree(treadle.Config, mixed.to_dict()) == mixed
    data = open_data(mixed)
    assert sum(place >= 100 for place in drawn(data.train, 5)) == 30 and list(data.validation) == ["a", "b"]
    assert drawn(data.train, 2, "weights") == [1] * 16 and data.tokenizer is None
    with pytest.raises(InputError, match=r"data.train.b \(Given\) has inputs as float32\[3\]"):
        corpus({"a": a, "b": given(X, "b")})


def test_rows_of_tokens_mix_with_text(tmp_path):
    text = runs.write_text(tmp_path / "text.txt")
    ones = given([{"inputs": np.ones(16, int), "targets": np.full(16, 2)}] * 4)
    batch = open_data(
        runs.config(text, {"data.train": {"ones": ones, "text": {"path": text}}})
    ).train.host_batch(0)
    is_own = (batch["targets"] == 2).all(1)
    assert is_own.sum() == 4 and batch["weights"].tolist() == [[1] * 16] * 8
    np.testing.assert_array_equal(batch["inputs"][~is_own, 1:], batch["targets"][~is_own, :-1])


SOUND = Points()[0]


@pytest.mark.parametrize("place", [0, 17])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (OSError("no such file"), r"raised OSError: no such file \(own_rows.py, line"),
        (SOUND | {"x": np.ones(1)}, r"has x as float64\[1\], and other rows have float64\[3\]"),
        (SOUND | {"id": 1.5}, r"has id as float64\[\], and other rows have int64\[\]"),
        (SOUND | {"id": 2**40}, "has 1099511627776 in id, which int32 cannot hold"),
        (SOUND | {"y": None}, "has 'y': None, which is no array"),
        ({"x": SOUND["x"]}, r"has \['x'\], and other rows have"),
    ],
)
def test_a_bad_row_is_named_at_its_own_step(fault, message, place):
    changes = WHOLE | {"data.readers": 1}
    step = drawn(corpus(given(Points()), changes).train, 7).index(place) // 8
    train = corpus(given(Points(faults={place: fault})), changes).train
    assert len(fed("numpy", train, step)) == step
    with pytest.raises(InputError, match=rf"Row {place} of data.train \(Given\) {message}"):
        fed("numpy", train, step + 1)


class Noisy(Points):
    def __getitem__(self, index):
        return {"x": random.random()}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (Noisy(), "differs each time.*data.transform"),
        (iter([]), "builds a list_iterator"),
        ([], "has no rows"),
        ([{"text": "words"}] * 3, "Row 0 .* has 'text': 'words'"),
        ({"x": X, "y": Y[:5]}, r"have \[5, 20\] rows"),
        ([np.ones(size) for size in range(1, 40)], "Validation rows are not transformed"),
        ({"train": Points()}, "Return one of its splits"),
    ],
)
def test_a_source_that_cannot_serve_is_refused(rows, message):
    with pytest.raises(InputError, match=message):
        corpus(given(rows))


def test_rows_in_place_of_their_dataclass_and_validation_on_the_training_rows_are_refused():
    with pytest.raises(InputError, match="dataclass whose build"):
        config(Points())
    with pytest.raises(InputError, match=r"has the rows of data\.train"):
        corpus(given(Points()), {"data.validation": given(Points(), "again")})


def test_the_identity_follows_the_content_and_allows_a_row_to_be_mended():
    def identity(rows):
        return corpus(given(rows), {"data.readers": 1}).identity["train"][""]

    assert same_content(identity(Points(faults={0: OSError()})), identity(Points()))
    assert not any(same_content(identity(Points()), identity(rows)) for rows in (Points(51), Points(first=1)))
    one_changed = np.arange(1000) + (np.arange(1000) == 501)
    assert not same_content(identity(np.arange(1000)), identity(one_changed))


class Waiting(Points):
    def __init__(self):
        super().__init__(400)
        self.now, self.most, self.lock = 0, 0, threading.Lock()

    def __getitem__(self, index):
        with self.lock:
            self.now += 1
            self.most = max(self.most, self.now)
        time.sleep(0.004)
        with self.lock:
            self.now -= 1
        return super().__getitem__(index)


def test_slow_rows_are_read_at_once_even_if_a_device_has_one():
    train = corpus(given(rows := Waiting())).train
    rows.most = 0
    ids = np.concatenate([batch["id"] for batch in fed("numpy", train, 4, devices=8)])
    assert ids.tolist() == drawn(corpus(given(Points(400))).train, 4) and rows.most > 8


class OneFile(Points):
    file = io.BytesIO(np.arange(50).tobytes())

    def __getitem__(self, index):
        self.file.seek(8 * index)
        return {"id": np.frombuffer(self.file.read(8), int)[0]}


class OneBuffer(Points):
    buffer = np.zeros((), int)

    def __getitem__(self, index):
        self.buffer[...] = index
        return {"id": self.buffer}


@pytest.mark.parametrize("rows", [OneFile(), OneBuffer()])
def test_rows_that_share_a_file_or_a_buffer_are_read_in_turn(rows, capsys):
    batches = fed("numpy", corpus(given(rows)).train, 5)
    assert "take turns" in capsys.readouterr().err
    assert np.concatenate([batch["id"] for batch in batches]).tolist() == drawn(
        corpus(given(Points())).train, 5
    )


@dataclass(frozen=True)
class Marked:
    def build(self):
        return lambda row, rng: row | {"mark": rng.random()}


@pytest.mark.slow
def test_a_transforms_draws_go_by_the_seed_and_the_rows_place_alone():
    def marks(steps, changes):
        return drawn(corpus(given(Points(9)), {"data.transform": Marked()} | changes).train, steps, "mark")

    first = marks(4, {})
    assert first == marks(16, {"batch_size": 2}) and len({*first, *marks(4, {"seed": 1})}) == 64
    assert marks(3, {"skip_batches": {1: 1}}) == first[8:]
    data = corpus(given(Points(9)), {"data.transform": Marked()})
    assert np.concatenate([batch["mark"] for batch in fed("dali", data.train, 4, 4)]).tolist() == first
    assert "mark" not in data.validation[""].host_batch(0)


@dataclass(frozen=True)
class Changed:
    how: str

    def build(self):
        return {
            "reversed": lambda row, rng: {name: x[::-1] for name, x in row.items()},
            "unseeded": lambda row, rng: row | {"mark": random.random()},
            "unknown ids": lambda row, rng: row | {"inputs": row["inputs"] + 257},
            "unweighted": lambda row, rng: {name: row[name] for name in ("inputs", "targets")},
            "failing": lambda row, rng: row["tokens"],
        }[self.how]


def test_a_transform_gets_text_as_a_batch_has_it(tmp_path):
    text = runs.write_text(tmp_path / "text.txt")
    plain, changed = (
        open_data(runs.config(text, {"data.transform": x})) for x in (None, Changed("reversed"))
    )
    assert plain.identity == changed.identity
    expected = {name: x[:, ::-1] for name, x in plain.train.host_batch(3).items()}
    jax.tree.map(np.testing.assert_array_equal, fed("numpy", changed.train, 1, 2, start=3)[0], expected)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("unseeded", "Draw only from the generator"),
        ("unknown ids", "the row at token .* Set model.vocab_size"),
        ("unweighted", "has lost its weights"),
        ("failing", "made data.transform raise KeyError"),
    ],
)
def test_a_transform_that_would_give_a_wrong_result_is_refused(how, message, tmp_path):
    (records := tmp_path / "records.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 9)
    with pytest.raises(InputError, match=message):
        open_data(runs.config(records, WHOLE | {"data.transform": Changed(how)})).train.host_batch(0)
