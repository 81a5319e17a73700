"""The audit of a compiled step, which `plan` prints and `train` records: its memory, work and collectives."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.errors import TreadleError, out_of_memory
from treadle.parallel.compiled.collectives import Collective, collectives, overlapped_share
from treadle.parallel.compiled.hlo import Module, UnreadableProgram
from treadle.parallel.compiled.work import Work, work
from treadle.storage import Location, write_json
from treadle.terminal import warn

if TYPE_CHECKING:
    from jax.sharding import Mesh
    from jax.stages import Compiled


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
            "nvlink_bytes": round(sum(each.nvlink_bytes for each in self.collectives)),
            "network_bytes": round(sum(each.network_bytes for each in self.collectives)),
            "overlapped_share": overlapped_share(self.collectives),
            "network_overlapped_share": overlapped_share(self.collectives, "network_bytes"),
            "collectives": [each.as_json() for each in self.collectives],
        }


def audit(compiled: "Compiled", mesh: "Mesh", hosts: Sequence[Hashable] | None = None) -> Audit:
    """`hosts` names the node of each process. Without it every process is a node."""
    module = Module(compiled.as_text() or "")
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
        found = audit(compiled, mesh, hosts).as_json()
    except UnreadableProgram as error:
        warn(f"The step has no audit. {error}")
        found = {"error": str(error)}
    write_json(folder / "audit.json", {"format": 1, **found})


@contextlib.contextmanager
def memory_advice(config_file: Location, microbatches: int) -> Iterator[None]:
    """Turns XLA's out-of-memory error into what to try next."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        said = out_of_memory(error)
        if said is None:
            raise
        raise TreadleError(
            f"A device ran out of memory ({said})\n"
            "None of these changes the experiment, so the run resumes with them:\n"
            f"  microbatches={2 * microbatches} (now {microbatches}) or model.remat=full, to hold less\n"
            "  a larger mesh.fsdp, for smaller weights and optimizer state on each device\n"
            "  mesh.tensor or mesh.context, where one sequence is too much\n"
            f"`treadle plan {config_file} --cluster dgx-h100 --nodes N --search` finds a layout that fits. "
            "If `plan` says that this one does, look for another process on the GPU."
        ) from error
