"""The layout of checkpoints in buckets, on a folder: it is what a downloaded run holds."""

import re
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.research.runs import checksums, pieces
from treadle.research.runs.pieces import Pieces, PieceWriter
from treadle.research.runs.stored import DamagedCheckpoint, Misfit

MESH = jax.make_mesh((2, 2, 2), ("a", "b", "c"))


def layouts(rank):
    """Each mesh axis splits one of the array's axes, or none."""
    return st.lists(st.integers(-1, rank - 1), min_size=3, max_size=3).map(
        lambda chosen: jax.NamedSharding(
            MESH,
            jax.P(*(tuple(n for n, at in zip("abc", chosen, strict=True) if at == i) for i in range(rank))),
        )
    )


def save(folder, state):
    for part in state:
        (folder / part).mkdir()
    writer = PieceWriter()
    writer.start(folder, state)
    jax.tree.map(lambda x: x.delete(), state)
    writer.finish(folder, {}, "save")


@given(
    shape=st.lists(st.sampled_from([8, 8, 24, 0]), max_size=3).map(tuple),
    dtype=st.sampled_from([np.float32, jnp.bfloat16, np.int32, bool]),
    piece=st.sampled_from([200, 1000, 10**6]),
    data=st.data(),
)
def test_any_layout_restores_on_any_other_and_each_byte_is_stored_once(shape, dtype, piece, data):
    values = np.random.default_rng(0).integers(0, 200, shape).astype(dtype)
    before, after = data.draw(layouts(len(shape))), data.draw(layouts(len(shape)))
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.multiple(pieces, PIECE_BYTES=piece, FILE_BYTES=8 * piece),
    ):
        save(folder := Path(name), {"weights": {"w": jax.device_put(values, before)}})
        sizes = [file.stat().st_size for file in folder.rglob("*.bin")]
        assert sum(sizes) == values.nbytes and max(sizes, default=0) <= 8 * piece
        assert checksums.damage(folder) is None
        like = {"weights": {"w": jax.ShapeDtypeStruct(shape, dtype, sharding=after)}}
        found = Pieces(folder, "").read(like)["weights"]["w"]
    assert found.sharding == after and found.dtype == values.dtype
    np.testing.assert_array_equal(found, values)


@pytest.fixture
def saved(tmp_path):
    save(tmp_path, {"weights": {"w": jax.device_put(np.arange(6, dtype="<f4").reshape(2, 3))}})
    return tmp_path


def test_the_docs_reader_reads_what_is_saved(tmp_path):
    page = (Path(__file__).parents[3] / "docs/guides/bucket-runs.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    values = np.arange(64).reshape(8, 8).astype(jnp.bfloat16)
    save(tmp_path, {"weights": {"w": jax.device_put(values, jax.NamedSharding(MESH, jax.P("a", "b")))}})
    np.testing.assert_array_equal(names["read_array"](tmp_path / "weights", "w"), values)


@pytest.mark.parametrize("name", ["weights/0-0.bin", "weights/pieces.json", "checksums.json"])
@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_any_harm_to_any_file_is_noticed(saved, name, harm):
    first, *rest = (saved / name).read_bytes()
    (saved / name).unlink()
    if harm != "remove":
        (saved / name).write_bytes(bytes([first ^ 1, *rest] if harm == "flip" else [first, *rest[:-3]]))
    with pytest.raises(DamagedCheckpoint, match=name):
        Pieces(saved, "").read({"weights": {"w": jax.ShapeDtypeStruct((2, 3), np.float32)}})


@pytest.mark.parametrize("shapes", [{"w": (3, 2)}, {"v": (2, 3)}, {"w": (2, 3), "v": ()}])
def test_other_arrays_are_refused(saved, shapes):
    like = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    with pytest.raises(Misfit):
        Pieces(saved, "").read({"weights": like})
