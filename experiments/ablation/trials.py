"""Runs the trials of a sweep that no other worker has."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from treadle.data.corpus import Corpus
from treadle.errors import Diverged, InputError, Lost, Preempted, TreadleError
from treadle.experiments.ablation.bases import Bases
from treadle.experiments.ablation.branches import Branches
from treadle.experiments.ablation.folder import FAILURES, SweepFolder, Trial
from treadle.experiments.ablation.variants import Changes, expand
from treadle.experiments.ablation.workers import WORKER
from treadle.keys import FREE, marked
from treadle.parallel.cluster import group
from treadle.parallel.cluster.start import start
from treadle.research.config.run import Config
from treadle.research.evaluation.suite import open_tasks
from treadle.research.loop import identity, report
from treadle.research.loop.callback import Callback
from treadle.research.loop.changes import continued
from treadle.research.loop.corpus import whole_data
from treadle.research.loop.experiment import Experiment, resolve
from treadle.research.loop.growing import Course
from treadle.research.loop.sinks import standard_callbacks
from treadle.research.loop.trainer import Trainer
from treadle.research.loop.trunk import Trunk, check_changes, check_same_data, forked
from treadle.research.model.config import vision_of
from treadle.research.objectives.config import source_of
from treadle.research.runs.folder import RunFolder
from treadle.research.training.layout import fit_layout
from treadle.storage import locate
from treadle.terminal import say, warn


def sweep(
    config: Config | str | os.PathLike[str],
    grid: Changes | None = None,
    *,
    out: str | os.PathLike[str],
    seeds: int | Iterable[int] = 3,
    variants: Mapping[str, Changes | Config] | None = None,
    samples: int | None = None,
    ladder: Iterable[int] | None = None,
    callbacks: Iterable[Callback] = (),
    retry: bool = False,
    changes: Changes | None = None,
    cooldowns: Iterable[int] | None = None,
) -> list[Trial]:
    """Trains each variant of `config` with each seed in the folder `out`, and returns the trials.

    `grid` gives each dotted key a list of values. With `samples`, that many points are drawn instead, and a
    key may have a range: "0..0.2" or "log:1e-4..1e-2". `variants` names sets of changes, and `ladder` lists
    model widths. `seeds` counts up from `config.seed`, or lists them. `changes` apply to all variants.

    If `config` is the path of a checkpoint or a run, each trial is a branch of it, and its seed orders the
    data still to come. `cooldowns` then lists lengths in steps, each of which ends in a decay.

    Only what is missing runs, and other processes may work on the same folder. A trial that diverges or
    crashes is recorded as such; `retry` runs those again.
    """
    folder, callbacks = SweepFolder(out), list(callbacks)
    design: dict[str, Any] = {"variants": variants, "samples": samples, "ladder": ladder, "seeds": seeds}
    branches = None
    if isinstance(config, str | os.PathLike):
        branches = Branches(config, changes or {}, cooldowns, folder.path)
        configs, seeds = branches.expand(grid, **design)
    elif cooldowns is not None:
        raise InputError("Cooldowns are branches. Give the path of a run in place of the config.")
    else:
        config = folder.as_begun(config) if isinstance(config, Config) else config
        design["variants"] = {
            name: folder.as_begun(variant) if isinstance(variant, Config) else variant
            for name, variant in (variants or {}).items()
        }
        configs, seeds = expand(config.override(changes) if changes else config, grid, **design)
    trunks = {name: branches.trunk(variant) for name, variant in configs.items()} if branches else {}
    folder.check_usable()
    configs = folder.as_accepted(configs)
    for name in sorted(trunks.keys() - folder.configs().keys()):
        check_changes(trunks[name], configs[name])
    first = branches.base if branches else next(iter(configs.values()))
    start(first.cluster, deterministic=any(variant.deterministic for variant in configs.values()))
    with _stopping_on_sigterm():
        bases = Bases(folder.path)
        facts, identities = _examine(configs, trunks, bases, folder.models())
        if branches:
            group.once(lambda: branches.check(configs.values()))
            keep = partial(branches.keep, configs.values())
        else:
            group.once(lambda: bases.check(configs.values()))
            keep = partial(bases.keep, configs, identities)
        group.once(lambda: folder.register(configs, facts, seeds, keep, identities))
        if retry:
            group.once(folder.forget_failures)
        places = group.once(
            lambda: [(trial.variant, trial.seed, str(trial.path)) for trial in folder.trials()]
        )
        paths = {(name, seed): locate(path) for name, seed, path in places}
        trials = [Trial(name, seed, paths[name, seed]) for name in configs for seed in seeds]
        order = group.once(lambda: _missing(trials))
        say(f"{len(configs)} variant(s) × {len(seeds)} seed(s) in {out}: {len(order)} trial(s) to run.")
        # If a fellow worker takes one of these and dies, it is left for their parent to record.
        untouched = {index for index in order if WORKER in os.environ and trials[index].status == "waiting"}
        for index in order:
            statuses = ("waiting",) if index in untouched else ("waiting", "started")
            with _claimed(trials[index], statuses) as ours:
                if ours:
                    name = trials[index].variant
                    _run(trials[index], configs[name], trunks.get(name), bases.kept(configs[name]), callbacks)
    return trials


def _examine(
    configs: dict[str, Config], trunks: dict[str, Trunk], bases: Bases, known: list[dict[str, Any]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Refuses now whatever a trial would refuse later. Returns each variant's data hashes and identity.

    `known` has the trained models whose fingerprints the sweep has stored.
    """
    corpora: dict[str, Corpus] = {}
    facts, identities = {}, {}
    for name, config in configs.items():
        try:
            standard_callbacks(config)
            trunk = trunks.get(name)
            experiment = resolve(config, trunk.source if trunk else None, bases.kept(config))
            config = experiment.config
            fit_layout(config, jax.device_count(), jax.default_backend())
            key = repr(
                (whole_data(config), config.seq_len, source_of(config.objective), vision_of(config.model))
            )
            if key in corpora and not config.growths:
                experiment = replace(experiment, opened=corpora[key])
            course = Course(experiment, trunk.source if trunk else None)
            experiment = course.experiment
            corpus = corpora[key] = experiment.corpus
            facts[name] = {f"data.{part}": content for part, content in corpus.identity.items()}
            if trunk:
                check_same_data(trunk, config, course.identities)
                facts[name]["trunk"] = f"step {trunk.step} of {trunk.path}"
            frozen = experiment.frozen
            # A resume lets these move, but trials still to come must not get other ones.
            moving = frozen.keys() & marked(type(config.objective), FREE) if frozen else ()
            facts[name] |= {f"objective.{role}": frozen[role].name for role in moving}
            identities[name] = group.once(partial(_identify, experiment, trunk, known))
            known = [*known, *identities[name]["models"].values()]
            _build(experiment)
        except InputError as error:
            raise InputError(f"In variant {name}: {error}") from None
    for tasks in filter(None, dict.fromkeys(config.eval.tasks for config in configs.values())):
        open_tasks(tasks)
    return facts, identities


