"""Which variants differ from the baseline by more than the noise between seeds."""

import json
import math
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from treadle.errors import InputError, suggest
from treadle.experiments.ablation.findings import Effect, Findings, Variant, index_of
from treadle.experiments.ablation.items import TaskMetric
from treadle.experiments.ablation.results import RunResult, Source, VariantResults, is_seed, read_groups
from treadle.experiments.ablation.scaling import PowerLaw, fit_power_law
from treadle.research.config.sections import flatten
from treadle.research.display.table import DisplayTable, escape_markdown
from treadle.research.loop.changes import differences, under
from treadle.storage import Location, locate
from treadle.storage.outputs import Output
from treadle.terminal import count

HIGHER_IS_BETTER = ("tokens_per_second", "mfu", "accuracy", "margin", "reward")  # Held out too.
# For each objective, the keys that set the scale of its loss, and a metric that does not depend on them.
_SCALES = {
    "dpo": (("loss", "beta", "gamma"), "eval_accuracy"),
    "distill": (("on_policy",), "a task's score"),
    "grpo": (("rewards", "reward_weights"), "one reward, as eval_reward/NAME"),
}
_NO_VERDICT = "no verdict, as it also differs in "
SIZES = ("flops", "parameters", "tokens")
# How each format begins. A table is matched to its end, since people add their own text to one.
FORMATS = {
    ".html": Output("treadle compare", rb"<!doctype html>\n(<.*\n)*?<title>Treadle comparison</title>"),
    ".md": Output(
        "treadle compare",
        rb"\| variant \| seeds \|.*\n(\|.*\n)+\n\w+ is better\. .*\n"
        rb"(\n.* differs from .*\n)*(\nWarning: .*\n)*\Z",
    ),
    ".csv": Output("treadle compare", rb"name,seeds,mean,difference,low,high,verdict,more_seeds,note\r\n"),
}


class Comparison(Findings):
    """What `compare` found. It prints as a table, and a notebook shows its curves too."""

    def _repr_html_(self) -> str:
        from treadle.experiments.ablation.report import summary_html

        return summary_html(self)

    def plot(self, against: str = "steps") -> Any:
        """Mean curves, in bands that span the seeds, against steps, tokens, flops or seconds."""
        from treadle.experiments.ablation.report import draw_curves

        return draw_curves(self, against)

    def fit(self, against: str = "flops") -> PowerLaw:
        """A power law through the best variant of each size, in flops, parameters or tokens."""
        if against not in SIZES:
            raise InputError(f"Cannot fit against {against}. {suggest(against, SIZES)}")
        for variant in (variant for variant in self.variants if variant.note.startswith(_NO_VERDICT)):
            raise InputError(f"{variant.name} has {variant.note}. Train all sizes in one way, and fit again.")
        points = {}
        usable = [pair for pair in zip(self.variants, self.groups, strict=True) if pair[0].values]
        for variant, group in sorted(usable, key=lambda pair: -(pair[0].mean or 0)):
            size = group.runs[next(iter(variant.values))].size(against)
            if variant.verdict != "failed" and size > 0:
                points[size] = variant.values
        return fit_power_law(points, self.metric, against)

    def save(self, path: str | os.PathLike[str], *, fit: PowerLaw | None = None) -> None:
        """Writes a self-contained report (.html), which can show a `fit`, or the table (.md or .csv)."""
        path = locate(path)
        kind = format_of(path)
        if kind == ".html":
            from treadle.experiments.ablation.report import report_html

            text = report_html(self, fit)
        elif kind == ".md":
            notes = [self.caption, *self.differences, *(f"Warning: {warning}" for warning in self.warnings)]
            text = self.table().markdown() + "".join(f"\n{escape_markdown(note)}\n" for note in notes)
        else:
            columns = ("name", "seeds", "mean", "difference", "low", "high", "verdict", "more_seeds", "note")
            rows = [
                (
                    v.name,
                    len(v.values),
                    v.mean,
                    v.difference,
                    *(v.interval or (None, None)),
                    v.verdict,
                    v.more_seeds,
                    v.note,
                )
                for v in self.variants
            ]
            text = DisplayTable(columns, rows).csv()
        FORMATS[kind].write(path, text)


