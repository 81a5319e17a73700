"""`treadle.profile`: where the time of a run's traced steps went, beside the plan for the same step."""

import gzip
import os
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from treadle.errors import InputError
from treadle.experiments.plan import trace
from treadle.experiments.plan.rates import Estimate
from treadle.experiments.plan.replay import replay
from treadle.experiments.plan.sections import KINDS, Section, Sectioned, in_seconds, time_table
from treadle.parallel.compiled.clusters import cluster_with
from treadle.parallel.compiled.collectives import Wiring
from treadle.parallel.compiled.hlo import Module
from treadle.storage import Location, locate, read_json

if TYPE_CHECKING:
    from treadle.research.display.figures import Figure

MOST_DRAWN = 8  # Ranks.
NOTICEABLE = 1.02  # A rank that is less slow than this, against the median, is not called slow.


@dataclass(frozen=True, repr=False)
class Profile(Sectioned):
    """Times are in seconds a step, and are means over the devices."""

    device: str
    steps: tuple[int, int]
    """The first and the last that were traced."""
    seconds: dict[str, dict[str, float]]
    """By part, and then by kind of work or by what was waited for."""
    own_seconds: list[float]
    """For each rank, the time in which its slowest device was not waiting in a collective."""
    plan: Estimate | None
    """For a GPU that `plan` knows."""
    drawn: dict[int, list[trace.Span]]
    """The slowest device of the first few ranks, and of the slowest."""

    @property
    def step_seconds(self) -> float:
        return sum(sum(kinds.values()) for kinds in self.seconds.values())

    @property
    def parts(self) -> dict[str, float]:
        """Each part's share of the time."""
        return {name: sum(kinds.values()) / self.step_seconds for name, kinds in self.seconds.items()}

    @property
    def waits(self) -> dict[str, float]:
        """Longest first: for each collective, for "data", and for the "host"."""
        waits: dict[str, float] = defaultdict(float)
        for kinds in self.seconds.values():
            for kind in kinds.keys() - KINDS:
                waits[kind] += kinds[kind]
        return dict(sorted(waits.items(), key=lambda wait: -wait[1]))

    @property
    def slowest_rank(self) -> int:
        """The one that the others wait for."""
        return self.own_seconds.index(max(self.own_seconds))

    def to_dict(self) -> dict[str, Any]:
        """What `treadle profile --json` prints."""
        names = (
            "device",
            "steps",
            "step_seconds",
            "parts",
            "seconds",
            "waits",
            "own_seconds",
            "slowest_rank",
        )
        planned = self.plan and {"step_seconds": self.plan.seconds, "seconds": self.plan.parts}
        return {name: getattr(self, name) for name in names} | {"plan": planned}

    @property
    def sections(self) -> list[Section]:
        first, last = self.steps
        title = f"Steps {first:,} to {last:,} took {in_seconds(self.step_seconds)} each, on {self.device}"
        lines = (
            []
            if self.plan
            else ["There is no plan to set beside this, since `plan` does not know the device."]
        )
        sections = [Section(title, time_table(self.seconds, self.plan.parts if self.plan else None), lines)]
        if waits := self.waits:
            rows = [
                [name, in_seconds(seconds), f"{seconds / self.step_seconds:.1%}"]
                for name, seconds in waits.items()
            ]
            sections.append(Section("What the devices waited for", [["for", "time", "share"], *rows]))
        if len(self.own_seconds) > 1:
            slowest, usual = max(self.own_seconds), statistics.median_low(self.own_seconds)
            verdict = (
                f"Rank {self.slowest_rank} is the slowest"
                if slowest > NOTICEABLE * usual
                else "The slowest rank keeps up"
            )
            line = f"Its own work takes {in_seconds(slowest)}, and the median rank's {in_seconds(usual)}."
            sections.append(Section(verdict, lines=[line]))
        return sections

    def plot(self) -> "Figure":
        """A time line for each rank: its kernels by part, over its collectives and its waits for data."""
        from matplotlib.patches import Patch

        from treadle.research.display.figures import Figure, plain_label

        working = [name for name in sorted(self.seconds) if name not in (trace.DATA.part, trace.IDLE.part)]
        colours = {name: f"C{number}" for number, name in enumerate(working)}
        colours |= {"collectives": "black", "waiting for data": "gold"}
        figure = Figure(11, 1.6 + 0.6 * len(self.drawn))
        axes, used = figure.subplots(), set()
        for row, spans in enumerate(self.drawn.values()):
            origin, bars = min(span.start for span in spans), defaultdict(list)
            for start, end, activity in spans:
                name = (activity.part, "collectives", "waiting for data")[activity.rank]
                bars[name, activity.rank].append((1e3 * (start - origin), 1e3 * (end - start)))
            for (name, lane), stretches in bars.items():
                top, height = ((-0.4, 0.45), (0.08, 0.15), (0.26, 0.15))[lane]
                axes.broken_barh(stretches, (row + top, height), color=colours.get(name, "grey"), linewidth=0)
                used.add(name)
        axes.set_yticks(range(len(self.drawn)), [f"rank {rank}" for rank in self.drawn])
        axes.set(
            xlabel="ms", ylim=(len(self.drawn) - 0.5, -0.5), title="Steps {:,} to {:,}".format(*self.steps)
        )
        axes.margins(x=0)
        keys = [
            Patch(color=colour, label=plain_label(name)) for name, colour in colours.items() if name in used
        ]
        figure.legend(handles=keys, loc="outside lower center", ncols=6, frameon=False)
        return figure


