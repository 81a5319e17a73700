import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from treadle.parallel.compiled.audit import matmul_flops
from treadle.parallel.compiled.clusters import cluster_devices
from treadle.parallel.compiled.collectives import collectives, device_groups, overlapped_share
from treadle.parallel.compiled.hlo import Instruction, UnreadableProgram
from treadle.parallel.compiled.options import compiler_options

BLOCK = 64 * 64 * 4  # Bytes on each device.


@functools.cache
def mesh_on(platform):
    devices = cluster_devices("dgx-h100", 2) if platform == "cuda" else jax.devices()
    return Mesh(np.array(devices).reshape(2, -1), ("outer", "inner"), axis_types=(AxisType.Explicit,) * 2)


def compiled(function, platform, **options):
    """The HLO of a function from a [64, 64] block on each device."""
    mesh, spec = mesh_on(platform), P(("outer", "inner"))
    x = jax.ShapeDtypeStruct((64 * mesh.size, 64), jnp.float32, sharding=NamedSharding(mesh, spec))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    lowered = jax.jit(mapped).trace(x).lower(lowering_platforms=(platform,))
    return lowered.compile(compiler_options(platform) | options).as_text()


def loop(trips, body, x):
    return lax.scan(lambda x, _: (body(x), None), x, length=trips)[0]


@pytest.mark.parametrize(("platform", "inner", "inside"), [("cuda", 8, "nvlink"), ("cpu", 4, "memory")])
def test_five_kinds_have_hand_derived_bytes_counts_axes_and_links(platform, inner, inside):
    def gather_and_scatter(x):
        return lax.psum_scatter(
            jnp.sin(lax.all_gather(x, "inner", tiled=True)) * x[0, 0], "inner", tiled=True
        )

    def program(x):
        x = loop(3, lambda x: loop(5, gather_and_scatter, lax.psum(jnp.cos(x), "outer")), x)
        x = lax.all_to_all(jnp.cos(x), ("outer", "inner"), 0, 0, tiled=True)
        return loop(7, lambda x: lax.ppermute(jnp.cos(x), "outer", [(0, 1), (1, 0)]), x)

    found = collectives(compiled(program, platform), mesh_on(platform))
    across = "network" if platform == "cuda" else "memory"
    assert {(c.op, c.axes, c.bytes, c.count, c.link) for c in found} == {
        ("all-gather", ("inner",), BLOCK * inner, 15, inside),
        ("reduce-scatter", ("inner",), BLOCK * inner, 15, inside),
        ("all-reduce", ("outer",), BLOCK, 3, across),
        ("all-to-all", ("outer", "inner"), BLOCK, 1, across),
        ("collective-permute", ("outer",), BLOCK, 7, across),
    }
    assert overlapped_share(found) == 0  # There is no matmul to hide behind.
    if platform == "cuda":
        assert {c.op: (c.nvlink_bytes, c.network_bytes) for c in found} == {
            "all-gather": (15 * 7 * BLOCK, 0),
            "reduce-scatter": (15 * 7 * BLOCK, 0),
            "all-reduce": (0, 3 * BLOCK),
            "all-to-all": (BLOCK * 7 / 16, BLOCK * 8 / 16),
            "collective-permute": (0, 7 * BLOCK),
        }


@pytest.mark.parametrize("platform", ["cuda", "cpu"])
def test_matmul_flops_count_loop_trips(platform):
    def program(x):
        wide = jnp.concatenate([x, jnp.sin(x), jnp.cos(x)], axis=1)
        return loop(3, lambda x: loop(2, lambda x: jnp.tanh(jnp.tanh(x @ wide) @ wide.T), x), x)

    assert matmul_flops(compiled(program, platform)) == 3 * 2 * 2 * (2 * 64 * 64 * 192)


def test_only_a_collective_with_a_matmul_that_does_not_need_it_overlaps():
    def overlapped(program):
        (found,) = collectives(compiled(program, "cuda"), mesh_on("cuda"))
        return found.overlapped

    assert overlapped(lambda x: jnp.sin(lax.psum(x, "inner")) * (x @ x))
    assert not overlapped(lambda x: lax.psum(x, "inner") @ x)


def test_a_loop_of_unknown_length_around_a_collective_is_an_error():
    def program(x):
        return lax.while_loop(lambda x: x[0, 0] < 100, lambda x: lax.psum(x, "inner"), x)

    with pytest.raises(UnreadableProgram, match="how often"):
        collectives(compiled(program, "cpu"), mesh_on("cpu"))


def test_a_loop_whose_count_xla_has_dropped_is_counted_from_its_counter():
    def program(x):
        return lax.fori_loop(3, 10, lambda _, x: lax.psum(jnp.cos(x), "inner"), x)

    text, dropped = re.subn(r'"known_trip_count":\{"n":"\d+"\},', "", compiled(program, "cuda"))
    assert dropped and sum(each.count for each in collectives(text, mesh_on("cuda"))) == 7


def module(*lines, before=""):
    body = "\n".join(f"  {line}" for line in ("%x = bf16[8,4]{1,0} parameter(0)", *lines))
    return f"HloModule m\n\n{before}\nENTRY %main (x: bf16[8,4]) -> bf16[8,4] {{\n{body}\n}}\n"


