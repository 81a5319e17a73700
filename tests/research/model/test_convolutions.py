"""A convolution of the user's, on a mesh that splits its positions and also holds copies of them."""

from dataclasses import dataclass

import jax
import pytest
import small
from flax import nnx

import treadle
from treadle.errors import InputError
from treadle.parallel.compat import SPLITS_CONVOLUTIONS

pytestmark = [pytest.mark.slow, pytest.mark.soak]
MESH = {"mesh": {"context": 2, "stage": 2}}


class Convolving(nnx.Module):
    def __init__(self, config, rngs, bare):
        self.bare, self.layer = bare, nnx.Conv(config.width, config.width, (3,), padding="CAUSAL", rngs=rngs)

    def __call__(self, x, context):
        if not self.bare:
            return self.layer(x)
        return jax.lax.conv_general_dilated(
            x, self.layer.kernel[...], (1,), [(2, 0)], dimension_numbers=("NHC", "HIO", "NHC")
        )


@dataclass(frozen=True)
class Convolved(treadle.ModelConfig):
    bare: bool = False

    def build(self, rngs):
        return ConvolvedModel(self, rngs)


class ConvolvedModel(nnx.Module):
    def __init__(self, config, rngs):
        self.embed = nnx.Embed(config.vocab_size, config.width, rngs=rngs)
        self.mix, self.stack = Convolving(config, rngs, config.bare), treadle.Stack(config, rngs)

    def __call__(self, tokens, context):
        return self.embed.attend(self.stack(self.mix(self.embed(tokens), context), context))


def gradient(bare, layout):
    model = Convolved(**small.SETTINGS["model"], bare=bare)
    program = small.program({"model": model} | layout)
    batch = jax.device_put(small.batch(program.config), program.batch_sharding)
    return program.gradients(program.initialize()["weights"], batch)[1]["mix.layer.kernel"]


def test_its_gradient_is_one_devices_or_it_is_refused():
    expected = gradient(False, {})
    assert small.relative_error(gradient(False, MESH), expected) < 1e-5
    if SPLITS_CONVOLUTIONS:
        assert small.relative_error(gradient(True, MESH), expected) < 1e-5
    else:
        with pytest.raises(InputError, match="a wrong gradient"):
            gradient(True, MESH)
