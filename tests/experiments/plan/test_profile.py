import gzip
import json
import time

import models
import pytest
from ablations import small_config
from jax.profiler import ProfileData

import treadle

STEP = """HloModule jit__step

ENTRY %main (x: bf16[1024,1024]) -> bf16[1024,1024] {
  %x = bf16[1024,1024]{1,0} parameter(0)
  %start = bf16[1024,1024]{1,0} all-reduce-start(%x), replica_groups={{0,1}}, to_apply=%add, metadata={op_name="f/part.layers/psum"}
  %product = bf16[1024,1024]{1,0} dot(%x, %x), lhs_contracting_dims={1}, metadata={op_name="f/part.layers.mlp/dot"}
  %done = bf16[1024,1024]{1,0} all-reduce-done(%start)
  ROOT %sum = bf16[1024,1024]{1,0} add(%done, %product), metadata={op_name="f/part.optimizer/add"}
}
"""  # noqa: E501


def plane(name, lines):
    """Each event is a name, its start and its end in ms, and its stats."""
    events = [event for line in lines for event in line]
    names = {event[0]: at for at, event in enumerate(events, 1)}
    keys = {key: at for at, key in enumerate(("hlo_op", "hlo_module", "name"), 1)}

    def event(name, start, end, stats):
        given = "".join(f'stats {{ metadata_id: {keys[key]} str_value: "{x}" }}' for key, x in stats.items())
        times = f"offset_ps: {start * 10**9} duration_ps: {(end - start) * 10**9}"
        return f"events {{ metadata_id: {names[name]} {times} {given} }}"

    text = "".join(
        f"lines {{ id: {at} {''.join(event(*each) for each in line)} }}" for at, line in enumerate(lines)
    )
    for kind, ids in (("event", names), ("stat", keys)):
        text += "".join(
            f'{kind}_metadata {{ key: {at} value {{ id: {at} name: "{x}" }} }}' for x, at in ids.items()
        )
    return f'planes {{ name: "{name}" {text} }}'


def of_step(op, **more):
    return {"hlo_op": op, "hlo_module": "jit__step", **more}


@pytest.fixture
def gpu_run(tmp_path):
    """One step on two ranks, in the form of a GPU's trace. Rank 1's matmul is slow, and rank 0 waits."""
    folder = tmp_path / "profile"
    for rank, slow in enumerate((0, 20)):
        compute = [
            ("nvjet", 10, 50 + slow, of_step("product")),
            ("loop_add_fusion", 80, 90, of_step("sum")),
            ("loop_fusion", 96, 100, {"hlo_op": "sum", "hlo_module": "jit_evaluate"}),
        ]
        sending = [
            ("ncclDevKernel_AllReduce", 20, 80, of_step("start")),
            (
                "ncclDevKernel_ReduceScatter",
                90,
                92,
                of_step("reduce-scatter.7", name="f/part.head/transpose"),
            ),
        ]
        host = [("waiting for data", 0, 15, {}), ("nvjet", 5, 6, of_step("product"))]
        text = plane("/device:GPU:0", [compute, sending]) + plane("/host:CPU", [host])
        (file := folder / f"rank-{rank}/plugins/profile/1/host.xplane.pb").parent.mkdir(parents=True)
        file.write_bytes(ProfileData.text_proto_to_serialized_xspace(text))
    (folder / "step.hlo.gz").write_bytes(gzip.compress(STEP.encode()))
    wiring = {"axes": {"data": 2}, "nodes": [0, 1], "inside": "nvlink"}
    about = {"format": 1, "steps": [5, 5], "ranks": 2, "wiring": wiring, "device": "NVIDIA H100 80GB HBM3"}
    (folder / "step.json").write_text(json.dumps(about))
    return tmp_path


def test_a_gpus_time_goes_to_its_kernels_then_to_collectives_then_to_data(gpu_run):
    found = treadle.profile(gpu_run)
    assert found.step_seconds == pytest.approx(0.1)
    shares = {"layers.mlp": 0.5, "layers": 0.2, "optimizer": 0.1, "data": 0.1, "other programs": 0.04}
    assert found.parts == pytest.approx(shares | {"idle": 0.04, "head": 0.02})
    waits = {"all-reduce over data": 0.02, "data": 0.01, "host": 0.004, "reduce-scatter": 0.002}
    assert found.waits == pytest.approx(waits) and list(found.waits) == list(waits)
    assert found.slowest_rank == 1 and "Rank 1 is the slowest" in repr(found)
    assert found.plan.parts["layers.mlp"].keys() == {"matmuls"} and "plan" in found._repr_html_()


def test_a_missing_or_cut_trace_is_refused(gpu_run):
    (file,) = gpu_run.glob("profile/rank-1/**/*.pb")
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(treadle.InputError, match="rank-1 has no whole trace"):
        treadle.profile(gpu_run)
    with pytest.raises(treadle.InputError, match="profile=FIRST,LAST"):
        treadle.profile(gpu_run / "profile")


@pytest.mark.slow
def test_a_real_trace_shows_the_widened_part_the_collectives_and_a_slow_host(tmp_path, cli):
    class Dawdle(treadle.Callback):
        def on_step(self, trainer):
            time.sleep(0.1)

    config = small_config(tmp_path, {"profile": (3, 5), "model.mlp_width": 4096, "mesh.fsdp": 2})
    with models.devices(2), treadle.Trainer(config, tmp_path / "run", callbacks=[Dawdle()]) as trainer:
        trainer.train(5)
    found = json.loads(cli("profile", tmp_path / "run", "--json").stdout)
    assert sum(found["parts"].values()) == pytest.approx(1) and found["steps"] == [3, 5]
    assert found["seconds"]["layers.mlp"]["matmuls"] > found["seconds"]["layers.attention"]["matmuls"]
    assert found["waits"]["all-gather over fsdp"] > 0 and found["waits"]["host"] >= 0.2 / 3
    assert (tmp_path / "run/profile/timeline.png").read_bytes().startswith(b"\x89PNG")
