"""The arithmetic in a compiled step, for one device, with loop trips counted."""

import math
from collections import defaultdict
from dataclasses import dataclass

from treadle.parallel.compiled.hlo import Module, Site, numbers


@dataclass(frozen=True)
class Work:
    """FLOPs are two for each multiply-add. A conditional counts as the mean of its branches."""

    matmul_flops: dict[str, float]
    """By XLA's name for the type of the inputs."""
    matmul_bytes: float
    """The size of their results."""
    matmul_runs: float
    attention_flops: float
    """Inside fused attention kernels, without the pairs that a causal mask or a window hides."""
    reordered_bytes: float = 0
    """The results of gathers, scatters and sorts."""


def work(module: Module) -> Work:
    flops: dict[str, float] = defaultdict(float)
    results = matmuls = attention = 0.0
    for site in module.walk(lambda instruction: instruction.is_matmul or instruction.is_attention):
        runs = site.runs / site.alternatives
        if site.instruction.is_attention:
            attention += runs * (_declared(site) or _attention_flops(site))
        else:
            flops[site.inputs[0].dtype] += runs * (_declared(site) or _flops(site))
            matmuls += runs
            results += runs * site.instruction.arrays[0].bytes
    reordered = sum(
        site.runs / site.alternatives * sum(each.bytes for each in site.instruction.arrays)
        for site in module.walk(
            lambda instruction: (
                instruction.opcode in ("gather", "scatter", "sort") or "sort" in instruction.target.lower()
            )
        )
    )
    return Work(dict(flops), results, matmuls, attention, reordered)


def matmul_flops(hlo: str) -> int:
    """The FLOPs of every matmul outside fused attention."""
    return round(sum(work(Module(hlo)).matmul_flops.values()))


def _declared(site: Site) -> int:
    """The FLOPs that a stand-in for a kernel says it stands for, or 0."""
    return int(site.instruction.find(r'backend_config="flops=(\d+)"') or 0)


def _attention_flops(site: Site) -> float:
    """Two matmuls forward and five backward, on q and k of [batch, position, head, head width]."""
    shapes = [array.shape for array in site.inputs[:2]]
    if [len(shape) for shape in shapes] != [4, 4]:
        raise site.instruction.refuse(f"{site.instruction.target} does not take queries and keys first")
    q, k = shapes
    matmuls = 5 if "backward" in site.instruction.target.lower() else 2
    return matmuls * 2 * math.prod(q) * k[1] * (0.5 if q[1] == k[1] else 1)


def _flops(site: Site) -> int:
    matmul, left = site.instruction, site.inputs[0].shape
    contracted = matmul.find(r"lhs_contracting_dims=\{([^}]*)\}")
    if matmul.opcode == "custom-call":
        contracted = matmul.find(r'"lhs_contracting_dimensions":\[([^\]]*)\]')
        if contracted is None:
            raise matmul.refuse(f"{matmul.target} does not say what it contracts")
    depth = math.prod(left[axis] for axis in numbers(contracted or ""))
    outputs = math.prod(matmul.arrays[0].shape)
    ragged = matmul.find(r'lhs_ragged_dim\w*"?[=:][\[{]([^}\]]*)')
    if ragged and ragged.strip('"') in (contracted or ""):
        outputs //= matmul.arrays[0].shape[0]  # The groups share the contracted rows out between them.
    return 2 * outputs * depth