def profile(run: str | os.PathLike[str]) -> Profile:
    """Reads the newest trace that the key `profile` made in a run."""
    folder = locate(run) / "profile"
    if not (folder / "step.json").is_file():
        raise InputError(
            f"{run} has no trace with its step. Train or resume a run there with profile=FIRST,LAST, "
            "such as profile=10,12."
        )
    about = read_json(folder / "step.json", newest_format=1)
    module = Module(gzip.decompress((folder / "step.hlo.gz").read_bytes()).decode())
    wiring, (first, last) = Wiring(**about["wiring"]), about["steps"]
    kernels = trace.Kernels(module, wiring)
    totals: dict[trace.Activity, float] = defaultdict(float)
    own_seconds: list[float] = []
    drawn = {}
    for rank in range(about["ranks"]):
        devices, own = _devices(folder / f"rank-{rank}", kernels), []
        for spent in map(trace.seconds_by_activity, devices):
            own.append(sum(seconds for activity, seconds in spent.items() if activity.rank != trace.SENDING))
            for activity, seconds in spent.items():
                totals[activity] += seconds / len(devices) / about["ranks"]
        own_seconds.append(max(own) / (last - first + 1))
        drawn[rank] = devices[own.index(max(own))]
        slowest = own_seconds.index(max(own_seconds))
        drawn = {kept: spans for kept, spans in drawn.items() if kept < MOST_DRAWN - 1 or kept == slowest}
    by_part: dict[str, dict[str, float]] = defaultdict(dict)
    for activity, seconds in sorted(totals.items()):
        by_part[activity.part][activity.kind] = seconds / (last - first + 1)
    cluster = cluster_with(about["device"])
    planned = replay(module, wiring, cluster) if cluster else None
    return Profile(about["device"], (first, last), dict(by_part), own_seconds, planned, drawn)


def _devices(folder: Location, kernels: trace.Kernels) -> list[list[trace.Span]]:
    # Each trace is in a folder that is named for its time.
    files: list[Any] = sorted(folder.glob("plugins/profile/*/*.xplane.pb"), key=str)
    try:
        devices = trace.read_devices(files[-1].read_bytes(), kernels) if files else []
    except RuntimeError:  # The file is not whole.
        devices = []
    if not devices:
        raise InputError(
            f"{folder} has no whole trace of the step's kernels. Trace it again, with profile=FIRST,LAST."
        )
    return devices
