"""`treadle.load`. What can be refused without JAX is refused before it is imported."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatch
from typing import TYPE_CHECKING, Any

from treadle.code.digests import digest
from treadle.data.download import is_hub_name
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.keys import INFERENCE, patterns
from treadle.research.config import sections
from treadle.research.config.run import Config
from treadle.research.config.user_code import import_file
from treadle.research.huggingface import peft
from treadle.research.huggingface.checkpoint import (
    INDEX,
    SINGLE,
    Checkpoint,
    cached_folder,
    download_settings,
)
from treadle.research.runs.source import Run
from treadle.research.source import ModelSource
from treadle.storage import Location, is_url, locate, read_json

if TYPE_CHECKING:
    from treadle.research.inference.language_model import LanguageModel
    from treadle.research.model.runtime.network import Network
    from treadle.research.model.weights import Weights


class MeanOf(ModelSource):
    """All but the weights comes from the last source."""

    def __init__(self, sources: Sequence[ModelSource]):
        if not sources:
            raise InputError("The list of models to average is empty. Name one or more.")
        self._sources, last = sources, sources[-1]
        self.name = f"the mean of {', '.join(source.name for source in sources)}"
        self.config, self.context, self.model_type = last.config, last.context, last.model_type
        for source in sources:
            changed = source._changes(last.config.model)
            if source.tokenizer and last.tokenizer and source.tokenizer.identity != last.tokenizer.identity:
                changed.append("their tokenizers")
            if changed:
                raise InputError(
                    f"{source.name} and {last.name} differ in {', '.join(changed)}, so they have no mean. "
                    "Average checkpoints of one run, or of its branches."
                )

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._sources[-1].tokenizer

    def side_files(self) -> dict[str, Location]:
        return self._sources[-1].side_files()

    def fetch(self) -> list[Location]:
        return [file for source in self._sources for file in source.fetch()]

    def stamp(self) -> str:
        return digest([source.stamp() for source in self._sources])

    def fingerprint(self) -> str:
        return digest([source.fingerprint() for source in self._sources])

    def _read(self, network: Network) -> Weights:
        """It holds two copies at a time. A weight that is the same in all of them keeps its bits."""
        mean = self._sources[0].read(network)
        for number, source in enumerate(self._sources[1:], 2):
            weights = source.read(network)
            for name, x in mean.items():
                new = weights.pop(name)
                mean[name] = x + (new - x) / number if x.dtype.kind == "f" else new
        return mean


# The keys that bear on a model that is not being trained.
_KEYS = patterns(Config, INFERENCE)

Models = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def load(
    model: Models,
    overrides: Mapping[str, Any] | None = None,
    *,
    code: Iterable[str | os.PathLike[str]] | str | os.PathLike[str] = (),
    devices: int | None = None,
) -> LanguageModel:
    """Loads a run's folder, one of its `checkpoints/STEP`, a Hugging Face folder, or `hf:NAME[@REVISION]`.

    A peft adapter is merged into the base that it names, or into another, as in `BASE+ADAPTER`. A list of
    models gives the mean of their weights.
    `overrides` are config keys, such as `{"mesh.tensor": 2, "precision": "fp32"}`. `code` names the Python
    files that define a run's own classes. `devices` simulates that many CPU devices.
    """
    for file in [code] if isinstance(code, str | os.PathLike) else code:
        import_file(os.fspath(file))
    source = open_source(model)
    config, given = source.config.override(overrides or {}), sections.flatten(overrides or {})
    if isinstance(config.seq_len, dict):
        raise InputError("A loaded model has one seq_len, and no ramp. Give a number.")
    for key in given:
        if not any(fnmatch(key, pattern) for pattern in _KEYS):
            raise InputError(f"{key} has no effect on a loaded model. These do: {', '.join(_KEYS)}.")
    source.fetch()

    from treadle.parallel.cluster.start import simulate_devices

    if devices is not None:
        simulate_devices(devices)
    from treadle.research.inference.language_model import LanguageModel

    return LanguageModel.of(source, config, given)


def open_source(model: Models) -> ModelSource:
    """Reads the config of a model, as `load` names it. Only `hf:` reaches the network."""
    if not isinstance(model, str | os.PathLike):
        return MeanOf([open_source(name) for name in model])
    name = str(locate(model)) if is_url(model) else os.fspath(model)
    if parts := peft.base_and_adapter(name):
        return _open_adapter(name, parts[1], _folder_of(parts[1]), parts[0])
    folder, is_remote = _folder_of(name), name.startswith("hf:")
    if (folder / peft.CONFIG).is_file() and not any((folder / file).is_file() for file in (SINGLE, INDEX)):
        return _open_adapter(name, name, folder, None)
    if is_remote:
        return Checkpoint(name, folder, remote=True)
    saved = folder.parent if folder.name in ("weights", "average") else folder
    raw = folder.name == "weights"  # A checkpoint that was saved in a bucket has no folder of that name.
    if saved.parent.name == "checkpoints" and saved.name.isdecimal() and (saved if raw else folder).is_dir():
        return Run(name, saved.parent.parent, int(saved.name), raw=raw)
    if not (folder / "config.json").is_file():
        problem = f"{name} has no config.json" if folder.is_dir() else f"There is no folder {name}"
        raise InputError(f"{problem}. Give a run's folder, a Hugging Face folder, or hf:NAME for a download.")
    is_run = {"format", "model"} <= read_json(folder / "config.json").keys()
    return Run(name, folder) if is_run else Checkpoint(name, folder)


def _folder_of(name: str) -> Location:
    return download_settings(name) if name.startswith("hf:") else locate(name).absolute()


def _open_adapter(name: str, own_name: str, folder: Location, base_name: str | None) -> ModelSource:
    """Without a `base_name`, the adapter's config names its base."""
    settings = peft.AdapterSettings.of(own_name, folder)
    peft.fetch_tensors(own_name, folder)
    try:
        base = open_source(base_name) if base_name else _named_base(own_name, settings)
        if not isinstance(base, Checkpoint):
            raise InputError(f"{base.name} is no Hugging Face model. Export it, and use that.")
        if not base_name:
            base.fetch()
    except InputError as error:
        other = "" if base_name else f" To put it on another model, give BASE+{own_name}."
        raise InputError(f"Cannot open the base of {own_name}. {error}{other}") from None
    return peft.PeftAdapter(name, folder, settings, base)


def _named_base(adapter: str, settings: peft.AdapterSettings) -> ModelSource:
    """Someone else's file starts no download, unless the user asked for that file from the same place."""
    path = settings.base_model_name_or_path
    if not path:
        raise InputError(f"Its {peft.CONFIG} names none.")
    if is_url(path) and not is_url(adapter):
        raise InputError(f"It is in a bucket, {path}, which Treadle reads only if you name it.")
    if path.startswith("hf:") or not is_hub_name(path):
        return Checkpoint(path, locate(path).absolute())
    name = f"hf:{path}" + (f"@{settings.revision}" if settings.revision else "")
    if adapter.startswith("hf:"):
        return Checkpoint(name, None)
    if not (folder := cached_folder(name)):
        raise InputError(f"{path} is not on this machine. To download it, give {name}+{adapter}.")
    return Checkpoint(name, folder)
