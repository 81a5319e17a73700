"""The encoder and the projector in a training step. tests/research/huggingface holds them to transformers."""

import functools

import jax
import numpy as np
import pytest
import small
from gpu_library import EMULATED
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.parallel.regions.attention import attend
from treadle.research.kernels import attention, gpu
from treadle.research.model.context import context_for
from treadle.research.training import diagnostics

VISION = {"size": 8, "patch": 2, "merge": 2, "layers": 2, "width": 16, "per_row": 2, "projector": "mlp"}
SETTINGS = {"model.vision": VISION, "model.qk_norm": False, "data.pack": True}
TOKENS = 4


def program(changes=None):
    return small.program(SETTINGS | (changes or {}))


def batch(config):
    """Rows with no image, one and two."""
    rows = small.batch(config, masked=True)
    rows["inputs"] = rows["inputs"].copy()
    rows["images"] = np.random.default_rng(0).normal(size=(16, 2, 8, 8, 3)).astype("f")
    for row in range(16):
        for start in (row % 2, 7)[: row % 3]:
            rows["inputs"][row, start : start + TOKENS] = small.VOCAB
        rows["images"][row, row % 3 :] = 0
    return rows


def random_weights(network):
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.3, x.shape).astype("f") for name, x in network.abstract.items()}


def gradients(program):
    network = program.network
    weights = jax.device_put(
        random_weights(network), {name: x.sharding for name, x in network.abstract.items()}
    )
    return program.gradients(weights, jax.device_put(batch(program.config), program.batch_sharding))


@pytest.mark.slow
def test_the_loss_and_the_gradients_are_those_of_one_device():
    layout = {"mesh": {"data": 2, "fsdp": 2, "tensor": 2}, "model.remat": "full"}
    (loss, found), (expected_loss, expected) = gradients(program(layout)), gradients(program())
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
    for name in expected:
        if not name.endswith("k.bias"):  # No softmax depends on it, so its gradient is rounding alone.
            assert small.relative_error(found[name], expected[name]) < 1e-5, name


def test_diagnostics_keep_the_encoder_apart_from_the_decoders_layers():
    network = program({"model.vision.layers": 3}).network
    found = jax.eval_shape(lambda x: diagnostics.norms("grad_norm", x, network.weights), network.abstract)
    assert found["grad_norm/layers"].shape == (2,) and "grad_norm/vision.layers.mlp.up.kernel" in found


@functools.cache
def embedder():
    """From tokens and images: the embeddings, those of the text alone, and the images' own."""
    network = program({"model.vision.layers": 1}).network
    weights = random_weights(network)

    @jax.jit
    def embed(tokens, images):
        module, context = network.bind(weights).module, context_for(tokens, network.compute)
        text = module.embed_tokens(tokens, context)
        context.arrays = {"images": images}
        return module.embed_tokens(tokens, context)[0], text[0], module.see(images[0], context)

    return embed


@pytest.mark.slow
@given(st.lists(st.integers(0, 4), max_size=2))
def test_each_run_of_placeholders_takes_its_own_image_and_the_text_stays(gaps):
    ids = [each for gap in gaps for each in [5] * gap + [small.VOCAB] * TOKENS]
    tokens = np.array(ids + [7] * (16 - len(ids)))
    images = np.random.default_rng(0).normal(size=(1, 2, 8, 8, 3)).astype("f")
    found, expected, seen = map(np.array, embedder()(tokens[None], images))
    expected[tokens == small.VOCAB] = seen[: len(gaps)].reshape(-1, 32)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tiles", "cudnn"])
def test_each_kernel_lets_every_patch_see_every_other(kind, monkeypatch):
    monkeypatch.setattr(attention, "MOST_SCORES", 0)
    monkeypatch.setattr(attention, "TILE", 4)
    kernels = gpu.GpuKernels(EMULATED)

    def fused(q, k, v, mask, **scoring):
        return kernels.fused(kernels.route(q, k, v, mask, scoring["cap"]), q, k, v, mask, **scoring)

    kernel = fused if kind == "cudnn" else attention.portable_attention
    qkv = list(np.random.default_rng(0).normal(size=(3, 2, 9, 2, 4)).astype("f"))

    def results(function):
        return jax.jit(jax.value_and_grad(lambda qkv: jax.numpy.sin(function(*qkv)).sum()))(qkv)

    found = results(lambda *qkv: attend(*qkv, None, None, kernel, causal=False))
    expected = results(jax.nn.dot_product_attention)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), found, expected)


def test_flops_count_each_image_and_no_backward_pass_through_a_frozen_encoder():
    text, trained, frozen = (
        program(changes).flops_per_token * 16
        for changes in ({"model.vision": None}, {}, {"freeze": ["vision"]})
    )
    encoder = 16 * (2 * (12 * 16 + 2 * 12 * 16**2) + 2 * 4 * 16 * 16)
    up, out = TOKENS * 2 * 64 * 32, TOKENS * 2 * 32 * 32
    assert trained - text == 2 * 3 * (encoder + up + out)
    assert frozen - text == 2 * (encoder + 2 * (up + out))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.vision.patch": 5}, "model.vision.size=32. Use model.vision.patch=4 or model.vision.patch=8"),
        ({"model.vision.merge": 3}, "the 4 patches along a side"),
        ({"model.vision.heads": 5}, "model.vision.width=96"),
        ({"model.vision.token": 300, "model.vocab_size": 257}, "lies past model.vocab_size"),
        ({"model.pattern": [{"vision": None}]}, "the same for the whole model"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_by_name(changes, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.recipe("vision-tiny").override(changes)
