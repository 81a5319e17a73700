"""`treadle.sweep` and `treadle.confirm`: each checks its variants, registers them, and trains them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax

from treadle.data.corpus import Corpus
from treadle.errors import InputError
from treadle.experiments.ablation.bases import Bases
from treadle.experiments.ablation.branches import Branches, describe, kept_trunk
from treadle.experiments.ablation.comparison import Comparison, compare
from treadle.experiments.ablation.confirmation import finalists, fresh_seeds
from treadle.experiments.ablation.folder import CONFIRMATION, Goal, SweepFolder, Trial, goal_of
from treadle.experiments.ablation.pruning import check_no_sizes, check_prunable, check_same_validation
from treadle.experiments.ablation.taking import Signals, Worker, tell_of_earlier
from treadle.experiments.ablation.variants import Changes, expand
from treadle.keys import FREE, marked
from treadle.parallel.cluster import group
from treadle.parallel.cluster.start import start
from treadle.research.config.run import Config
from treadle.research.evaluation.suite import open_tasks
from treadle.research.loop import identity
from treadle.research.loop.callback import Callback
from treadle.research.loop.corpus import whole_data
from treadle.research.loop.experiment import Experiment, resolve
from treadle.research.loop.growing import Course
from treadle.research.loop.sinks import standard_callbacks
from treadle.research.loop.trunk import Trunk, check_changes, check_same_data
from treadle.research.model.config import vision_of
from treadle.research.objectives.config import source_of
from treadle.research.runs.folder import RunFolder
from treadle.research.training.layout import fit_layout
from treadle.storage import locate
from treadle.terminal import say

if TYPE_CHECKING:
    import pandas


class Trials(list[Trial]):
    """What `sweep` returns."""

    def to_pandas(self) -> "pandas.DataFrame":
        """As `Comparison.to_pandas`."""
        return compare(self).to_pandas()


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
    prune: bool = False,
    metric: str | None = None,
    higher_is_better: bool = False,
    _waits: bool = False,
) -> Trials:
    """Trains each variant of `config` with each seed in the folder `out`, and returns the trials.

    `grid` gives each dotted key a list of values. With `samples`, that many points are drawn instead, and a
    key may have a range: "0..0.2" or "log:1e-4..1e-2". `variants` names sets of changes, and `ladder` lists
    model widths. `seeds` counts up from `config.seed`, or lists them. `changes` apply to all variants.

    If `config` is the path of a checkpoint or a run, each trial is a branch of it, and its seed orders the
    data still to come. `cooldowns` then lists lengths in steps, each of which ends in a decay.

    With `prune`, the worse half of the variants stops at each of four rungs, by `metric` after a short
    cooldown. A callback may end a trial too, by raising `treadle.Pruned`.

    Only what is missing runs, and other processes may work on the same folder. A trial that diverges or
    crashes is recorded as such; `retry` runs those again.
    """
    folder, callbacks = SweepFolder(out), list(callbacks)
    design: dict[str, Any] = {"variants": variants, "samples": samples, "ladder": ladder, "seeds": seeds}
    branches = None
    if prune:
        check_no_sizes(ladder, cooldowns)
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
    goal = goal_of(folder, configs, metric, higher_is_better, prune)
    if prune:
        check_prunable(configs, {name: trunk.step for name, trunk in trunks.items()}, goal.metric)
    plan = _Plan(folder, configs, seeds, trunks, Bases(folder.path), goal, branches)
    return _train(plan, callbacks, retry=retry, waits=prune or _waits)


def confirm(
    out: str | os.PathLike[str],
    leaders: int = 3,
    *,
    seeds: int = 3,
    callbacks: Iterable[Callback] = (),
    retry: bool = False,
) -> Comparison:
    """Trains the `leaders` of the sweep in `out`, and its baseline, on fresh seeds, and compares those runs.

    The best of many variants owes part of its lead to its seeds. It owes none of it to these.
    """
    search = SweepFolder(out)
    configs = finalists(search, leaders, seeds)
    start(next(iter(configs.values())).cluster, deterministic=any(x.deterministic for x in configs.values()))
    group.agree({"leaders": list(configs)})
    facts = search.facts()
    trunks = {name: trunk for name in configs if (trunk := kept_trunk(search.path, facts[name].get("trunk")))}
    for name, trunk in trunks.items():  # The index stores no seed, and a branch's past has its trunk's.
        configs[name] = configs[name].override({"seed": trunk.config.at(trunk.step).seed})
    plan = _Plan(
        SweepFolder(search.path / CONFIRMATION),
        configs,
        fresh_seeds(search, seeds),
        trunks,
        Bases(search.path),
        replace(search.goal() or Goal(), prune=False),
    )
    plan.folder.check_usable()
    _train(plan, list(callbacks), retry=retry, waits=True)
    return compare(search.confirming_trials(), baseline=next(iter(configs)))


@dataclass(frozen=True)
class _Plan:
    folder: SweepFolder
    configs: dict[str, Config]
    seeds: list[int]
    trunks: dict[str, Trunk]
    bases: Bases
    goal: Goal
    branches: Branches | None = None


def _train(plan: _Plan, callbacks: list[Callback], *, retry: bool, waits: bool) -> Trials:
    folder, configs, branches, bases, goal = plan.folder, plan.configs, plan.branches, plan.bases, plan.goal
    first = branches.base if branches else next(iter(configs.values()))
    start(first.cluster, deterministic=any(variant.deterministic for variant in configs.values()))
    with Signals() as signals:
        facts, identities = _examine(configs, plan.trunks, bases, folder.models())
        if goal.prune:
            check_same_validation(facts, goal.metric)
        if branches:
            group.once(lambda: branches.check(configs.values()))
        elif not plan.trunks:
            group.once(lambda: bases.check(configs.values()))

        def keep() -> None:
            if branches:
                branches.keep(configs.values())
            elif not plan.trunks:
                bases.keep(configs, identities)

        group.once(lambda: folder.register(configs, facts, plan.seeds, keep, identities, goal))
        if retry:
            group.once(lambda: folder.forget_failures(() if goal.prune else configs))
        places = group.once(
            lambda: [(trial.variant, trial.seed, str(trial.path)) for trial in folder.trials()]
        )
        paths = {(name, seed): locate(path) for name, seed, path in places}
        trials = [Trial(name, seed, paths[name, seed]) for name in configs for seed in plan.seeds]
        missing = group.once(lambda: tell_of_earlier(trials, goal))
        size = f"{len(configs)} variant(s) × {len(plan.seeds)} seed(s)"
        say(f"{size} in {folder.path}: {missing} trial(s) to run.")
        Worker(configs, plan.trunks, bases, callbacks, goal, signals, waits).run(trials)
    return Trials(trials)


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
                facts[name]["trunk"] = describe(trunk)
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
