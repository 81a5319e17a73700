"""Opens a run for training. Whatever can refuse the config comes before the first write or compilation."""

import itertools
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax

from treadle.data.corpus import Corpus
from treadle.parallel.cluster import group
from treadle.parallel.cluster.start import start
from treadle.parallel.cluster.watchdog import Watchdog
from treadle.parallel.compiled.audit import memory_advice, record_audit
from treadle.parallel.fabric.doctor import capture_log, report_transport
from treadle.research.config.declared import DeclaredObjective
from treadle.research.config.run import Config, stored_form
from treadle.research.huggingface import side_files
from treadle.research.inference.language_model import LanguageModel
from treadle.research.inference.origin import Origin, fingerprints, read_starting
from treadle.research.loop import identity, preflight, probe, report, resume
from treadle.research.loop.experiment import resolve
from treadle.research.loop.growing import Course
from treadle.research.loop.supply import Supply, supply_for
from treadle.research.model.weights import Weights
from treadle.research.runs.checkpoints import Checkpoints
from treadle.research.runs.folder import RunFolder, check_can_save, writing
from treadle.research.runs.goodput import Timesheet
from treadle.research.runs.metrics import MetricsWriter
from treadle.research.runs.source import Run
from treadle.research.training.layout import fit_layout
from treadle.research.training.program import Program, State
from treadle.research.training.shrinking import for_hosts_left
from treadle.storage import Location
from treadle.terminal import say


@dataclass(frozen=True)
class Attempt:
    """One job's hold on a run."""

    run: Location
    folder: Path
    """RUN/attempts/N."""
    hosts: list[str]
    """Of each rank."""
    course: Course
    config: Config
    """Of the whole run."""
    steps: range
    """The steps that are done before each update that `corpus` and `program` serve, between two growths."""
    corpus: Corpus
    program: Program
    checkpoints: Checkpoints
    metrics: MetricsWriter
    supply: Supply
    watchdog: Watchdog
    timesheet: Timesheet
    identity: dict[str, Any]

    def is_newly_grown(self, step: int) -> bool:
        """Whether the state at `step` has grown since the checkpoint of that step."""
        return step == self.steps.start > 0

    def language_model(self, weights: Callable[[], Weights], **options: Any) -> LanguageModel:
        """It reads `weights()` at each call, where they lie."""
        name = str(self.run)
        source = partial(Run, name, self.run)
        return LanguageModel(
            name, self.program, self.corpus.tokenizer, weights, source, hosts=self.hosts, **options
        )

    def record_step(self, compiled: jax.stages.Compiled) -> None:
        """Keeps an account of the compiled step's memory and collectives."""
        if group.rank() == 0:
            hosts = self.hosts if self.program.platform == "gpu" else None
            with writing(self.folder):
                record_audit(compiled, self.program.mesh, self.folder, hosts)

    def check_network(self, state: State) -> None:
        """Says what NCCL used to compute `state`, the first step's result."""
        if _uses_nccl():
            jax.block_until_ready(state)
            required, one_host = self.program.config.cluster.require_gdr, len(set(self.hosts)) == 1
            report_transport(self.folder, group.rank(), group.gather, required, one_host=one_host)


