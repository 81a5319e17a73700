"""The trainer's step, compiled by the real GPU compiler for H100s that are not here."""

import functools
import math
import re
import sys

import jax
import pytest
from soaks import in_ci

import treadle
from treadle.experiments.plan.stand_in import planned_kernels
from treadle.parallel.compiled.audit import audit
from treadle.parallel.compiled.clusters import cluster_devices
from treadle.parallel.compiled.collectives import communicates
from treadle.parallel.compiled.hlo import CONTROL, Module
from treadle.parallel.compiled.traffic import touched_bytes
from treadle.research.training.program import Program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="XLA's GPU compiler is built for Linux only")
CARD = 0.9 * 80e9
LAYERS, WIDTH, LENGTH, VOCABULARY = 32, 4096, 8192, 128_256
PARAMETERS = 8_030_261_248
SCANNED = {"model.scan": True, "mesh.keep_gathered": False}  # All 32 layers then compile in seconds.


@functools.cache
def compiled(recipe, nodes, changes=""):
    config = treadle.recipe(recipe).override(SCANNED if recipe == "llama3-8b" else {})
    config = config.override(dict(each.split("=") for each in changes.split()))
    devices = cluster_devices("dgx-h100", nodes)
    program = Program(config, devices, kernels=planned_kernels(devices[0], config.deterministic))
    step = program.lower().compile(program.options)
    return program, audit(step, program.mesh), step.as_text()


@pytest.fixture(autouse=True)
def no_involuntary_rematerialization(capfd):
    yield
    assert "involuntary" not in capfd.readouterr().err.lower()


def moved(report, op, axis):
    return sum(each.bytes * each.count for each in report.collectives if each.op == op and axis in each.axes)


def work(program, report):
    """The compiled matmuls' FLOPs, over what the active weights need."""
    tokens = program.config.batch_size * program.config.seq_len / program.mesh.size
    return report.matmul_flops / (6 * program.network.active_parameters * tokens)


def test_llama_gathers_and_scatters_inside_a_node_and_all_reduces_across_nodes():
    _, report, _ = compiled("llama3-8b", 2, "batch_size=16")
    large = {(each.op, each.link, each.dtype) for each in report.collectives if each.bytes > 1e7}
    assert large == {
        ("all-gather", "nvlink", "bf16"),
        ("reduce-scatter", "nvlink", "bf16"),
        ("all-to-all", "nvlink", "bf16"),  # Rows of the embedding table.
        ("all-reduce", "network", "bf16"),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nodes", "changes"),
    in_ci([(1, "batch_size=8"), (2, "batch_size=16"), (2, "batch_size=4 mesh.fsdp=2 mesh.tensor=4")], 0),
    ids=["fsdp", "hybrid", "tensor"],
)
def test_traffic_is_within_a_tenth_of_the_textbooks(nodes, changes):
    program, report, _ = compiled("llama3-8b", nodes, changes)
    _, data, fsdp, _, _, tensor = program.mesh.shape.values()
    weights, activations = 2 * PARAMETERS / tensor, 2 * LENGTH * WIDTH
    textbook = (
        3 * weights * (fsdp - 1) / fsdp  # Gathered forward and backward, and scattered once.
        + 2 * weights / fsdp * (data - 1) / data  # One all-reduce of each device's share.
        + 10 * LAYERS * activations * (tensor - 1) / tensor  # Four forward, and six backward.
    )
    assert 0.9 < sum(each.sent_bytes for each in report.collectives) / textbook < 1.1


@pytest.mark.soak
@pytest.mark.slow
def test_bytes_across_nodes_do_not_grow_with_microbatches():
    plans = [compiled("llama3-8b", 2, f"batch_size={rows}") for rows in (16, 128)]
    assert [program.microbatches for program, _, _ in plans] == [1, 8]
    one, eight = (sum(each.network_bytes for each in report.collectives) for _, report, _ in plans)
    assert one > 0 and eight == pytest.approx(one, abs=64)  # The loss and its count are a few bytes.


@pytest.mark.slow
def test_gradients_cross_nodes_during_the_last_of_several_microbatches():
    _, report, _ = compiled("llama3-8b", 2, "batch_size=128")
    assert report.as_json()["network_overlapped_share"] >= 0.8


@pytest.mark.soak
@pytest.mark.slow
def test_the_reductions_precision_is_a_setting_and_weights_travel_in_bf16_regardless():
    _, report, _ = compiled("llama3-8b", 2, "batch_size=16 reduce_precision=fp32")
    large = {(each.op, each.dtype) for each in report.collectives if each.bytes > 1e7}
    assert large - {("all-to-all", "bf16")} == {
        ("all-gather", "bf16"),
        ("reduce-scatter", "f32"),
        ("all-reduce", "f32"),
    }


@pytest.mark.soak
@pytest.mark.slow
def test_llama_fits_one_node():
    assert compiled("llama3-8b", 1, "batch_size=128")[1].peak_bytes < CARD


