"""Reads one rank's profiler trace into what each of its devices was doing, moment by moment."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from treadle.parallel.compiled.collectives import Wiring, communicates
from treadle.parallel.compiled.hlo import CONTROL, Module, Site
from treadle.parallel.compiled.parts import OTHER, part_of

ELSEWHERE = "other programs"
"""The part for what is not the step, such as an evaluation. All its kernels count as "memory"."""
_COLLECTIVE = re.compile("all-|reduce-scatter|collective-")


class Activity(NamedTuple):
    part: str
    kind: str
    """A kind of work, a collective such as "all-gather over fsdp", "data" or "host"."""
    rank: int
    """Where several go on at once, the time belongs to those of the lowest rank."""


WORKING, SENDING = 0, 1
DATA, IDLE = Activity("data", "data", 2), Activity("idle", "host", 3)


class Span(NamedTuple):
    start: float
    """In seconds."""
    end: float
    activity: Activity


class Kernels:
    """What each instruction of the compiled step is for."""

    def __init__(self, module: Module, wiring: Wiring):
        self.activities: dict[str, Activity | None] = {}
        for computation in module.computations.values():
            for name, instruction in computation.items():
                if instruction.opcode in CONTROL:  # A CPU's trace has these, around their kernels.
                    self.activities[name] = None
                    continue
                part, site = module.part_of(instruction), Site(instruction, computation, 1, None)
                if sends := next(module.within(site, communicates), None):
                    collective = wiring.read(module, sends)
                    kind = f"{collective.op} over {', '.join(collective.axes) or 'one device'}"
                    self.activities[name] = Activity(part, kind, SENDING)
                elif instruction.opcode.endswith("-done"):
                    self.activities[name] = self.activities.get(instruction.operands[0])
                else:
                    self.activities[name] = Activity(part, module.kind_of(instruction), WORKING)
        self.module_name = module.name


def read_devices(serialized: bytes, kernels: Kernels) -> list[list[Span]]:
    """For each device that ran the step: its kernels and collectives, and its host's waits for data."""
    from jax.profiler import ProfileData

    waits, events = [], defaultdict(list)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # JAX's, of its own types.
        planes = list(ProfileData.from_serialized_xspace(serialized).planes)
        on_gpus = any(plane.name.startswith("/device:GPU") for plane in planes)
        for plane in planes:
            for event in (event for line in plane.lines for event in line.events):
                times = (event.start_ns / 1e9, event.end_ns / 1e9)
                if event.name == "waiting for data":
                    waits.append(Span(*times, DATA))
                elif plane.name.startswith("/device:GPU") == on_gpus and "hlo_op" in (
                    stats := dict(event.stats)
                ):
                    events[plane.name, stats.get("device_ordinal")].append((times, event.name, stats))
    devices = [list(_spans(events[device], kernels)) for device in sorted(events, key=str)]
    return [spans + waits for spans in devices if any(span.activity.part != ELSEWHERE for span in spans)]


def _spans(events: list[tuple[Any, str, dict[str, Any]]], kernels: Kernels) -> Iterator[Span]:
    # Steps of other shapes have the same name. The one that was kept is the last that ran.
    named = [(times, stats) for times, _, stats in events if stats.get("hlo_module") == kernels.module_name]
    program = max(named, key=lambda event: event[0])[1].get("program_id") if named else None
    for times, name, stats in events:
        sends = _COLLECTIVE.match(stats["hlo_op"]) or name.startswith("nccl")
        if stats.get("hlo_module") != kernels.module_name or stats.get("program_id") != program:
            kind = "other programs' collectives" if sends else "memory"
            activity: Activity | None = Activity(ELSEWHERE, kind, SENDING if sends else WORKING)
        elif stats["hlo_op"] in kernels.activities:
            activity = kernels.activities[stats["hlo_op"]]
        else:  # What runs beside the other kernels may go by an inner name, which the step's text leaves out.
            kind = stats["hlo_op"].partition(".")[0] if sends else "memory"
            activity = Activity(part_of(stats.get("name", "")) or OTHER, kind, SENDING if sends else WORKING)
        if activity:
            yield Span(times[0], times[1], activity)


def seconds_by_activity(spans: list[Span]) -> dict[Activity, float]:
    """They add up to the time from the first span's start to the last one's end."""
    edges = [(span.start, 1, span.activity) for span in spans]
    edges += [(span.end, -1, span.activity) for span in spans]
    edges.sort(key=lambda edge: (edge[0], -edge[1]))
    going, totals, before = Counter({IDLE: 1}), defaultdict[Activity, float](float), edges[0][0]
    for now, change, activity in edges:
        first = min(other.rank for other in going)
        sharing = [other for other in going if other.rank == first]
        for other in sharing:
            totals[other] += (now - before) / len(sharing)
        going[activity] += change
        if not going[activity]:
            del going[activity]
        before = now
    return {activity: seconds for activity, seconds in totals.items() if seconds}
