"""How a step's microbatches pass through the stages of a pipeline."""

from typing import NamedTuple

from treadle.parallel.mesh import MeshConfig, divisors


class Schedule(NamedTuple):
    """A step makes `passes` forward and backward passes, each of `in_flight` microbatches.

    A microbatch goes round the stages `laps` times. In a tick, each stage runs one lap's layers.
    """

    stages: int
    laps: int
    in_flight: int
    passes: int = 1

    @property
    def lanes(self) -> int:
        """A stage's microbatches in a tick. Of two, each computes while the other communicates."""
        return 2 if self.laps > 1 and self.in_flight >= 2 * self.stages and self.in_flight % 2 == 0 else 1

    @property
    def slots(self) -> int:
        """Microbatches in each lane."""
        return self.in_flight // self.lanes

    @property
    def period(self) -> int:
        """Ticks from the start of one lap to the next. A microbatch must leave the last stage first."""
        return max(self.slots, self.stages) if self.laps > 1 else self.slots

    @property
    def ticks(self) -> int:
        """In one forward pass."""
        return (self.laps - 1) * self.period + self.slots + self.stages - 1

    @property
    def bubble(self) -> float:
        """The share of the time that a stage waits."""
        return 1 - self.laps * self.slots / self.ticks

    def describe(self) -> str:
        held = f"{self.in_flight} microbatch{'es' if self.in_flight > 1 else ''} in flight"
        runs = f" and {self.laps} runs of layers on each stage" if self.laps > 1 else ""
        keys = "mesh.in_flight" if self.passes > 1 else "microbatches"
        advice = f" Raise {keys} or mesh.interleave to shrink it." if self.bubble > 0.2 else ""
        return f"Pipeline bubble: {self.bubble:.0%} of each step, with {held}{runs}.{advice}"


def schedule(mesh: MeshConfig, microbatches: int, repeats: int) -> Schedule:
    """For a stack of so many layers, or repeats of a pattern. Without stages, a pass is one microbatch."""
    if mesh.stage == 1:
        return Schedule(1, 1, 1, microbatches)
    laps = laps_of(repeats, mesh.stage, mesh.interleave)
    if mesh.in_flight or laps == 1:
        in_flight = _largest_divisor(microbatches, mesh.in_flight or microbatches)
    else:
        in_flight = next(
            (divisor for divisor in divisors(microbatches) if divisor >= mesh.stage), microbatches
        )
    return Schedule(mesh.stage, laps, in_flight, microbatches // in_flight)


def laps_of(repeats: int, stages: int, interleave: int) -> int:
    """The runs of layers that each stage holds. It is 1 for a stack that is not pipelined."""
    pipelined = stages > 1 and repeats > 0 and repeats % stages == 0
    return _largest_divisor(repeats // stages, interleave) if pipelined else 1


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in divisors(number) if divisor <= limit)