def format_of(path: Location) -> str:
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"Cannot tell the format of {path}. End its name with {', '.join(FORMATS)}.")
    return path.suffix.lower()


def compare(
    *runs: Source | Iterable[Source],
    metric: str = "eval_loss",
    baseline: str | None = None,
    higher_is_better: bool | None = None,
) -> Comparison:
    """Compares each variant's `metric` after the last step with the `baseline`'s, by default the first.

    `runs` are what `sweep` returned, or folders of sweeps and runs. Runs that differ only in seed are one
    variant. Lower is better, except for speeds, accuracies, margins, rewards and scores that should rise,
    or if `higher_is_better` says so. A task's scores, such as `eval_acc/piqa`, are paired by item too.
    """
    groups = read_groups(runs)
    _check_metric(groups, metric)
    task = TaskMetric(metric, [run for group in groups for run in group.runs.values()])
    rises = metric.partition("/")[0].removeprefix("eval_") in HIGHER_IS_BETTER or task.higher_is_better
    higher = rises if higher_is_better is None else higher_is_better
    first = 0 if baseline is None else index_of(baseline, [group.name for group in groups])
    outcomes = [_outcomes(group, metric) for group in groups]
    reference, reference_failures = outcomes[first]
    reference_config = _config(groups[first])

    variants = []
    for index, (group, (values, failures)) in enumerate(zip(groups, outcomes, strict=True)):
        config = _config(group)
        changed = differences(reference_config, config) if config and reference_config else {}
        changes = {key: now for key, (_, now) in changed.items() if _is_news(key, changed, config)}
        unlike = {} if index == first else groups[first].unlike(group)
        hidden = [what for what, is_hidden in unlike.items() if is_hidden]
        in_one_sweep = group.swept and groups[first].swept and group.home == groups[first].home
        if failures:  # Leaving its failed seeds out would flatter it.
            seed, how = next(iter(failures.items()))
            effect = Effect(note=f"{len(failures)} of {len(group.runs)} failed; seed {seed} {how}")
            verdict = "failed"
        elif index == first:
            effect, verdict = Effect(0.0, (0.0, 0.0)) if values else Effect(), "baseline"
        elif in_one_sweep and hidden and changes:  # Its name would get the credit for something else.
            effect, verdict = Effect(note=f"{_NO_VERDICT}{', '.join(hidden)}"), "inconclusive"
        else:
            seeds = sorted(reference.keys() & values.keys())
            pairs = [reference[seed] for seed in seeds], [values[seed] for seed in seeds]
            sides = [[variant.runs[seed] for seed in seeds] for variant in (groups[first], group)]
            effect = task.effect(sides, pairs, comparisons=len(groups) - 1)
            verdict = {0: "inconclusive", 1: "better", -1: "worse"}[effect.sign * (1 if higher else -1)]
        variants.append(
            Variant(
                group.name,
                statistics.fmean(values.values()) if values else None,
                effect.difference,
                effect.interval,
                verdict,
                effect.more_seeds,
                effect.note,
                values,
                changes,
                list(unlike),
            )
        )

    warnings = [*_unlike(groups, of_losses=not task), *task.warnings()]
    if metric.removeprefix("eval_") in ("loss", "margin", "reward"):
        warnings += _other_scales(groups)
    if missing := sum(len(group.runs) for group in groups) - sum(len(a) + len(b) for a, b in outcomes):
        warnings.append(f"{missing} run(s) have no final {metric} yet, and are left out.")
    if unknown := [x.name for x in groups if any(run.is_unidentified for run in x.runs.values())]:
        warnings.append(
            f"Runs of {', '.join(unknown[:5])} did not record their code or their starting weights, so a "
            "difference in those is unknown."
        )
    if reference_failures and groups[1:]:
        warnings.append(
            "The baseline failed, so only its finished seeds count. Choose another with --baseline."
        )
    return Comparison(metric, higher, groups[first].name, variants, warnings, groups, task.by_item)


