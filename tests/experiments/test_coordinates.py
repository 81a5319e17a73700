import json
from dataclasses import dataclass

import jax
import pytest
from ablations import small_arguments, small_config
from flax import nnx
from models import devices

import treadle
from treadle.experiments.coordinates import CoordinateCheck
from treadle.storage.outputs import picture


class Mlp(nnx.Module):
    def __init__(self, config, rngs):
        def role(name):
            return {"role": name, "axes": (None, "embed")} if config.roles else {}

        size = config.hidden
        self.embed = nnx.Param(jax.random.normal(rngs.params(), (config.vocab_size, size)), **role("table"))
        self.mix = nnx.Linear(size, size, kernel_metadata=role("matrix"), use_bias=False, rngs=rngs)
        self.head = nnx.Param(jax.numpy.zeros((config.vocab_size, size)), **role("head"))

    def __call__(self, tokens, context):
        x = nnx.relu(self.mix(self.embed[...][tokens]))
        if context.activations is not None:
            context.activations.append(x)
        return x @ self.head[...].T


@dataclass(frozen=True)
class Own:
    vocab_size: int | None = None
    hidden: int = 64
    roles: bool = True

    def build(self, rngs):
        return Mlp(self, rngs)


@pytest.mark.slow
def test_mup_holds_for_a_model_of_ones_own_and_is_refused_unless_its_widths_are_known(tmp_path):
    def check(roles, mup=True):
        config = small_config(tmp_path, {"model": Own(roles=roles), "optim.lr": 1e-3})
        with devices(1):
            result = treadle.coordinate_check(config, [64, 512], keys=["model.hidden"], mup=mup)
        return result.holds, [result.verdict(part) for part in ("layers.0", "logits")]

    assert check(roles=True) == (True, ["steady"] * 2)
    assert check(roles=False, mup=False) == (False, ["grows"] * 2)
    with pytest.raises(treadle.InputError, match="muP cannot know the width of embed"):
        check(roles=False)


@pytest.mark.slow
def test_the_command_finds_that_mup_holds_for_the_decoder(tmp_path, cli):
    arguments = [
        *small_arguments(tmp_path),
        "model.heads=2",
        "--widths",
        "64,256",
        "--out",
        tmp_path / "a.png",
    ]
    report = json.loads(cli("coordcheck", *arguments, "--json").stdout)
    picture("treadle coordcheck").check(tmp_path / "a.png")  # A later call may replace it.
    assert report["holds"] and list(report["parts"]) == ["layers.0", "logits"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("start", "change", "verdict"),
    [
        ([1, 0.5], [1, 1.2], "steady"),
        ([1, 1], [1, 2], "grows"),
        ([1, 1], [1, float("nan")], "grows"),
        ([1, 1], [1, 0.5], "shrinks"),
        ([1, 2], [1, 1], "starts larger"),
        ([1, 1], [0, 0], "does not move"),
    ],
)
def test_a_verdict_follows_from_the_slopes(start, change, verdict):
    result = CoordinateCheck([64, 256], 5, {"logits": start}, {"logits": change})
    assert (result.verdict("logits"), result.holds) == (verdict, verdict == "steady")


@pytest.mark.parametrize(
    ("changes", "widths", "message"),
    [
        ({"model": Own()}, None, "model.width is no size .* --keys"),
        ({}, [64, 64], "two or more widths"),
        ({"model.tie_embeddings": True}, None, "output layer of its own"),
    ],
)
def test_what_cannot_be_checked_is_refused(changes, widths, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.coordinate_check(treadle.recipe("tiny").override(changes), widths)