@pytest.mark.slow
def test_llama_recomputes_under_a_tenth():
    program, report, text = compiled("llama3-8b", 1, "batch_size=128")
    assert 1 <= work(program, report) < 1.1
    forward = Module(text).walk(lambda instruction: instruction.target.endswith("attention_forward"))
    assert sum(site.runs for site in forward) == LAYERS * program.microbatches
    assert f"{LENGTH},{VOCABULARY}]" not in text


@pytest.mark.soak
@pytest.mark.slow
def test_gpt2_fits_64_sequences_on_one_gpu():
    program, report, text = compiled("gpt2-124m", 1)
    assert not re.search(r'= \(?f32\[\d+(,[12])?\].*custom_call_target="__cublas', text)  # Norms stay fused.
    assert 1 <= work(program, report) < 1.01  # Not even the logits, a third of the work, are found twice.
    assert (program.config.batch_size // 8, program.microbatches) == (64, 1)
    assert report.peak_bytes < CARD / 2


@pytest.mark.soak
@pytest.mark.slow
def test_long_packed_rows_hold_nothing_square_hide_their_transfers_and_gain_from_a_window():
    long = "batch_size=2 seq_len=32768 data.pack=true mesh.context=4 mesh.fsdp=2"
    (_, full, text), (_, windowed, near) = (
        compiled("llama3-8b", 1, long + each) for each in ("", " model.window=1024")
    )
    shapes = {tuple(map(int, each.split(","))) for each in re.findall(r"\[([\d,]+)\]", text + near)}
    assert not {shape[-2:] for shape in shapes} & {(4096, 32768), (8192, 32768), (8192, 9216), (9216, 9216)}
    hidden = sum(each.sent_bytes for each in full.collectives if each.overlapped)
    assert hidden >= 0.8 * sum(each.sent_bytes for each in full.collectives)
    assert full.work.attention_flops == pytest.approx(7 * LAYERS * WIDTH * 32768**2 / 4)
    assert 1024 / 16384 < windowed.work.attention_flops / full.work.attention_flops < 0.15


@pytest.mark.soak
@pytest.mark.slow
def test_offloading_moves_saved_activations_off_the_gpu():
    kept, offloaded = (
        compiled("llama3-8b", 2, f"batch_size=16{each}")[1] for each in ("", " model.remat=offload")
    )
    assert offloaded.peak_bytes < kept.peak_bytes - 15e9


UNROLLED = "model.scan=false mesh.keep_gathered=true model.layers=2 model.vocab_size=1024 batch_size=32"


def moved_by(text, part):
    """The bytes of a part's memory-bound kernels."""
    module = Module(text)
    sites = module.walk(lambda each: each.opcode not in CONTROL)
    return sum(
        site.runs * touched_bytes(module, site.instruction, site.computation)
        for site in sites
        if module.part_of(site.instruction) == part
        and module.kind_of(site.instruction) == "memory"
        and not module.holds(site.instruction, communicates)
    )


def passes_over_the_stream(text, part):
    """For each layer and microbatch of `UNROLLED`, in residual streams."""
    return moved_by(text, part) / (2 * LENGTH * WIDTH) / 2 / 4


@pytest.mark.slow
def test_unrolled_layers_are_gathered_once_a_step_and_copy_no_activations():
    program, report, text = compiled("llama3-8b", 1, UNROLLED)
    assert program.microbatches == 4 and 1 <= work(program, report) < 1.01
    assert moved(report, "all-gather", "fsdp") < 1.1 * 2 * program.network.parameters
    # SwiGLU takes 3 and 6 passes over 3.5 streams. A norm takes 2, 2 again and 6, and RoPE 5.
    assert passes_over_the_stream(text, "layers.mlp") < 1.05 * (31.5 + 10)
    assert passes_over_the_stream(text, "layers.attention") < 1.15 * (10 + 5)
    assert passes_over_the_stream(text, "layers") < 0.1


@pytest.mark.soak
@pytest.mark.slow
def test_unrolled_layers_send_their_gradients_across_nodes_during_the_backward_pass():
    _, report, _ = compiled("llama3-8b", 2, f"{UNROLLED} model.layers=16 batch_size=16")
    assert report.as_json()["network_overlapped_share"] >= 0.8


@pytest.mark.soak
@pytest.mark.slow
def test_every_matmul_of_a_layer_is_in_fp8_and_no_device_waits_for_anothers_scale():
    _, report, _ = compiled("llama3-8b", 1, f"{UNROLLED} model.fp8=true")
    assert report.work.matmul_flops["bf16"] == 4 * 6 * LENGTH * WIDTH * 1024  # The output layer's.
    scalars = sum(each.count for each in report.collectives if each.op == "all-reduce")
    assert scalars < 4 * 7  # Fewer than one for each matrix of a microbatch, and there are two layers.


@pytest.mark.soak
@pytest.mark.slow
def test_a_scan_adds_to_the_gradients_of_earlier_microbatches_in_place():
    whole = "mesh.fsdp=1 model.layers=8 model.vocab_size=1024 seq_len=128 batch_size=32 microbatches=4"
    program, _, text = compiled("llama3-8b", 1, whole)
    each_time = (moved_by(text, "layers") + moved_by(text, "gradients")) / program.network.parameters / 4
    assert 22 <= each_time < 27  # Two casts of 6 bytes, and a sum of 10. By way of a second stack it is 34.


@pytest.mark.soak
@pytest.mark.slow
def test_mixtrals_cost_follows_the_active_experts():
    program, report, _ = compiled("mixtral-8x7b", 8, "batch_size=128 model.remat=light")
    assert program.network.active_parameters < program.network.parameters / 3.5
    assert 1 < work(program, report) < 1.3  # The capacity factor is 1.25. All eight experts would be 3.6.
    assert moved(report, "all-to-all", "expert") > 0


@pytest.mark.soak
@pytest.mark.slow
def test_dropless_work_and_traffic_follow_the_routed_tokens():
    changes = (
        "batch_size=8 microbatches=1 model.layers=1 model.scan=false model.remat=none model.vocab_size=256"
    )
    program, report, text = compiled("qwen3-30b-a3b", 1, changes)
    assert "treadle_grouped_matmul" in text and 1 < work(program, report) < 1.5  # Every expert would be 11.
    routed = 4096 * 8 * 2048 * 2  # A device's choices, in bf16.
    assert 4 < moved(report, "all-to-all", "expert") / routed < 5  # There and back, forward and backward.


@pytest.mark.soak
@pytest.mark.slow
def test_muons_iteration_is_shared_among_the_devices():
    adamw, muon = (compiled("llama3-8b", 2, f"batch_size=16{each}") for each in ("", " optim.name=muon"))
    shapes = [sorted(each.shape[1:]) for each in muon[0].network.weights.values() if len(each.shape) == 3]
    whole = 5 * LAYERS * sum(4 * short**2 * long + 2 * short**3 for short, long in shapes)
    assert muon[1].matmul_flops - adamw[1].matmul_flops == pytest.approx(whole / 16, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("llama3-8b", "mesh.fsdp=2 mesh.context=2 mesh.tensor=2 mesh.shard_optimizer=true data.pack=true"),
        ("llama3-8b", "mesh.stage=2 mesh.fsdp=2 mesh.tensor=2 optim.name=muon"),
        ("mixtral-8x7b", "mesh.fsdp=1 mesh.expert=2 mesh.context=2 mesh.tensor=2"),
        ("gpt2-124m", "mesh.fsdp=2 mesh.tensor=4"),
    ],
)
@pytest.mark.soak
def test_mixed_layouts_send_only_gradients_and_updates_across_data(recipe, changes):
    smaller = "batch_size=16 microbatches=2 model.layers=4 model.scan=true"
    program, report, _ = compiled(recipe, 2, f"{smaller} {changes}")
    held = sum(math.prod(each.sharding.shard_shape(each.shape)) for each in program.network.weights.values())
    crossing = sum(each.bytes * each.count for each in report.collectives if "data" in each.axes)
    assert 2 * held <= crossing < 1.05 * (2 + 4) * held  # Gradients in bf16, and perhaps updates in fp32.


