"""The audit of a compiled step, which `plan` prints and `train` records: its memory, work and collectives."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.errors import TreadleError, out_of_memory
from treadle.parallel.compiled.buffers import at_the_peak
from treadle.parallel.compiled.collectives import Collective, collectives, overlapped_share
from treadle.parallel.compiled.hlo import Module, Site, UnreadableProgram, numbers
from treadle.storage import Location, write_json
from treadle.terminal import warn

if TYPE_CHECKING:
    from jax.sharding import Mesh
    from jax.stages import Compiled


@dataclass(frozen=True)
class Work:
    """FLOPs are two for each multiply-add. A conditional counts as the mean of its branches."""

    matmul_flops: dict[str, float]
    """By XLA's name for the type of the inputs."""
    attention_flops: float
    """Inside fused attention kernels, without the pairs that a causal mask or a window hides."""


def work(module: Module) -> Work:
    flops: dict[str, float] = defaultdict(float)
    attention = 0.0
    for site in module.walk(lambda instruction: instruction.is_matmul or instruction.is_attention):
        runs = site.runs / site.alternatives
        if site.instruction.is_attention:
            attention += runs * attention_flops(site)
        else:
            flops[dtype_of(site)] += runs * flops_of(site)
    return Work(dict(flops), attention)


def matmul_flops(hlo: str) -> int:
    """The FLOPs of every matmul outside fused attention."""
    return round(sum(work(Module(hlo)).matmul_flops.values()))


def dtype_of(site: Site) -> str:
    """Of a matmul's operands. A grouped one may take its groups' sizes first."""
    return next((array for array in site.inputs if array.dtype != "s32"), site.inputs[0]).dtype


def _declared(site: Site) -> int:
    """The FLOPs that a stand-in for a kernel says it stands for, or 0."""
    return int(site.instruction.find(r'backend_config="flops=(\d+)"') or 0)


def attention_flops(site: Site) -> float:
    """Two matmuls forward and five backward, on q and k of [batch, position, head, head width]."""
    if declared := _declared(site):
        return declared
    shapes = [array.shape for array in site.inputs[:2]]
    if [len(shape) for shape in shapes] != [4, 4]:
        raise site.instruction.refuse(f"{site.instruction.target} does not take queries and keys first")
    q, k = shapes
    matmuls = 5 if "backward" in site.instruction.target.lower() else 2
    return matmuls * 2 * math.prod(q) * k[1] * (0.5 if q[1] == k[1] else 1)


def flops_of(site: Site) -> int:
    """Of one run of a matmul."""
    if declared := _declared(site):
        return declared
    matmul, left = site.instruction, site.inputs[0].shape
    if "blockScaledDot" in matmul.target:
        return 2 * math.prod(matmul.arrays[0].shape) * left[-1]
    if matmul.is_grouped:  # Of its operands and result, two have the rows and one the experts' weights.
        shapes = {len(array.shape): array.shape for array in site.inputs + matmul.arrays}
        return 2 * shapes[2][0] * math.prod(shapes[3][1:])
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


@dataclass(frozen=True)
class Audit:
    """Every figure is for one device and one step."""

    mesh: dict[str, int]
    peak_bytes: int
    """Arguments, results that do not reuse them, and the compiler's temporaries."""
    work: Work
    collectives: list[Collective]

    @property
    def matmul_flops(self) -> int:
        return round(sum(self.work.matmul_flops.values()))

    def as_json(self) -> dict[str, Any]:
        return {
            "mesh": self.mesh,
            "peak_bytes": self.peak_bytes,
            "matmul_flops": self.matmul_flops,
            "attention_flops": round(self.work.attention_flops),
            "nvlink_bytes": round(sum(collective.nvlink_bytes for collective in self.collectives)),
            "network_bytes": round(sum(collective.network_bytes for collective in self.collectives)),
            "overlapped_share": overlapped_share(self.collectives),
            "network_overlapped_share": overlapped_share(self.collectives, "network_bytes"),
            "collectives": [collective.as_json() for collective in self.collectives],
        }


def audit(
    compiled: "Compiled", mesh: "Mesh", hosts: Sequence[Hashable] | None = None, module: Module | None = None
) -> Audit:
    """`hosts` names the node of each process. Without it every process is a node."""
    module = module or Module(compiled.as_text() or "")
    return Audit(dict(mesh.shape), peak_bytes(compiled), work(module), collectives(module, mesh, hosts))


def peak_bytes(compiled: "Compiled") -> int:
    if (memory := compiled.memory_analysis()) is None:
        raise UnreadableProgram("The compiler gave no account of the step's memory.")
    fresh_results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + fresh_results + memory.temp_size_in_bytes


def record_audit(
    compiled: "Compiled", mesh: "Mesh", folder: Path, hosts: Sequence[Hashable] | None = None
) -> None:
    """Writes `folder`/audit.json. A step that cannot be read is reported, and still trains."""
    try:
        audited = audit(compiled, mesh, hosts).as_json()
    except UnreadableProgram as error:
        warn(f"The step has no audit. {error}")
        audited = {"error": str(error)}
    write_json(folder / "audit.json", {"format": 1, **audited})


@contextlib.contextmanager
def memory_advice(
    config_file: Location, microbatches: int, step: Callable[[], "Compiled | None"] = lambda: None
) -> Iterator[None]:
    """Turns XLA's out-of-memory error into what the compiled `step` holds, and what to try next."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        said = out_of_memory(error)
        if said is None:
            raise
        compiled = step()
        largest = at_the_peak(Module(compiled.as_text() or ""))[:5] if compiled else []
        lines = [
            f"  {held.bytes / 2**30:.2f} GiB of {held.name}: {held.count} × {held.array}\n"
            for held in largest
        ]
        holdings = "".join(["At its peak, the step's largest buffers are:\n", *lines]) if lines else ""
        raise TreadleError(
            f"A device ran out of memory ({said})\n{holdings}"
            "None of these changes the experiment, so the run resumes with them:\n"
            f"  microbatches={2 * microbatches} (now {microbatches}) or model.remat=full, to hold less\n"
            "  a larger mesh.fsdp, for smaller weights and optimizer state on each device\n"
            "  mesh.tensor or mesh.context, where one sequence is too much\n"
            f"`treadle plan {config_file} --cluster dgx-h100 --nodes N --search` finds a layout that fits. "
            "If `plan` says that this one does, look for another process on the GPU."
        ) from error
