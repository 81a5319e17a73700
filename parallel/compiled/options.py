"""The options that the trainer gives XLA with its step."""

from typing import Any

from treadle.parallel.compat import NO_CUDA_GRAPHS, pipelining_options


def compiler_options(
    platform: str, deterministic: bool = False, *, graphs: bool = True, interleaved: bool = False
) -> dict[str, Any]:
    """`compiler_options` for `jax.jit`, on devices whose `platform` is "cpu" or "gpu".

    `graphs` allows CUDA graphs. `interleaved` says that the function has an interleaved pipeline.
    """
    if platform not in ("gpu", "cuda"):
        return {
            # LLVM's higher levels double the time to compile, and give no faster step.
            "xla_backend_optimization_level": 1,
            # The order that needs the least memory also finds the most in the cache.
            "xla_cpu_enable_concurrency_optimized_scheduler": False,
        }
    options: dict[str, Any] = {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        # A loop over layers gathers the next one's weights and reduces the last one's gradients during this
        # one. That takes two sets of buffers, and works best with a layer's matrices in one collective.
        **pipelining_options(),
        "xla_gpu_enable_while_loop_double_buffering": True,
        "xla_gpu_all_gather_combine_threshold_bytes": 512 << 20,
        "xla_gpu_reduce_scatter_combine_threshold_bytes": 64 << 20,  # Of the result.
        "xla_gpu_all_reduce_combine_threshold_bytes": 64 << 20,
        "xla_gpu_enable_all_gather_combine_by_dim": False,
        "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
        # The scheduler plans for 80% of the card, less 5%. XLA has 90%.
        "xla_gpu_memory_limit_slop_factor": 110,
        # XLA overrates what loops hold, and would recompute to save memory. `model.remat` decides that.
        "xla_disable_hlo_passes": "rematerialization",
        # cuBLAS has the fastest large matmuls, and needs no tuning at start-up.
        "xla_gpu_enable_triton_gemm": False,
        # Joining q, k and v in one matmul copies the weights, the results and the gradients, and loses fp8.
        "xla_gpu_dot_merger_threshold_mb": 0,
        # To write a result straight into a loop's saved activations, XLA would run its matmul a second time.
        "xla_gpu_enable_dynamic_slice_fusion": False,
    }
    if interleaved:
        # A tick waits for its own layer's weights, so each matrix must come by itself to arrive in time. And
        # collectives of two lanes that were combined would make each lane wait for the other.
        options |= {
            "xla_gpu_enable_while_loop_double_buffering": False,
            "xla_gpu_all_gather_combine_threshold_bytes": 8 << 20,
            "xla_gpu_reduce_scatter_combine_threshold_bytes": 1 << 20,
        }
    if not graphs:
        options |= NO_CUDA_GRAPHS
    if deterministic:
        # The first also turns autotuning off, whose choice of kernel can differ from one start to the next.
        options |= {"xla_gpu_deterministic_ops": True, "xla_gpu_exclude_nondeterministic_ops": True}
    return options
