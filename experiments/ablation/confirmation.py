"""What a search's confirmation trains: its leaders and its baseline, on seeds that it did not see."""

from treadle.errors import InputError
from treadle.experiments.ablation.comparison import compare
from treadle.experiments.ablation.folder import UNFINISHED, SweepFolder
from treadle.research.config.run import Config, unstored


def finalists(search: SweepFolder, leaders: int, seeds: int) -> dict[str, Config]:
    """The configs of the baseline, and of so many `leaders` among the other variants."""
    if not search.exists():
        raise InputError(f"{search.path} holds no sweep to confirm. Give the --out folder of one.")
    if leaders < 1 or seeds < 2:
        raise InputError("A confirmation needs 1 leader or more, and 2 seeds or more to see the noise.")
    if unfinished := sum(trial.status in UNFINISHED for trial in search.trials()):
        raise InputError(
            f"{search.path} has {unfinished} unfinished trial(s), so its leaders may change. Repeat the "
            "sweep to finish them."
        )
    comparison, stored = compare(search.path), search.configs()
    ranked = [variant.name for variant in comparison.ranked() if variant.rank and variant.name in stored]
    others = [name for name in ranked if name != comparison.baseline]
    if not others:
        raise InputError(f"{search.path} has no finished variant beside its baseline, so nothing to confirm.")
    return {name: unstored(stored[name]) for name in (comparison.baseline, *others[:leaders])}


def fresh_seeds(search: SweepFolder, count: int) -> list[int]:
    """They count from 1,000, so that they stay fresh if the search gets more seeds of its own."""
    used = {trial.seed for trial in search.trials()}
    return [seed for seed in range(1000, 1000 + count + len(used)) if seed not in used][:count]