def open_run(
    asked: Config,
    folder: RunFolder,
    resources: ExitStack,
    *,
    extend: bool,
    accept: bool,
    base: str | None,
    grow: bool = True,
) -> tuple[Attempt, int, State]:
    """A new attempt, with the step and the state to go on from. Closing `resources` ends it.

    If the run grows after that step, the state has grown. Without `grow`, the attempt ends there instead.
    """
    timesheet = Timesheet()
    with timesheet.doing("starting"):
        start(asked.cluster, deterministic=asked.deterministic)
        group.agree({"config": asked.to_dict(), "extend": extend})
        experiment = resolve(asked, folder.path, base)
        asked, origin = for_hosts_left(experiment.config, jax.device_count()), experiment.origin
        fit_layout(asked, jax.device_count(), "cpu")  # A bad mesh is refused before data is read.
        hosts = group.gather(socket.gethostname())
        folder.claim()
        resources.callback(folder.release)
        resources.callback(timesheet.close)
    with timesheet.doing("starting"), Watchdog(asked.cluster) as watchdog:
        check_can_save(folder.path)
        experiment = replace(experiment, config=resume.with_stored_choices(asked, folder, extend=extend))
        with watchdog.patient("preparing text"):
            if len(set(hosts)) > 1:
                group.once(lambda: preflight.refuse_unprepared_for(experiment))
            course = Course(experiment, folder.path)
            experiment, corpus = course.experiment, course.experiment.corpus
        program = experiment.program(jax.devices(), hosts)
        config = program.config
        checkpoint = origin.source.step if origin and experiment.known_rows is None else None
        group.agree({"data": corpus.identity, "config": config.to_dict(), "init_from's step": checkpoint})
        earlier_steps = group.once(
            lambda: resume.check_same_experiment(folder, config, *course.identities, extend=extend)
        )
        with watchdog.patient("loading"):
            facts = group.once(lambda: resume.identity_from_now(folder, config, accept=accept, base=base))
        is_edited = group.once(lambda: _tell_of_identity(folder, facts))
        supply = supply_for(program, corpus)
        report.announce(program, course.epochs(), hosts)

        saving = config.checkpoint
        if config.rewind and config.rewind.before:  # An interim checkpoint could be too new to go back to.
            saving = replace(saving, interim=False)
        checkpoints = Checkpoints(folder.path, saving, program.network.fixed)
        resources.callback(checkpoints.close)
        advice = memory_advice(folder.path / "config.json", program.microbatches)
        with timesheet.doing("loading"), watchdog.patient("loading"), advice:
            if _uses_nccl():  # NCCL reads its settings at the first collective.
                capture_log(folder.reserve(), group.rank())
            restored = checkpoints.restore(lambda step: program.saved_state(step) | supply.state)
            first = None if restored else course.program(program, 0)
            weights = origin.weights(first.network, first.key(0)) if origin and first else None
            experiment.read_frozen(program)
            if restored:
                read_starting(program, folder.path)
                step, state = restored
                restored = None  # It would keep the old state on the devices.
                grows = grow and step in config.growths
                if grows:
                    state = state | course.grow(program, state, step)
                done = step if grows else max(step - 1, 0)
                current = course.program(program, done)
                if is_edited or grows:
                    probe.refuse_leaks(current, state["weights"], course.corpus(done))
            elif origin:
                start_facts = group.once(lambda: identity.start_of(origin.source))
                facts["start"] = start_facts | {"rows": experiment.rows_used}
                if experiment.rows_used:
                    say(f"The data goes on after the {experiment.rows_used:,} rows that it has trained on.")
            attempt_folder = _begin(folder, asked, program, course, origin, facts)
            if group.rank() == 0:
                timesheet.keep_in(attempt_folder, 0 if first else step)
            if origin and first and group.rank() == 0:
                with writing(folder.path):
                    side_files.keep(origin.source, folder.path)
            if first:
                step, done, current = 0, 0, first
                current.frozen = program.frozen
                state = current.initialize(weights)
                probe.refuse_leaks(current, state["weights"], course.corpus(done))
            if program.starting:
                checkpoints.base = current.frozen[program.starting[0]]
        metrics = MetricsWriter(folder.path, step)
        resources.callback(metrics.close)
    if 0 < step < config.steps:
        report.tell(f"Resuming from step {step:,}.")
        if earlier_steps < config.steps:
            report.announce_extension(experiment.config, step, earlier_steps)
    watchdog = Watchdog(config.cluster)
    if current is not program:
        corpus = course.corpus(done)
        supply = supply_for(current, corpus)
    supply.open(state, folder.path, metrics, watchdog)
    edges = [0, *config.growths, config.steps]
    steps = next(range(*pair) for pair in itertools.pairwise(edges) if done < pair[1])
    parts = (hosts, course, config, steps, corpus, current, checkpoints, metrics, supply, watchdog)
    return Attempt(folder.path, attempt_folder, *parts, timesheet, facts), step, state


def _tell_of_identity(folder: RunFolder, facts: dict[str, Any]) -> bool:
    """Says what the run goes on with, or cannot know. Returns whether there is a change to record."""
    stored = folder.stored_facts() or {}
    if identity.UNKNOWN in facts.keys() - stored.keys():
        say(f"{folder.path} did not record its code or its starting weights, so a change so far is unknown.")
    new = facts.get("changes", [])[len(stored.get("changes", ())) :]
    for change in new:
        say(f"After step {change['step']:,}, the run goes on with a change to {', '.join(change['what'])}.")
    return bool(new)


def _begin(
    folder: RunFolder,
    asked: Config,
    program: Program,
    course: Course,
    origin: Origin | None,
    facts: dict[str, Any],
) -> Path:
    *earlier, data = course.identities
    sides = DeclaredObjective(program.config.objective).sides  # The logged `tokens` count one side.
    facts = facts | {
        "data": data,
        "parameters": program.network.parameters,
        "flops_per_token": sides * program.flops_per_token,
    }
    if earlier:
        facts[resume.EARLIER_DATA] = earlier
    if growths := program.config.growths:
        facts["flops_until"] = {
            str(last): sides * course.program(program, last - 1).flops_per_token for last in growths
        }
    # What is trained on fixed weights fits only the family that they came in.
    if origin and program.network.fixed:
        facts["base_model_type"] = origin.source.model_type
    if frozen := fingerprints(program):
        group.once(lambda: resume.check_same_frozen(folder, frozen))
        facts["frozen"] = frozen
    attempt = folder.begin(stored_form(asked, program.config), facts)
    if group.rank() == 0:
        with writing(folder.path):
            course.save_tokenizers(folder.path)
    return attempt


def _uses_nccl() -> bool:
    return jax.default_backend() == "gpu" and jax.device_count() > 1
