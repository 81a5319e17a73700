"""Catches a device that holds or computes wrong bits without saying so."""

from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax

from treadle.errors import Corrupted
from treadle.parallel.mesh import AXES
from treadle.parallel.replicas import Mismatch, mismatches
from treadle.parallel.sharding import ISLAND, relabelled
from treadle.research.loop.actions import Action
from treadle.research.objectives.objective import Batch
from treadle.research.training.program import Program, State

if TYPE_CHECKING:
    from treadle.research.loop.opening import Attempt
    from treadle.research.loop.trainer import Trainer

SHOWN = 8


class Integrity(Action):
    """Every rank makes the same calls, and raises the same Corrupted. It also runs before each save."""

    activity = "checking"

    def __init__(self, attempt: "Attempt") -> None:
        self._attempt, self._cluster = attempt, attempt.config.cluster
        self._replayed: int | None = None
        if self._cluster.replay_every:
            _ = attempt.corpus.readable  # It may refuse.

    def due(self, step: int, *, last: bool) -> bool:
        return bool(self._cluster.replay_every and step % self._cluster.replay_every == 0)

    def run(self, trainer: "Trainer") -> None:
        with self._attempt.timesheet.doing(self.activity):
            if self._cluster.compare_replicas:
                self._compare(trainer.state, trainer.step)
            if self._cluster.replay_every and self._replayed != trainer.step:
                is_compiled = self._replayed is not None
                with nullcontext() if is_compiled else self._attempt.watchdog.patient("compiling"):
                    self._replay(trainer.state, trainer.step)
                self._replayed = trainer.step

    def _compare(self, state: State, step: int) -> None:
        program = self._attempt.program
        # On GPUs, a gradient that is worked out twice may be rounded otherwise. One that is summed is not.
        repeats = program.platform == "cpu" or program.config.deterministic
        along = (*AXES, ISLAND) if repeats else ("data", ISLAND)
        arrays = {f"{part}/{name}": x for part, named in state.items() for name, x in named.items()}
        if found := mismatches(arrays, along, program.options):
            raise self._corrupted(f"At step {step:,}, the copies of {found[0].name} differ", found)

    def _replay(self, state: State, step: int) -> None:
        """Every replica works out the gradient of the same rows by itself."""
        program, done = self._replica, max(step - 1, self._attempt.steps.start)
        rows = self._attempt.corpus.readable.read_arrays(done, range(program.config.largest_batch))
        batch: Batch = {
            name: jax.make_array_from_callback(x.shape, program.batch_sharding, x.__getitem__)
            for name, x in rows.items()
        }
        program.frozen = relabelled(self._attempt.program.frozen, program.frozen)
        loss, gradients = program.gradients(
            relabelled(state["weights"], program.network.abstract), batch, done
        )
        results = {"the loss": loss} | {f"the gradient of {name}": x for name, x in gradients.items()}
        if found := mismatches(results, [ISLAND], program.options):
            raise self._corrupted(
                f"In a replay of step {step:,}, replicas disagree on {found[0].name}", found
            )

    @cached_property
    def _replica(self) -> Program:
        program = self._attempt.program
        replicas, rows = program.mesh.shape["data"], min(program.config.batch_sizes.values())
        return program.island(replicas, rows // replicas, deterministic=program.platform == "gpu")

    def _corrupted(self, what: str, found: list[Mismatch]) -> Corrupted:
        placed = [mismatch for mismatch in found if mismatch.outvoted]
        devices = sorted({device for one in placed or found for device in one.devices}, key=lambda x: x.id)
        names = [self._name(device) for device in devices[:SHOWN]]
        if len(devices) > SHOWN:
            names.append("more")
        who = f"The others outvote {' and '.join(names)}."
        if not placed:
            who = f"There is no majority, so the fault is in {' or '.join(names)}."
        newest = self._attempt.checkpoints.newest
        back = f"goes back to the checkpoint of step {newest:,}" if newest else "starts again"
        hosts = dict.fromkeys(self._attempt.hosts[device.process_index] for device in devices)
        advice = (
            f"Nothing of it is saved, and repeating the command {back}. If this recurs, leave that host out."
        )
        return Corrupted(f"{what}. {who} {advice}", list(hosts))

    def _name(self, device: Any) -> str:
        rank = device.process_index
        own = sorted(
            other.id for other in self._attempt.program.mesh.devices.flat if other.process_index == rank
        )
        return f"device {own.index(device.id)} of rank {rank} on {self._attempt.hosts[rank]}"
