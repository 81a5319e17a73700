"""A config's data over its whole history: one mixture, whose weights, batch size and seed may change."""

import os
from dataclasses import replace
from typing import Any

from treadle.data.config import DataConfig, MixtureEntry
from treadle.data.corpus import Corpus
from treadle.data.tokenizer import Tokenizer
from treadle.research.config.declared import DeclaredModel
from treadle.research.config.run import Config, in_force
from treadle.research.model.config import image_layout_of
from treadle.research.objectives.config import BuiltIn, source_of


def open_data(
    config: Config, tokenizer: Tokenizer | None = None, rows_used: int = 0, data: DataConfig | None = None
) -> Corpus:
    """Training passes over the first `rows_used` rows. `data` stands in for the config's `whole_data`."""
    return source_of(config.objective).open(
        data or whole_data(config),
        seq_len=config.seq_len,
        batch_size=config.batch_sizes,
        seed=seeds(config),
        skips=config.skips_after(rows_used),
        tokenizer=tokenizer,
        **data_options(config),
        **_asked_of_own_rows(config),
    )


def _asked_of_own_rows(config: Config) -> dict[str, Any]:
    """An objective of the user's may mean anything by `targets`."""
    model = DeclaredModel(config.model)
    if not (whole_data(config).has_own_parts and model.takes_tokens):
        return {}
    from treadle.data.own.sources import Vocabulary

    ids = ("inputs", "targets") if isinstance(config.objective, BuiltIn | None) else ("inputs",)
    return {"vocabulary": Vocabulary(model.vocab_size, ids)}


def data_options(config: Config) -> dict[str, Any]:
    """What the model asks of its data, beside tokens."""
    layout = image_layout_of(config.model)
    return {"images": layout} if layout and source_of(config.objective).takes_images else {}


def seeds(config: Config) -> dict[int, int]:
    """The seed, from each step at which it changes."""
    by_step: dict[int, int] = {}
    for step, era in config.eras.items():
        if not step or era.seed != in_force(by_step, step):
            by_step[step] = era.seed
    return by_step


def whole_data(config: Config) -> DataConfig:
    """Every source that the run ever has, with a weight of 0 while it is absent.

    A source is known by its name, or failing that by its path. It keeps its first name here, since that
    seeds its order, and its newest path, since data may move.
    """
    eras, data = config.eras, source_of(config.objective).settled(config.data)
    if all(not isinstance(era.data.train, dict) for era in eras.values()) or len(eras) == 1:
        return data
    paths: dict[str, Any] = {}
    first_names: dict[str, str] = {}
    phases: dict[int, dict[str, float]] = {}
    for (start, era), stop in zip(eras.items(), [*list(eras)[1:], 2**31], strict=True):
        train = era.data.train
        sources = train if isinstance(train, dict) else {"": MixtureEntry(train)}  # type: ignore[arg-type]
        for name in sorted(sources.keys() - first_names.keys()):
            absent = sorted(paths.keys() - {first_names.get(source) for source in sources})
            same = (old for old in absent if _place(paths[old]) == _place(sources[name].path))
            first_names[name] = next(same, name)
        paths |= {first_names[name]: source.path for name, source in sources.items()}
        own = era.data.phases()
        for step in [start, *(step for step in own if start < step < stop)]:
            named = zip(sorted(sources), in_force(own, step), strict=True)
            weights = {first_names[name]: weight for name, weight in named if weight}
            # Each phase deals its rows afresh, so one that changes nothing would still change the order.
            if step in own or weights != in_force(phases, step):
                phases[step] = weights
    train = {
        name: MixtureEntry(path, {step: weights.get(name, 0.0) for step, weights in phases.items()})
        for name, path in paths.items()
    }
    return replace(data, train=train)


def mixtures(config: Config) -> dict[int, dict[str, float]]:
    """The weights that are not 0, by source, from each step at which rows are dealt afresh."""
    data = whole_data(config)
    names = sorted(data.train) if isinstance(data.train, dict) else [""]
    return {
        step: {name: weight for name, weight in zip(names, weights, strict=True) if weight}
        for step, weights in data.phases().items()
    }


def _place(source: Any) -> Any:
    return os.path.realpath(source) if isinstance(source, str) else source