@pytest.mark.parametrize("deterministic", [False, True])
def test_each_backward_call_of_cudnn_says_whether_it_is_deterministic(deterministic):
    """XLA writes that into only the first of several that are alike, and the others then fail on a GPU."""
    config = treadle.recipe("tiny").override({"model.vocab_size": 257, "model.layers": 1})
    program = Program(config.override({"deterministic": deterministic}), cluster_devices("dgx-h100", 1)[:1])
    (call,) = (line for line in program.lower().as_text().splitlines() if "fmhaSoftmaxBackward" in line)
    assert ("force_deterministic" in call) == deterministic


def test_block_scaled_fp8_is_refused_before_blackwell():
    config = treadle.recipe("tiny").override({"model.vocab_size": 257, "model.layers": 1, "model.fp8": "mx"})
    with pytest.raises(treadle.InputError, match="Blackwell"):
        Program(config, cluster_devices("dgx-h100", 1)[:1]).lower()


@pytest.mark.parametrize(
    ("changes", "masks"),
    [
        ({}, {"CAUSAL"}),
        ({"mesh.context": 2, "mesh.stage": 2, "data.pack": True}, {"PADDING", "PADDING_CAUSAL"}),
    ],
    ids=["plain", "packed and split"],
)
def test_the_real_cudnn_kernel_is_lowered_each_way_and_takes_the_mask_as_a_description(changes, masks):
    config = treadle.recipe("llama3-8b").override(SCANNED | {"batch_size": 16, "mesh.fsdp": 2} | changes)
    text = Program(config, cluster_devices("dgx-h100", 2)).lower().as_text()
    assert set(re.findall(r"__cudnn\$fmha(\w+)", text)) == {"Softmax", "SoftmaxBackward"}
    assert set(re.findall(r"mask_type\W+22: \W+22(\w+)", text)) == masks
    assert jax.default_backend() == "cpu"
