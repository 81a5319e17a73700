import dataclasses
import functools
import json
import os
import subprocess
import sys

import pytest

import treadle
from treadle.errors import InputError
from treadle.experiments.plan.planner import plan
from treadle.parallel.compiled.clusters import CLUSTERS
from treadle.parallel.compiled.collectives import overlapped_share

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="XLA's GPU compiler is built for Linux only")
H100 = CLUSTERS["dgx-h100"]
SMALL = {"model.layers": 1, "optim.name": "adamw", "batch_size": 16, "mesh.fsdp": 8}
SCANNED = {"model.scan": True, "mesh.keep_gathered": False}


@functools.cache
def planned(recipe, nodes, **changes):
    return plan(treadle.recipe(recipe).override(changes), "dgx-h100", nodes)


def test_a_plan_splits_memory_and_its_figures_follow_from_one_another():
    found = planned("tiny", 2, **SMALL)
    values = json.loads(json.dumps(found.to_dict()))
    small = 3 * 128 + 2 * 32  # Norms' scales are on every GPU.
    weights = 4 * ((found.parameters - small) / 8 + small)
    assert values["weight_bytes"] == weights
    assert values["optimizer_bytes"] == 2 * weights + 4  # Adam's two moments, and its count.
    assert values["fits"] and values["temporary_bytes"] > 0 and values["stand_in"]
    assert values["attention_flops"] == 7 * 64 * 64 * 128  # One sequence: seven matmuls, half of each.
    assert values["tokens_per_second_per_gpu"] * values["step_seconds"] == pytest.approx(64)
    assert values["gpu_hours"] == pytest.approx(found.config.steps * values["step_seconds"] * 16 / 3600)
    links = {(each["op"], *each["axes"]): each["link"] for each in values["collectives"]}
    assert (links["all-gather", "fsdp"], links["all-reduce", "data"]) == ("nvlink", "network")


@pytest.mark.soak
def test_a_slow_network_suggests_diloco_whose_traffic_is_one_exchange_a_round():
    slow, config = dataclasses.replace(H100, network_gb_per_s=0.1), treadle.recipe("tiny").override(SMALL)
    plain = plan(config, slow, 2)
    assert plain.diloco_suggestion == {"diloco.workers": 2} and "diloco.workers=2" in repr(plain)

    joined = plan(config.override({"diloco": {"workers": 2, "every": 50, "precision": "bf16"}}), slow, 2)
    metrics, *outer = sorted((one for one in joined.collectives if one.nodes > 1), key=lambda one: -one.count)
    assert metrics.count == 1 and metrics.bytes < 64
    # Each of two nodes sends half of its changes, and then half of their mean.
    assert 50 * sum(one.network_bytes for one in outer) == joined.weight_bytes / 2
    assert joined.optimizer_bytes == plain.optimizer_bytes + 2 * plain.weight_bytes
    assert joined.audit.peak_bytes > joined.weight_bytes + joined.optimizer_bytes
    assert joined.step_seconds < plain.step_seconds / 2 and joined.diloco_suggestion is None
    assert "outer step" in repr(joined.details)


def test_evaluation_is_compiled_and_counts_toward_the_peak():
    found = planned("tiny", 2, **SMALL)
    assert found.weight_bytes + found.optimizer_bytes < found.evaluation_bytes <= found.peak_bytes
    assert not dataclasses.replace(found, evaluation_bytes=found.limit_bytes + 1).fits


@pytest.mark.slow
def test_deterministic_attention_has_its_workspace_in_the_peak_and_a_pattern_plans():
    long = SMALL | {"seq_len": 4096, "model.layers": 2, "model.pattern": '[{"mlp_width": 64}, {}]'}
    usual, repeatable = (planned("tiny", 2, **long, deterministic=each) for each in (False, True))
    assert usual.peak_bytes < 4 * 4096**2 * 2 < repeatable.peak_bytes  # One row, of four heads.


@pytest.mark.slow
def test_a_moving_average_counts_with_the_optimizer():
    plain, averaged = planned("tiny", 2, **SMALL), planned("tiny", 2, **SMALL, **{"optim.ema": 0.99})
    assert averaged.optimizer_bytes == plain.optimizer_bytes + plain.weight_bytes
    assert averaged.evaluation_bytes == plain.evaluation_bytes + plain.weight_bytes


def test_fitting_is_judged_by_xlas_share_of_the_card():
    found = planned("tiny", 2, **SMALL)
    card = dataclasses.replace(H100, memory_gib=found.peak_bytes / 0.95 / 2**30)
    tight = dataclasses.replace(found, cluster=card)
    assert not tight.fits and "does not fit" in repr(tight) and "--search" in repr(tight)
    assert dataclasses.replace(tight, config=found.config.override({"cluster.memory_fraction": 0.96})).fits


