"""The smallest real run, runs written by hand, and the Python examples in the docs."""

import json
import re
from pathlib import Path

import treadle
from treadle.experiments.ablation import pruning
from treadle.experiments.ablation.folder import Goal, SweepFolder
from treadle.experiments.ablation.variants import expand

ROOT = Path(__file__).parents[2]
SETTINGS = {
    "steps": 12,
    "batch_size": 8,
    "seq_len": 16,
    "log_every": 2,
    "model.layers": 1,
    "model.width": 32,
    "optim.name": "adamw",
    "data.feed": "numpy",
}


def text_in(folder):
    path = folder / "text.txt"
    path.write_text("".join(f"{n} times {n % 7} is {n * (n % 7)}.\n" for n in range(200)))
    return path


def small_config(folder, changes=None):
    return treadle.recipe("tiny").override(SETTINGS | {"data.train": text_in(folder)}).override(changes or {})


def small_arguments(folder, without=()):
    settings = [f"{key}={value}" for key, value in SETTINGS.items() if key not in without]
    return [*settings, "--data", text_in(folder)]


def written_run(path, value, seed=0, changes=None, *, data=None, parameters=1000, stop=10):
    """A run of 10 steps whose final eval_loss is `value`."""
    config = treadle.Config().override({"steps": 10, "seed": seed} | (changes or {}))
    hashes = {"tokenizer": "t", "train": {"": "a"}, "validation": {"": "v"}} | (data or {})
    facts = {"format": 1, "data": hashes, "parameters": parameters, "flops_per_token": 6 * parameters}
    rows = [
        {"step": step, "loss": 5 - step / 4 + seed / 10, "seconds": step / 2, "mfu": value, "skipped": False}
        for step in range(1, stop + 1)
    ]
    rows += [{"step": stop, "eval_loss": value}]
    path.mkdir(parents=True)
    (path / "config.json").write_text(json.dumps({"format": 1} | config.to_dict()))
    (path / "facts.json").write_text(json.dumps(facts))
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def written_sweep(out, grid, loss, *, samples=None, seeds=1, prune=False, steps=100, log_every=10):
    """A finished sweep. `loss(config, share)` is a run's after that share of its steps, or None."""
    base, folder = treadle.Config().override({"steps": steps}), SweepFolder(out)
    configs, seeds = expand(base, grid, samples=samples, seeds=seeds)
    folder.register(configs, {name: {} for name in configs}, seeds, goal=Goal(prune=prune))
    trials = folder.trials()
    own = {trial: configs[trial.variant].override({"seed": trial.seed}) for trial in trials}
    field = {trial.variant for trial in trials}
    stops = dict.fromkeys(trials, steps)
    for trial in trials:
        trial.path.parent.mkdir(exist_ok=True)
        if loss(own[trial], 1) is None:
            trial.record("diverged", "Diverged", step=1)
            stops[trial], field = 1, field - {trial.variant}
    for number, rung in enumerate(pruning.rungs_of(0, steps) if prune else (), 1):
        if len(field) <= pruning.FINALISTS:
            break
        scores = {}
        for trial in (trial for trial in trials if trial.variant in field):
            score = pruning.Score(rung.step, rung.cooldown, loss(own[trial], rung.step / steps) - 0.1)
            trial.record("waiting", score=score, step=rung.step)
            scores.setdefault(trial.variant, []).append(score)
        field = set(pruning.survivors(scores, {name: name for name in scores}))
        for trial in (trial for trial in trials if trial.variant in scores.keys() - field):
            trial.record("pruned", rung=number, seconds=rung.step)
            stops[trial] = rung.step
    for trial, stop in stops.items():
        written_run(trial.path, 0, trial.seed, {"steps": steps})
        rows = [
            {"step": step, "loss": loss(own[trial], step / steps), "seconds": step / 2, "skipped": False}
            for step in range(log_every, stop + 1, log_every)
        ]
        if stop == steps:
            rows.append({"step": steps, "eval_loss": loss(own[trial], 1)})
            trial.record("done", step=steps, seconds=steps)
        (trial.path / "config.json").write_text(json.dumps({"format": 1} | own[trial].to_dict()))
        (trial.path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return out


def example(page, heading):
    """The first block of Python under a heading of a page in docs/guides/."""
    text = (ROOT / "docs/guides" / page).read_text().partition(f"# {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]
