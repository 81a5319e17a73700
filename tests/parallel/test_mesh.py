import math
from dataclasses import dataclass

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.parallel.mesh import AXES, MeshConfig, build_mesh, network_axes
from treadle.parallel.sharding import STORAGE, place, ways


@dataclass(frozen=True)
class Device:
    id: int
    process_index: int
    platform: str = "gpu"
    device_kind: str = "H100"
    core_on_chip: int = 0


def test_busy_axes_stay_inside_a_node_however_the_ranks_were_dealt():
    hosts = ["b", "a"] * 4  # A process for each GPU, dealt round the nodes.
    mesh = build_mesh(MeshConfig(fsdp=2, tensor=2), [Device(n, n) for n in range(8)], hosts)
    assert network_axes(mesh, hosts) == ["data"]
    mesh = build_mesh(MeshConfig(tensor=8), [Device(n, n) for n in range(8)], hosts)
    assert network_axes(mesh, hosts) == ["tensor"]


@given(st.dictionaries(st.sampled_from(AXES), st.integers(1, 5), max_size=3), st.integers(1, 64))
def test_a_mesh_fits_or_every_fix_that_it_names_does(sizes, devices):
    try:
        assert math.prod(MeshConfig(**sizes).fit(devices).sizes().values()) == devices
    except treadle.InputError as error:
        for word in str(error).replace(",", "").split():
            if word.startswith("mesh."):
                axis, size = word.removeprefix("mesh.").split("=")
                assert MeshConfig(**sizes | {axis: int(size)}).fit(devices).data


@given(st.tuples(*[st.integers(1, 12)] * 3), st.permutations(["embed", "mlp", "experts"]))
def test_a_placement_divides_and_uses_no_axis_twice(shape, axes):
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1, 2, 3, 2, 2, 4), AXES)):
        placed = place(tuple(axes), shape, STORAGE)
        assert all(size % ways(each) == 0 for size, each in zip(shape, placed, strict=True))
    used = [axis for each in placed for axis in each]
    assert len(used) == len(set(used))


def test_a_misspelt_logical_axis_is_named():
    with pytest.raises(treadle.InputError, match=r"'head'\. Did you mean heads"):
        place(("head",), (4,))