def _identify(experiment: Experiment, trunk: Trunk | None, known: list[dict[str, Any]]) -> dict[str, Any]:
    parts = identity.own_parts(experiment.config)
    if trunk and (edits := identity.edits(RunFolder(trunk.source).stored_facts() or {}, parts)):
        raise InputError(
            f"Since {trunk.path} reached step {trunk.step:,}, this has changed: {', '.join(edits)}. Undo "
            "that, or sweep from a run that `treadle branch --accept-changes` has made of it."
        )
    models = {f"objective.{role}": source for role, source in experiment.frozen.items()}
    if experiment.origin and not trunk:
        models["init_from"] = experiment.origin.source
    return parts | {"models": {key: identity.start_of(source, known) for key, source in models.items()}}


def _build(experiment: Experiment) -> None:
    try:
        experiment.program(jax.devices())
    except InputError:
        raise
    except Exception:  # The user's own code failed. Its trials will fail in the same way, and record that.
        return


def _missing(trials: list[Trial]) -> list[int]:
    """Seed by seed, so that a sweep can be compared before it is whole."""
    statuses = [trial.status for trial in trials]
    if failed := sum(status in FAILURES for status in statuses):
        say(f"{failed} trial(s) failed earlier. To run them again, add --retry (in Python, retry=True).")
    order = [index for index, status in enumerate(statuses) if status in ("waiting", "started")]
    order.sort(key=lambda index: trials[index].seed)
    # The tasks of a Slurm array start at different trials, so that they do not all ask for one lock.
    task = os.environ.get("SLURM_ARRAY_TASK_ID", "")
    first = int(task) % len(order) if task.isdecimal() and order else 0
    # One that was started goes last: another worker has it, or it took its whole process down.
    return sorted(order[first:] + order[:first], key=lambda index: statuses[index] == "started")


@contextlib.contextmanager
def _claimed(trial: Trial, statuses: tuple[str, ...]) -> Iterator[bool]:
    with contextlib.ExitStack() as held:

        def take() -> bool:
            if trial.status in statuses and (lock := trial.claim()):
                held.callback(lock.release)
                return trial.status in statuses
            return False

        yield group.once(take)


def _run(
    trial: Trial, config: Config, trunk: Trunk | None, base: str | None, callbacks: list[Callback]
) -> None:
    def record(status: str, error: str | None = None) -> None:
        if group.rank() == 0:
            trial.record(status, error)

    record("started")
    label = report.TRIAL.set(str(trial))
    try:
        seed = {"seed": trial.seed}
        config = continued(config, trunk.step, seed) if trunk else config.override(seed)
        with forked(trunk, config, trial.path) if trunk else contextlib.nullcontext():
            trainer = Trainer(config, trial.path, callbacks=callbacks, _base=base)
        with trainer:
            trainer.train()
    except Diverged as error:
        record("diverged", str(error))
        warn(f"{trial}: {error}")
    except Lost:  # The trial is another worker's now, and so is its status.
        raise
    except (Preempted, KeyboardInterrupt, InputError):  # None of these says anything about the variant.
        record("waiting")
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, TreadleError) else f"{type(error).__name__}: {error}"
        record("crashed", f"{cause}\n\n{traceback.format_exc()}")
        if group.size() > 1:  # The other ranks may be waiting in a collective, so the job must end.
            raise
        traceback.print_exc()  # The sweep stores neither its message nor its lines of code.
        warn(f"{trial} crashed: {cause.splitlines()[0]}")
    else:
        record("done")
        if group.rank() == 0:
            name = "eval_loss" if trial.metrics["eval_loss"] else "loss"
            say(f"{trial}: {name} {[*trial.metrics[name].values()][-1] or 0:.4f}")
    finally:
        report.TRIAL.reset(label)


@contextlib.contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """Between one trial's training and the next there is nothing to save, so the sweep just stops."""

    def stop(*_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm and the parent process may each send one.
        raise _Stop

    if group.size() > 1 or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    except _Stop:
        raise Preempted("Stopped by a signal. Repeat the sweep to go on.") from None
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)


class _Stop(KeyboardInterrupt):
    """It passes through any `except Exception` that the signal lands in."""