def test_both_reports_label_the_estimate_and_the_stand_in_and_keep_names_as_text():
    found = dataclasses.replace(
        planned("tiny", 2, **SMALL), cluster=dataclasses.replace(H100, name="<b>[red]\x1b")
    )
    for report in (repr(found), found._repr_html_()):
        assert "Estimate, not a measurement" in report and "stand-in" in report
        assert "reduce-scatter" not in report and "--details" in report
    assert "reduce-scatter" in repr(found.details) and "reduce-scatter" in found.details._repr_html_()
    assert repr(found).startswith("It fits") and len(repr(found).splitlines()) < 20
    assert "<b>[red]\\x1b" in repr(found)
    assert "&lt;b&gt;[red]" in found._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cluster": "dgx-h1000"}, "Did you mean dgx-h100"),
        ({"nodes": 0}, "from 1 to"),
        ({"nodes": 10**9}, "from 1 to"),
        ({"config": "llama3-8b", "nodes": 3}, "does not divide"),
        ({"config": "mixtral-8x7b", "nodes": 1}, "does not fit 8 devices"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        plan(**{"config": "tiny"} | arguments)


def test_the_details_name_the_parts_that_take_the_time_and_the_memory():
    found = planned("tiny", 2, **SMALL)
    parts = found.to_dict()["estimate"]["parts"]
    assert {"embed", "layers.attention", "layers.mlp", "head", "optimizer"} <= parts.keys()
    assert [name for name, kinds in parts.items() if "attention" in kinds] == ["layers.attention"]
    assert sum(kinds.get("memory", 0) for kinds in parts.values()) == pytest.approx(found.estimate.memory)
    assert found.memory_traffic_bytes > 2 * (found.weight_bytes + found.optimizer_bytes)  # The update alone.
    assert "layers.mlp" in repr(found.details) and "layers.mlp" not in repr(found)


@pytest.mark.slow
def test_dpos_rate_and_mfu_count_both_sides_and_the_reference_as_the_compiler_does():
    found = planned("tiny", 1, **SMALL, **{"objective.name": "dpo"})
    tokens = found.tokens_per_second_per_gpu * found.step_seconds
    assert tokens == pytest.approx(2 * 2 * 64)
    compiled = found.audit.matmul_flops + found.audit.work.attention_flops
    assert tokens * found.flops_per_token == pytest.approx(compiled, rel=0.02)


@pytest.mark.slow
def test_nvlink_joins_the_hosts_of_a_rack():
    config = treadle.recipe("tiny").override(SMALL | {"mesh.fsdp": 8})
    racks = dataclasses.replace(CLUSTERS["gb200-nvl72"], nvlink_nodes=3)  # So four nodes go two to a rack.
    links = {(each.op, *each.axes): each.link for each in plan(config, racks, 4).collectives}
    assert (links["all-gather", "fsdp"], links["all-reduce", "data"]) == ("nvlink", "network")


@pytest.mark.soak
@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "nodes", "changes", "rate", "terabytes"),
    [
        ("llama3-8b", 2, {}, 10_700, 5.0),
        ("llama3-8b", 1, {"model.fp8": True, "batch_size": 128}, 14_000, 5.2),
        ("qwen3-30b-a3b", 4, {}, 11_000, 9.6),
    ],
)
def test_the_recipes_fit_at_their_rates(recipe, nodes, changes, rate, terabytes):
    found = planned(recipe, nodes, **changes)
    assert found.fits and found.tokens_per_second_per_gpu >= rate
    assert found.memory_traffic_bytes <= terabytes * 1e12


@pytest.mark.soak
@pytest.mark.slow
@pytest.mark.parametrize(("nodes", "microbatches"), [(2, 32), pytest.param(64, 1, marks=pytest.mark.soak)])
def test_nine_tenths_of_llamas_bytes_overlap_compute(nodes, microbatches):
    found = planned("llama3-8b", nodes, **SCANNED)
    assert found.fits and found.config.microbatches == microbatches
    assert overlapped_share(found.collectives) >= 0.9
    assert overlapped_share(found.collectives, "network_bytes") >= 0.8
    # Peeled and doubled loops still count up to every layer, for every microbatch.
    assert found.audit.work.attention_flops == microbatches * 32 * 7 * 8192 * 8192 * 4096


@pytest.mark.slow
@pytest.mark.soak
def test_llama_70b_fits_without_recomputing_everything_at_1000_tokens_a_second():
    found = planned("llama3-70b", 32)
    assert found.fits and found.config.model.remat != "full" and found.tokens_per_second_per_gpu >= 1000


LLAMA2_7B = {"model.vocab_size": 32_000, "model.kv_heads": 32, "model.mlp_width": 11_008, "seq_len": 4096}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nodes", "changes", "published"),
    [
        pytest.param(
            1, {"batch_size": 128}, 10_682, marks=pytest.mark.soak
        ),  # NVIDIA's dgxc-benchmarking 25.04.
        pytest.param(16, {"batch_size": 2048}, 10_630, marks=pytest.mark.soak),  # The same.
        # MaxText, in NVIDIA's JAX-Toolbox.
        pytest.param(1, {"batch_size": 16} | LLAMA2_7B, 11_362, marks=pytest.mark.soak),
    ],
)
def test_estimates_are_within_a_quarter_of_other_stacks_measurements(nodes, changes, published):
    assert planned("llama3-8b", nodes, **changes).tokens_per_second_per_gpu == pytest.approx(
        published, rel=0.25
    )


@pytest.mark.slow
def test_a_plan_that_does_not_fit_exits_0_with_json_alone(cli, tmp_path):
    (tmp_path / "small.toml").write_text('gpu = "a100"\ngpus_per_node = 2\nmemory_gib = 0.001\n')
    done = cli("plan", "model.layers=1", "optim.name=adamw", "--cluster", tmp_path / "small.toml", "--json")
    values = json.loads(done.stdout)
    assert not values["fits"] and values["gpus"] == 2 and values["advice"] == []
    assert not done.stderr  # Neither XLA nor its CUDA plugin logs a line.
    assert {"op", "axes", "bytes", "count", "link", "overlapped"} <= values["collectives"][0].keys()


@pytest.mark.slow
def test_plan_works_quietly_in_a_session_where_jax_has_already_started(tmp_path):
    script = (
        "import jax, treadle; jax.config.update('jax_compilation_cache_dir', 'cache'); jax.numpy.ones(1); "
        "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0); "
        f"print(treadle.plan(treadle.recipe().override({SMALL})).fits, jax.numpy.ones(2).sum())"
    )
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    done = subprocess.run(
        [sys.executable, "-Werror::UserWarning", "-c", script],
        env=env,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.stdout == "True 2.0\n", done.stderr
