"""Small models with random weights, as Hugging Face folders."""

import contextlib
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import log_softmax

from treadle.data.tokenizer import load_tokenizer
from treadle.parallel.mesh import MeshConfig, build_mesh
from treadle.research.huggingface.families import family_of, from_settings
from treadle.research.huggingface.tensors import tensors_of
from treadle.research.model.runtime.network import Network

LLAMA = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 5}
TEXT = "".join(
    f"Row {n} of the loom takes {n * n % 17} threads, and the weaver’s shuttle flies.\n" for n in range(40)
)


def write_model(folder, settings=LLAMA, *, edit=lambda tensors: None, tokenizer=True):
    """`edit` may change the dictionary of tensors before it is saved."""
    network = Network(from_settings(settings)[0], build_mesh(MeshConfig(), jax.devices()[:1]))
    random = np.random.default_rng(0)
    tensors = {
        tensor.name: random.normal(_is_scale(tensor), 0.3, tensor.shape).astype(np.float32)
        for tensor in tensors_of(family_of(settings), network)
    }
    edit(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    if tokenizer:
        load_tokenizer("byte").save(folder)
    return folder


def losses(lm, rows):
    """The cross-entropy of each token after the first, [row, position - 1], worked out from the logits."""
    rows = np.asarray(rows)
    shares = log_softmax(lm.logits(rows[:, :-1]).astype(np.float64), -1)
    return -np.take_along_axis(shares, rows[:, 1:, None], -1)[..., 0]


@contextlib.contextmanager
def devices(count):
    """Treadle sees only this many of the tests' eight devices."""
    some = jax.local_devices()[:count]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda *_: some)
        patch.setattr(jax, "device_count", lambda *_: count)
        yield


def _is_scale(tensor):
    return len(tensor.shape) == 1 and tensor.name.endswith("weight")
