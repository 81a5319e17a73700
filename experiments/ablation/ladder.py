"""One experiment at other sizes: its widths grow, and all that counts steps grows with their square."""

import dataclasses
import math
import re
from typing import Any

from treadle.errors import InputError
from treadle.keys import field_types
from treadle.research.config.declared import DeclaredPart
from treadle.research.config.run import Config
from treadle.research.config.sections import flatten, to_tree
from treadle.research.model.config import ModelConfig, vision_of
from treadle.research.model.options import groups_of
from treadle.research.training.optimizer import OptimConfig, ScheduleConfig

_HEADS = ("heads", "kv_heads", "delta.heads", "delta.key_heads")
_WIDTHS = ("width", *_HEADS, "mlp_width", "latent.rank", "latent.query_rank", "shared.width")
_STEPS = (
    *("steps", "schedule.warmup_steps", "schedule.decay_steps", "log_every", "diagnostics_every"),
    *("eval.every", "eval.tasks_every", "samples.every", "checkpoint.every", "checkpoint.keep_every"),
    *("objective.completions_every", "rewind.settle"),
)


def rung(config: Config, width: int | str) -> Config:
    """`config` at another width, with the same depth, head size, and tokens for each parameter of a block.

    muP carries the learning rate over from the config's own width.
    """
    _refuse_what_has_no_rule(config)
    model, changes = config.model, widths_at(config.model, width)
    ratio = int(width) / model.width
    keys = flatten(config.to_dict())
    changes |= {key: _times(keys[key], ratio**2) for key in _STEPS if type(keys.get(key)) is int}
    changes |= {key: _stretched(key, by_step, ratio**2) for key, by_step in _schedules(config).items()}
    if hasattr(config.optim, "mup_width"):
        changes["optim.mup_width"] = config.optim.mup_width or model.width
    else:
        changes["own_mup_width"] = config.own_mup_width or model.width
    for key, part in config.own_parts().items():
        if scaled := DeclaredPart(part).scaled:
            resized = scaled(ratio, ratio**2)
            changes |= {f"{key}.{name}": getattr(resized, name) for name in _own_fields(part)}
    return config.override(changes)


def widths_at(model: Any, width: int | str) -> dict[str, Any]:
    """The keys that make a model of Treadle's so wide, with the same depth and head size."""
    sizes = _sizes(model)
    unit = model.width // math.gcd(
        model.width, *(size for key, size in sizes.items() if key.endswith("heads"))
    )
    if not str(width).isdecimal() or not int(width) or int(width) % unit:
        raise InputError(
            f"The ladder's width {width} holds no whole number of heads. Use multiples of {unit}."
        )
    return {key: _times(size, int(width) / model.width) for key, size in sizes.items()}


def _refuse_what_has_no_rule(config: Config) -> None:
    if not groups_of(config.model):
        raise InputError("A ladder resizes Treadle's own model. For yours, name a variant for each size.")
    fixed = {"history": config.history, "skip_batches": config.skip_batches, "rewinds": config.rewinds}
    for key in (key for key, value in (fixed | {"model.vision": vision_of(config.model)}).items() if value):
        raise InputError(f"A ladder has no rule for {key}. Leave it out, or name a variant for each size.")
    for key, part in config.own_parts().items():
        counts = [name for name in _own_fields(part) if _holds_a_count(to_tree(getattr(part, name)))]
        counts = [name for name in counts if f"{key}.{name}" not in (*_STEPS, "optim.mup_width")]
        if counts and not DeclaredPart(part).scaled:
            raise InputError(
                f"A ladder cannot know whether {key}.{counts[0]} is a width or a number of steps. Give "
                f"{type(part).__name__} a method `scaled(self, width, steps)`, which takes the two ratios "
                "and returns the section at that size, or `self`."
            )


def _own_fields(part: Any) -> list[str]:
    """Those that it does not inherit from a class of ours, and that hold no section."""
    ours = [cls for cls in (ModelConfig, OptimConfig, ScheduleConfig) if isinstance(part, cls)]
    inherited = {name for cls in ours for name in field_types(cls)}
    names = (field.name for field in dataclasses.fields(part) if field.init and field.name not in inherited)
    return [name for name in names if not dataclasses.is_dataclass(getattr(part, name))]


def _holds_a_count(value: Any) -> bool:
    if isinstance(value, dict):
        return any(key.isdecimal() or _holds_a_count(item) for key, item in value.items())
    return any(map(_holds_a_count, value)) if isinstance(value, list | tuple) else type(value) is int


def _sizes(model: Any) -> dict[str, int]:
    """The widths and the numbers of heads that are set, by dotted key. The others follow from these."""
    tree = to_tree(model)
    entries = {name: dict(enumerate(tree[name])) for name in ("prefix", "pattern")}
    return {
        f"model.{key}": size
        for key, size in flatten(tree | entries).items()
        if size and re.sub(r"^(prefix|pattern)\.\d+\.", "", key) in _WIDTHS
    }


def _schedules(config: Config) -> dict[str, dict[int, Any]]:
    """The keys whose values change from step to step."""
    sources = config.data.train if isinstance(config.data.train, dict) else {}
    values = {"batch_size": config.batch_size} | {
        f"data.train.{name}.weight": x.weight for name, x in sources.items()
    }
    return {key: value for key, value in values.items() if isinstance(value, dict)}


def _stretched(key: str, by_step: dict[int, Any], ratio: float) -> dict[int, Any]:
    stretched = {_times(int(step), ratio): value for step, value in by_step.items()}
    if len(stretched) < len(by_step):
        raise InputError(
            f"At the ladder's smallest width, two of the steps in {key} are one. Move them apart."
        )
    return stretched


def _times(count: int, ratio: float) -> int:
    """Zero stays zero, and nothing else becomes it."""
    return max(1, round(count * ratio)) if count else 0
