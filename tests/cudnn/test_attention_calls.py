"""Each kind of attention call, built by the real cuDNN, and `plan`'s workspace for it beside the real one."""

import re
from dataclasses import dataclass

import absent_gpus
import jax
import jax.numpy as jnp
import pytest

import treadle
from treadle.experiments.plan.stand_in import planned_kernels
from treadle.parallel.cluster.gpus import generation_of
from treadle.parallel.compat_gpu import cudnn_attention
from treadle.parallel.compiled.options import compiler_options
from treadle.parallel.regions.mask import Mask
from treadle.research.kernels.gpu import GpuKernels, Library, usual_checks
from treadle.research.kernels.plain import naming_refusals

MIB = 2**20
CARDS = ["a100", "h100", "b200", "rtx5090"]


@dataclass(frozen=True)
class Call:
    """By default, one row of Llama 3 8B."""

    rows: int = 1
    queries: int = 8192
    keys: int | None = None
    heads: int = 32
    key_heads: int = 8
    width: int = 128
    value_width: int | None = None
    packed: bool = False
    offset: bool = False
    window: int | None = None
    causal: bool = True
    prefix: bool = False
    cap: float | None = None
    sinks: bool = False
    deterministic: bool = False

    def lowered(self, card, kernels):
        def attend(q, k, v, sinks, starts, offset):
            mask = Mask(
                starts if self.packed else None,
                offset if self.offset else None,
                self.window,
                self.causal,
                starts if self.prefix else None,
            )
            scoring = {"sinks": sinks if self.sinks else None, "scale": self.width**-0.5, "cap": self.cap}
            return kernels.attention(q, k, v, mask, asked="auto", **scoring)

        def both_ways(q, k, v, sinks, starts, offset):
            out, pullback = jax.vjp(lambda *given: attend(*given, starts, offset), q, k, v, sinks)
            return pullback(out)

        keys = (self.rows, self.keys or self.queries, self.key_heads)
        shapes = [(self.rows, self.queries, self.heads, self.width), (*keys, self.width)]
        shapes += [(*keys, self.value_width or self.width), (self.heads,)]
        arguments = [(shape, jnp.bfloat16) for shape in shapes]
        arguments += [((self.rows, self.queries), jnp.int32), ((), jnp.int32)]
        return absent_gpus.lowered(both_ways, card, arguments)


LATENT = {"queries": 4096, "key_heads": 32, "width": 192, "value_width": 128}
WIDE = {"queries": 4096, "heads": 16, "key_heads": 2, "width": 256}
CALLS = {
    "causal": Call(),
    "packed": Call(packed=True),
    "capped": Call(cap=50, window=4096),
    "packed and deterministic": Call(packed=True, deterministic=True),
    "a chunk of 128k": Call(keys=131_072, offset=True),
    "latent and packed": Call(**LATENT, packed=True),
    "wide": Call(**WIDE),
}
RARER_CALLS = {
    "GPT-2's": Call(rows=64, queries=1024, heads=12, key_heads=12, width=64),
    "an image's": Call(rows=8, queries=729, heads=16, key_heads=16, width=72, causal=False),
    "packed, both ways": Call(rows=4, queries=2048, packed=True, causal=False),
    "a prefix": Call(queries=4096, causal=False, prefix=True),
    "short, narrow and odd": Call(rows=3, queries=63, heads=4, key_heads=4, width=8, packed=True),
    "a window and sinks": Call(queries=4096, heads=64, width=64, window=128, sinks=True),
    "packed in a window": Call(rows=4, queries=2048, packed=True, window=512),
    "packed, in heads of 72": Call(width=72, packed=True),
    "a packed chunk": Call(queries=4096, keys=32_768, offset=True, packed=True),
    "a neighbour's keys": Call(queries=4096, keys=5120, packed=True, window=1024),
    "many neighbours' keys": Call(queries=2048, keys=8192, packed=True, window=6144),
    "capped, packed and wide": Call(**WIDE, cap=50, packed=True),
    "capped in one tile": Call(rows=24, queries=64, heads=4, key_heads=4, width=32, cap=50),
    "latent": Call(**LATENT),
    "narrow values": Call(queries=2048, width=96, value_width=64),
    "wide and packed": Call(**WIDE, packed=True),
    "heads of 160": Call(queries=2048, width=160),
    "deterministic": Call(deterministic=True),
    "deterministic and short": Call(queries=2000, deterministic=True),
    "deterministic in many rows": Call(
        rows=4, **LATENT | {"heads": 128, "key_heads": 128}, deterministic=True
    ),
    "deterministic and capped": Call(queries=4096, cap=50, deterministic=True),
    "a deterministic chunk": Call(queries=4096, keys=32_768, offset=True, deterministic=True),
}


def has_cudnn(card, call):
    """What the docs promise: whether the forward pass is cuDNN's, and whether the backward is."""
    if call.cap and card == "a100":
        return False, False
    if call.width > 128 and card != "h100":
        return True, card == "b200" and call.value_width == 128
    return True, not (card == "b200" and call.deterministic and call.cap)


def planned_workspace(lowering):
    sizes = re.findall(r"@treadle_attention_backward.*tensor<(\d+)xui8>", lowering.as_text())
    return max(map(int, sizes), default=0)


@pytest.mark.parametrize(
    "name", [*CALLS, *(pytest.param(each, marks=pytest.mark.soak) for each in RARER_CALLS)]
)
@pytest.mark.parametrize("card", CARDS)
def test_cudnn_builds_the_call_in_the_workspace_that_plan_counts(card, name):
    call, (device,) = (CALLS | RARER_CALLS)[name], absent_gpus.gpus(card)
    kernels = GpuKernels(Library(), generation_of(device.compute_capability), call.deterministic)
    options = compiler_options("gpu", call.deterministic)
    real = absent_gpus.workspaces(absent_gpus.compiled(call.lowered(card, kernels), options))
    assert ("forward" in real, "backward" in real) == has_cudnn(card, call)
    assert bool(kernels.warnings) == ("backward" not in real)
    planned = planned_workspace(call.lowered(card, planned_kernels(device, call.deterministic)))
    assert planned == pytest.approx(real.get("backward", 0), rel=0.1, abs=64 * MIB)
    assert real.get("forward", 0) < 64 * MIB
    if not call.keys:  # Earlier keys bring their gradients, for each head of the queries.
        assert real.get("backward", 0) < 3072 * MIB


@pytest.mark.soak
@pytest.mark.parametrize("card", CARDS)
def test_the_checks_that_doctor_runs_are_built_too(card):
    (device,) = absent_gpus.gpus(card)
    checks = usual_checks(GpuKernels(Library(), generation_of(device.compute_capability)))
    assert any("cuDNN" in name for name in checks)
    for check in checks.values():
        absent_gpus.compiled_check(check, card, compiler_options("gpu"))


def test_a_call_that_cudnn_refuses_gives_a_short_error_with_the_key():
    def both_ways(x):
        out, log_sums = cudnn_attention(x, x, x, scale=1.0)
        return cudnn_attention(x, x, x, (out, log_sums, x), scale=1.0)

    with pytest.raises(treadle.TreadleError) as refusal, naming_refusals():
        absent_gpus.compiled(absent_gpus.lowered(both_ways, "a100", [((1, 128, 2, 256), jnp.bfloat16)]), {})
    said = str(refusal.value)
    assert "less than or equal to 128" in said and said.endswith("Set model.attention=xla to run without it.")
    assert "\n" not in said and "external/" not in said
