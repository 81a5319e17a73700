"""What a sweep trains: named variants, times a ladder of sizes, times a grid or random draws."""

import dataclasses
import itertools
import math
import random
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from treadle.errors import InputError
from treadle.experiments.ablation.ladder import rung
from treadle.research.config.run import RATE, Config
from treadle.research.config.sections import flatten, spell

BASELINE = "baseline"
MOST_TRIALS = 10_000
_NUMBER = r"([-+]?(?:\d*\.)?\d+(?:e[-+]?\d+)?)"
_RANGE = re.compile(rf"(log:)?{_NUMBER}\.\.{_NUMBER}", re.IGNORECASE)

Changes = Mapping[str, Any]
Derive = Callable[[Config, Changes], Config]


def expand(
    config: Config,
    grid: Changes | None = None,
    *,
    variants: Mapping[str, Changes | Config] | None = None,
    samples: int | None = None,
    ladder: Iterable[int] | None = None,
    seeds: int | Iterable[int] = 3,
    derive: Derive = Config.override,
) -> tuple[dict[str, Config], list[int]]:
    """Each variant's validated config by name, the baseline first, and the seeds that they share.

    `derive` makes a variant's config from the base and its changes.
    """
    if not isinstance(config, Config):
        raise InputError(f"A sweep starts from a config, such as treadle.recipe(), not from {config!r}.")
    axes = {key: _choices(key, values, samples) for key, values in (grid or {}).items()}
    named = _named(config, variants or {})
    widths: list[Any] = [None] if ladder is None else _choices("ladder", ladder, None)
    points = math.prod(map(len, axes.values())) if samples is None else samples + 1
    seeds = range(config.seed, config.seed + seeds) if isinstance(seeds, int) else list(seeds)
    if (trials := len(named) * len(widths) * points * len(seeds)) > MOST_TRIALS:
        raise InputError(
            f"That is {trials:,} trials, and a sweep holds {MOST_TRIALS:,}. Sample, or split it."
        )
    if not seeds:
        raise InputError("A sweep needs a seed. Ask for 1 or more; 3 are enough to see the noise.")

    expanded: dict[str, Config] = {}
    for (label, (base, changes)), width, point in itertools.product(
        named.items(), widths, _points(axes, samples)
    ):
        if "seed" in {*changes, *point}:
            raise InputError("Variants share their seeds, so `seed` cannot vary among them. Use --seeds N.")
        if both := changes.keys() & axes.keys():
            raise InputError(f"Variant {label} sets {min(both)}, which the sweep also varies. Drop one.")
        variant = _override(base, {**changes, **point, "seed": config.seed}, label, derive)
        stored = flatten(variant.to_dict())
        words = [label, "" if width is None else f"width={width}"]
        words += [f"{key}={_spell(stored.get(key, value))}" for key, value in point.items()]
        name = " ".join(filter(None, words)) or BASELINE
        if name in expanded and samples is None:
            raise InputError(f"The sweep has {name} twice. List each value once.")
        expanded[name] = variant if width is None else rung(variant, width)
    return expanded, list(dict.fromkeys(config.override({"seed": seed}).seed for seed in seeds))


def comparable(config: dict[str, Any]) -> dict[str, Any]:
    """A config's keys, less the note that its rate was named, which changes nothing that is trained."""
    return flatten(config) | {
        "init_overrides": [key for key in config.get("init_overrides", ()) if key != RATE]
    }


def split_values(text: str) -> list[str]:
    """The values in `a,b,c`. A comma inside brackets, braces or double quotes does not split."""
    values, depth = [""], 0
    for piece in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL):
        depth += (piece in "[{") - (piece in "]}")
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def is_range(value: Any) -> bool:
    return isinstance(value, str) and bool(_RANGE.fullmatch(value))


def _named(config: Config, variants: Mapping[str, Changes | Config]) -> dict[str, tuple[Config, Changes]]:
    """Each variant as a config and changes to it. The unchanged config is added, unless it is among them."""
    named: dict[str, tuple[Config, Changes]] = {}
    for name, variant in variants.items():
        if not (isinstance(name, str) and name.strip() and isinstance(variant, Config | Mapping)):
            raise InputError(
                f'Variant {name!r} must be a name with changes: {{"muon": {{"optim.name": "muon"}}}}.'
            )
        named[name] = (variant, {}) if isinstance(variant, Config) else (config, variant)
    if not named:
        return {"": (config, {})}
    if BASELINE in named:
        return {BASELINE: named[BASELINE]} | named
    unchanged = comparable(config.to_dict())
    if any(comparable(_override(*recipe, name).to_dict()) == unchanged for name, recipe in named.items()):
        return named
    return {BASELINE: (config, {})} | named


def _override(config: Config, changes: Changes, variant: str, derive: Derive = Config.override) -> Config:
    try:
        return derive(config, changes)
    except InputError as error:
        raise InputError(f"In variant {variant}: {error}" if variant else str(error)) from None


def _choices(key: str, values: Any, samples: int | None) -> Any:
    if is_range(values):
        if samples is None:
            raise InputError(f"{key}={values} is a range. Say how many to draw with --samples N.")
        return values
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or not (listed := list(values)):
        raise InputError(f"{key} needs a list of values to sweep, not {values!r}.")
    if any(isinstance(value, str) and not value for value in listed):
        raise InputError(f"{key} has an empty value. Remove the stray comma, and put no space after a comma.")
    return listed


def _points(axes: dict[str, Any], samples: int | None) -> list[dict[str, Any]]:
    if samples is None:
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    if samples < 1 or not axes:
        raise InputError("Random search needs 1 or more samples, and a key such as optim.lr=log:1e-4..1e-2.")
    return [{}, *({key: _draw(key, axes[key], index) for key in axes} for index in range(samples))]


def _draw(key: str, values: Any, index: int) -> Any:
    """It depends on the key and the index alone, so that asking for more samples keeps the earlier ones."""
    share = random.Random(f"{key} {index}").random()
    if not (match := isinstance(values, str) and _RANGE.fullmatch(values)):
        return values[int(share * len(values))]
    log, low, high = match[1], float(match[2]), float(match[3])
    if not (low < high < math.inf and (low > 0 or not log)):
        raise InputError(f"{key}={values} must run from low to high{', and above 0' if log else ''}.")
    value = low * (high / low) ** share if log else low + (high - low) * share
    # Enough digits to tell a hundred draws apart, and few enough to read in a name.
    digits = 3 + max(0, math.ceil(math.log10(max(abs(low), abs(high)) / (high - low)) - 0.5))
    return min(max(float(f"{value:.{digits}g}"), low), high)


def _spell(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_spell(inner)}" for key, inner in value.items()) + "}"
    if dataclasses.is_dataclass(value):
        fields = (f"{field.name}={_spell(getattr(value, field.name))}" for field in dataclasses.fields(value))
        return f"{type(value).__name__}({','.join(fields)})"
    return spell(value) if isinstance(value, str | int | float | list | None) else str(value)
