"""A source's own DALI operators, against Pillow and NumPy."""

import io
import itertools
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from own_rows import corpus, drawn
from PIL import Image

from treadle.data.feed import open_feed
from treadle.errors import InputError

fn = pytest.importorskip("nvidia.dali.fn")
pytestmark = pytest.mark.slow
WHOLE = {"data.holdout": 0}


def pixels(index):
    return np.random.default_rng(index).integers(256, size=(4 + index % 3, 5, 3), dtype=np.uint8)


def png(index):
    Image.fromarray(pixels(index)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@dataclass(frozen=True)
class Pictures:
    broken: int | None = None
    gain: float = 1.0

    def build(self):
        return [{"png": b"?" if at == self.broken else png(at), "id": at, "unused": 0} for at in range(40)]

    def graph(self, row, context):
        image, shift = fn.decoders.image(row["png"], device=context.decoder)[:4], context.uniform(2, 4)
        return {"image": image * self.gain + shift, "shift": shift, "id": row["id"]}


def fed(kind, batches, steps, devices, start=0):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:devices], "data"), jax.P("data"))
    with open_feed(kind, batches, sharding, start) as feed:
        made = jax.device_get(list(itertools.islice(feed, steps)))
    return {name: np.concatenate([batch[name] for batch in made]) for name in made[0]}


def test_rows_are_decoded_and_drawn_for_alike_on_any_devices_and_from_any_step():
    data = corpus(Pictures())
    whole = fed("numpy", data.train, 6, 1)
    expected = np.stack([pixels(at)[:4] for at in whole["id"]]) + whole["shift"].reshape(-1, 1, 1, 1)
    np.testing.assert_allclose(whole["image"], expected, rtol=1e-6)
    assert len({*whole["shift"]}) == 48 and 2 <= min(whole["shift"]) < 2.5 < 3.5 < max(whole["shift"]) < 4
    later = fed("dali", corpus(Pictures(), {"batch_size": 4}).train, 8, 2, start=4)
    for name, x in whole.items():
        np.testing.assert_array_equal(later[name], x[16:], strict=True)
    held = data.validation[""].host_batch(0)
    assert held["shift"].tolist() == [3] * 8 and held["weights"].tolist() == [1] * 4 + [0] * 4


@pytest.mark.parametrize("kind", ["dali", "numpy"])
def test_a_row_that_does_not_decode_is_named_at_its_own_step(kind):
    place = drawn(corpus(Pictures(), WHOLE).train, 4)[-1]
    train = corpus(Pictures(broken=place), WHOLE).train
    assert len(fed(kind, train, 3, 1)["id"]) == 24
    with pytest.raises(InputError, match=rf"Row {place} of data.train \(Pictures\) fails in its graph: \w"):
        fed(kind, train, 4, 1)


@dataclass(frozen=True)
class Flipped(Pictures):
    def graph(self, row, context):
        return {"image": fn.flip(fn.decoders.image(row["png"])[:4], horizontal=fn.random.coin_flip())}


@dataclass(frozen=True)
class Uncropped(Pictures):
    def graph(self, row, context):
        return {"image": fn.decoders.image(row["png"])}


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (Flipped(), "uses random.CoinFlip.*context.uniform"),
        (Uncropped(), r"After its graph, row \d+ .* has image as uint8\[\d, 5, 3\]"),
        ({"a": Pictures(), "b": Pictures(gain=2.0)}, "different graphs"),
    ],
)
def test_a_graph_that_would_give_other_batches_elsewhere_is_refused(train, message):
    with pytest.raises(InputError, match=message):
        fed("dali", corpus(train).train, 1, 1)


def test_sources_with_one_graph_mix():
    batch = fed("dali", corpus({"a": Pictures(), "b": Pictures(broken=99)}).train, 2, 1)
    np.testing.assert_allclose(
        batch["image"][:, 0, 0, 0] - batch["shift"], [pixels(at)[0, 0, 0] for at in batch["id"]], atol=1e-4
    )
