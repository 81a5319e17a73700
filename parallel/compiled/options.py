"""The options that the trainer gives XLA with its step."""

from typing import Any


def compiler_options(platform: str, deterministic: bool = False) -> dict[str, Any]:
    """`compiler_options` for `jax.jit`, on devices whose `platform` is "cpu" or "gpu"."""
    if platform not in ("gpu", "cuda"):
        # LLVM's higher levels double the time to compile, and give no faster step.
        return {"xla_backend_optimization_level": 1}
    options: dict[str, Any] = {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        # cuBLAS has the fastest large matmuls, and needs no tuning at start-up.
        "xla_gpu_enable_triton_gemm": False,
    }
    if deterministic:
        # The first also turns autotuning off, whose choice of kernel can differ from one start to the next.
        options |= {"xla_gpu_deterministic_ops": True, "xla_gpu_exclude_nondeterministic_ops": True}
    return options