def _is_news(key: str, changed: Mapping[str, Any], config: dict[str, Any]) -> bool:
    """The history of a key that itself differs says nothing more, nor does a key that another class lacks."""
    if f"{key.partition('.')[0]}.type" in changed and key not in flatten(config):
        return False
    past = re.fullmatch(r"history\.\d+\.(.*)", key)
    repeated = past and any(under(past[1], moved) or under(moved, past[1]) for moved in changed)
    return not (repeated or is_seed(key) or key == "init_overrides")


def _config(group: VariantResults) -> dict[str, Any]:
    return next((run.config for run in group.runs.values() if run.config), {})


def _check_metric(groups: list[VariantResults], metric: str) -> None:
    runs = [run for group in groups for run in group.runs.values()]
    logged = {name for run in runs for row in run.rows for name in row}
    if metric in logged or not logged:
        return
    if metric != "eval_loss":
        raise InputError(f"No run has logged {metric}. {suggest(metric, sorted(logged))}")
    if all(run.facts.get("data", {}).get("validation") == {} for run in runs if run.rows):
        raise InputError("These runs have no validation data, so no eval_loss. Use --metric loss.")


def _outcomes(group: VariantResults, metric: str) -> tuple[dict[int, float], dict[int, str]]:
    """The finished runs' values and the failed runs' reasons, by seed."""
    values, failures = {}, {}
    for seed, run in sorted(group.runs.items()):
        value = run.final(metric)
        if run.failure or (value is not None and math.isnan(value)):
            failures[seed] = run.failure or f"ended with no finite {metric}"
        elif value is not None:
            values[seed] = value
    return values, failures


def _other_scales(groups: list[VariantResults]) -> Iterator[str]:
    objectives = [_config(group).get("objective") for group in groups]
    for name, (keys, instead) in _SCALES.items():
        ours = [
            objective
            for objective in objectives
            if isinstance(objective, dict) and objective.get("name") == name
        ]
        if unlike := [f"objective.{key}" for key in keys if len({repr(tree.get(key)) for tree in ours}) > 1]:
            yield f"The runs differ in {' and '.join(unlike)}, which rescales this metric. Compare {instead}."


def _unlike(groups: list[VariantResults], *, of_losses: bool) -> Iterator[str]:
    """Warnings of what makes the runs' losses unfair to compare."""

    def split(describe: Callable[[RunResult], Any]) -> dict[str, dict[str, None]]:
        names: dict[str, dict[str, None]] = defaultdict(dict)
        for group in groups:
            for run in group.runs.values():
                if run.config:
                    names[json.dumps(describe(run), sort_keys=True)][group.name] = None
        return names if len(names) > 1 else {}

    def content(run: RunResult, part: str) -> Any:
        return run.facts.get("data", {}).get(part, run.config.get("data", {}).get(part))

    def validation(run: RunResult) -> Any:
        if tokenizers:  # Hashes of tokens differ whatever the text, so only the paths can tell.
            data = run.config.get("data", {})
            return data.get("validation") or [data.get("train"), data.get("holdout")]
        sets = content(run, "validation")
        return sorted(sets.values()) if isinstance(sets, dict) else sets

    def sides(names: dict[str, dict[str, None]]) -> str:
        return " against ".join([next(iter(name)) for name in names.values()][:3])

    if (tokenizers := split(lambda run: content(run, "tokenizer"))) and of_losses:
        yield (
            f"The runs differ in tokenizer ({sides(tokenizers)}), so their losses are in different units. "
            "Compare eval_bits_per_byte."
        )
    if (names := split(validation)) and of_losses:
        yield f"The runs differ in validation data ({sides(names)}). Give them all the same --val-data."
    elif (names := split(lambda run: content(run, "leaked"))) and of_losses:
        yield (
            f"The runs train on different parts of the validation data ({sides(names)}), and so leave out "
            "different documents. Prepare their training data with --exclude."
        )
    if names := split(lambda run: run.size("tokens")):
        budgets = sorted(map(float, names))
        yield f"The runs differ in token budget, from {count(budgets[0])} to {count(budgets[-1])} tokens."