@pytest.mark.parametrize(
    ("groups", "axes", "devices", "link"),
    [
        ("{{0,1,2,3,4,5,6,7},{8,9,10,11,12,13,14,15}}", ("inner",), 8, "nvlink"),
        ("[2,8]<=[16]", ("inner",), 8, "nvlink"),
        ("mesh['a'=2,'b'=8] {'b'}", ("inner",), 8, "nvlink"),
        ("{{0,8},{1,9},{2,10},{3,11},{4,12},{5,13},{6,14},{7,15}}", ("outer",), 2, "network"),
        ("[8,2]<=[2,8]T(1,0)", ("outer",), 2, "network"),
        ("mesh['a'=2,'b'=8] {'a'}", ("outer",), 2, "network"),
        ("mesh['a'=8,'b'=2], device_ids=([2,8]T(1,0)) {'b'}", ("outer",), 2, "network"),
        ("mesh['a'=16] {'a':(1)2}", ("outer",), 2, "network"),
        ("mesh['a'=16] {'a':(2)4}", ("inner",), 4, "nvlink"),
        ("{}", ("outer", "inner"), 16, "network"),
    ],
)
@pytest.mark.parametrize("op", ["all-gather", "all-reduce", "reduce-scatter", "all-to-all"])
def test_every_spelling_of_replica_groups_gives_the_same_collective(op, groups, axes, devices, link):
    text = module(
        f"ROOT %y = bf16[8,4]{{1,0}} {op}(%x), channel_id=1, replica_groups={groups}, dimensions={{0}}"
    )
    (found,) = collectives(text, mesh_on("cuda"))
    assert (found.axes, found.devices, found.link) == (axes, devices, link)
    assert found.bytes == 64 * (devices if op == "all-gather" else 1)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.randoms())
def test_the_mesh_spelling_agrees_with_a_transpose(sizes, random):
    ids = np.array(random.sample(range(math.prod(sizes)), math.prod(sizes))).reshape(sizes)
    along = random.sample(range(len(sizes)), random.randint(1, len(sizes)))
    expected = np.moveaxis(ids, along, range(-len(along), 0)).reshape(-1, np.prod([sizes[a] for a in along]))
    mesh = ",".join(f"'a{axis}'={size}" for axis, size in enumerate(sizes))
    axes = ",".join(f"'a{axis}'" for axis in along)
    spelled = f"replica_groups=mesh[{mesh}], device_ids=({','.join(map(str, ids.flat))}) {{{axes}}}"
    groups = device_groups(Instruction("y", "", "all-reduce", [], spelled), ids.size)
    assert set(map(frozenset, groups.tolist())) == set(map(frozenset, expected.tolist()))


@pytest.mark.parametrize(
    "line",
    [
        "%y = bf16[8,4]{1,0} all-shuffle(%x), channel_id=1",
        "%y = bf16[8,4]{1,0} gossip(%x), replica_groups={}",
        "%y = (bf16[8,4]{1,0}, u32[], token[]) send(%x), channel_id=1",
        '%y = bf16[8,4]{1,0} custom-call(%x), custom_call_target="my_nccl_kernel"',
        "%y = bf16[8,4]{1,0} all-reduce(%x), replica_groups=rings<2>",
        "%y = bf16[8,4]{1,0} all-reduce(%x), replica_groups={{0,99}}",
        "%y = bf16[8,4]{1,0} all-reduce-start(%x), replica_groups={}",
        "y := all-reduce x, replica_groups={}",
    ],
)
def test_a_collective_that_is_not_understood_is_an_error(line):
    with pytest.raises(UnreadableProgram):
        collectives(module(line), mesh_on("cuda"))


@pytest.mark.parametrize(
    ("between", "sync", "expected"),
    [
        ('custom-call(%x), custom_call_target="__cudnn$fmhaSoftmax"', "false", True),
        ("dot(%x, %x), lhs_contracting_dims={1}", "false", True),
        ("dot(%x, %x), lhs_contracting_dims={1}", "true", False),
        ('add(%x, %x), metadata={op_name="attention/replica_groups={}"}', "false", False),
    ],
)
def test_a_start_and_done_pair_alone_does_not_prove_overlap(between, sync, expected):
    wrapped = "%w (p: bf16[8,4]) -> bf16[8,4] {\n  %p = bf16[8,4] parameter(0)\n"
    wrapped += "  ROOT %r = bf16[8,4] all-to-all(%p), replica_groups={}\n}\n"
    text = module(
        f'%s = ((bf16[8,4]), bf16[8,4]) async-start(%x), calls=%w, backend_config={{"is_sync":{sync}}}',
        f"%m = bf16[8,8]{{1,0}} {between}",
        "%d = bf16[8,4] async-done(%s), calls=%w",
        before=wrapped,
    )
    (found,) = collectives(text, mesh_on("cuda"))
    assert (found.overlapped, found.count) == (expected, 1)


def test_a_permute_from_each_device_to_itself_sends_nothing():
    text = module("%y = bf16[8,4] collective-permute(%x), source_target_pairs={{0,0},{1,1}}")
    assert collectives(text, mesh_on("cuda"))[0].sent_bytes == 0


def test_processes_that_share_a_host_share_a_node():
    text = module("%y = bf16[8,4] all-reduce(%x), replica_groups={}")
    assert collectives(text, mesh_on("cuda"), hosts=["a", "a"])[0].link == "nvlink"
    assert collectives(text, mesh_on("cuda"), hosts=["a", "b"])[0].link == "network"
