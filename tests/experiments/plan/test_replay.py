"""The replay of a schedule: by hand on a small one, and against the kernel times of a real H100.

h100/ has the step of `qwen3-30b-a3b` cut to one GPU, as docs/reference/performance.md describes, compiled by
JAX 0.11.2 on an H100 80GB HBM3, and the time that each instruction's kernels took there in one step.
"""

import json
import lzma
from pathlib import Path

import pytest

from treadle.experiments.plan import rates
from treadle.experiments.plan.replay import replay
from treadle.parallel.compiled.buffers import at_the_peak
from treadle.parallel.compiled.clusters import CLUSTERS
from treadle.parallel.compiled.collectives import Wiring
from treadle.parallel.compiled.hlo import Module
from treadle.parallel.compiled.traffic import touched_bytes

H100 = CLUSTERS["dgx-h100"]
RECORDED = Path(__file__).with_name("h100")
ONE_SECOND = round(0.85 * 795e12)
SCHEDULE = """
%body (state: (s32[], bf16[SIZE])) -> (s32[], bf16[SIZE]) {
  %state = (s32[], bf16[SIZE]{0}) parameter(0)
  %x = bf16[SIZE]{0} get-tuple-element(%state), index=1
  %start = bf16[SIZE]{0} all-reduce-start(%x), replica_groups={{0,1}}, to_apply=%add, metadata={op_name="f/part.head/psum"}
  ORDER
  ROOT %next = (s32[], bf16[SIZE]{0}) tuple(%x, %done)
}

ENTRY %main (given: (s32[], bf16[SIZE])) -> (s32[], bf16[SIZE]) {
  %given = (s32[], bf16[SIZE]{0}) parameter(0)
  ROOT %loop = (s32[], bf16[SIZE]{0}) while(%given), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"3"}}
}
"""  # noqa: E501
DONE = "%done = bf16[SIZE]{0} all-reduce-done(%start)"
MATMUL = (
    f'%product = bf16[8]{{0}} custom-call(%x), custom_call_target="matmul", '
    f'backend_config="flops={ONE_SECOND}", '
    'metadata={op_name="f/part.layers/transpose(jvp(part.layers.mlp))/dot"}'
)


@pytest.mark.parametrize(
    ("gigabytes", "overlapped", "wait", "seconds", "bound"),
    [
        (20, True, 0, 1.075, "compute"),
        (20, False, 0.5, 1.5, "compute"),
        (80, True, 1, 2.15, "network"),
        (80, False, 2, 3, "network"),
    ],
)
def test_a_transfer_hides_behind_the_compute_before_its_end_and_the_rest_is_a_wait(
    gigabytes, overlapped, wait, seconds, bound
):
    order = "\n  ".join((MATMUL, DONE) if overlapped else (DONE, MATMUL))
    module = Module(SCHEDULE.replace("ORDER", order).replace("SIZE", str(gigabytes * 10**9 // 2)))
    found = replay(module, Wiring({"data": 2}, [0, 1], "nvlink"), H100)  # 40 GB/s.
    assert (found.seconds, found.bound) == (pytest.approx(3 * seconds, abs=1e-3), bound)
    assert found.parts["layers.mlp"] == {"matmuls": pytest.approx(3, abs=1e-3)}
    assert found.parts.get("head", {}).get("network", 0) == pytest.approx(3 * wait, abs=1e-3)


FUSION = """
%fused (stack: f32[32,1000], rows: bf16[4000], at: s32[]) -> f32[] {
  %stack = f32[32,1000]{1,0} parameter(0)
  %rows = bf16[4000]{0} parameter(1)
  %at = s32[] parameter(2)
  BODY
}

ENTRY %main () -> f32[] {
  ROOT %kernel = f32[] fusion(), kind=kLoop, calls=%fused
}
"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            [
                "%a = bf16[32,1000]{1,0} convert(%stack)",
                "ROOT %b = bf16[1,1000]{1,0} dynamic-slice(%a, %at, %at)",
            ],
            6004,
        ),
        (["%a = bf16[4000]{0} multiply(%rows, %rows)", "ROOT %b = bf16[] reduce(%a)"], 8002),
        (["ROOT %a = bf16[8,4000]{1,0} broadcast(%rows)"], 72_000),
        (
            [
                "%a = bf16[1000]{0} slice(%rows)",
                "%b = bf16[1000]{0} slice(%rows)",
                "ROOT %c = bf16[1000]{0} add(%a, %b)",
            ],
            6000,
        ),
        (
            [
                "%a = f32[1,1000]{1,0} dynamic-slice(%stack, %at, %at)",
                "%b = f32[1,1000]{1,0} add(%a, %a)",
                "ROOT %c = f32[32,1000]{1,0} dynamic-update-slice(%stack, %b, %at, %at)",
            ],
            8004,
        ),
    ],
    ids=["a layer of a stack", "read twice", "broadcast", "two slices", "summed in place"],
)
def test_a_kernel_moves_only_the_part_of_an_array_that_it_touches(body, expected):
    module = Module(FUSION.replace("BODY", "\n  ".join(body)))
    main = module.computations["main"]
    assert touched_bytes(module, main["kernel"], main) == expected


@pytest.fixture(scope="module")
def recorded():
    return Module(lzma.decompress((RECORDED / "step.hlo.xz").read_bytes()).decode())


def test_each_kind_of_work_is_within_a_tenth_of_its_time_on_a_real_h100(recorded):
    instructions = {name: each for body in recorded.computations.values() for name, each in body.items()}
    measured = {"matmuls": 0, "attention": 0, "memory": 0}
    for name, nanoseconds in json.loads((RECORDED / "nanoseconds.json").read_text()).items():
        measured[recorded.kind_of(instructions[name]) if name in instructions else "memory"] += (
            nanoseconds / 1e9
        )
    found = replay(recorded, Wiring({"data": 1}, [0], "nvlink"), H100)
    assert {kind: getattr(found, kind) for kind in measured} == pytest.approx(measured, rel=0.1)
    assert found.memory > rates.memory_seconds(1e11, H100)


def test_the_named_buffers_add_up_to_the_peak_that_a_real_h100_reached(recorded):
    buffers = at_the_peak(recorded)
    assert sum(each.bytes for each in buffers) == pytest.approx(12.004 * 2**30, rel=0.03)
    assert {"weights", "optimizer state"} < {each.name for each in buffers}
