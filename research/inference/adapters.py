"""`export --adapter`. The base is named if it is still the one trained on, and otherwise written too."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from treadle.errors import InputError
from treadle.parallel.cluster import group
from treadle.parallel.mesh import MeshConfig, build_mesh
from treadle.research.huggingface import export, side_files
from treadle.research.huggingface.adapter import Adapter
from treadle.research.huggingface.checkpoint import Checkpoint, cached_folder
from treadle.research.huggingface.families import differing, from_settings, kind_of
from treadle.research.huggingface.peft import base_and_adapter
from treadle.research.huggingface.table import WITH_IMAGES
from treadle.research.huggingface.tensors import Tensor
from treadle.research.huggingface.traits import Settings
from treadle.research.huggingface.transfer import take
from treadle.research.model.lora.adapted import AdaptedNetwork, factors
from treadle.research.model.weights import Weights
from treadle.research.runs.source import Run
from treadle.research.source import ModelSource
from treadle.research.training.placement import DTYPES
from treadle.storage import Location, is_url, locate, read_json
from treadle.terminal import say

BASE = "base"


def export_adapter(run: ModelSource, out: Location, dtype: str, live: Weights | None = None) -> str:
    """Gives the architecture that it adapts. A trainer gives its `live` weights."""
    if not isinstance(run, Run) or run.wrapper is None:
        raise InputError(f"--adapter needs one run that has lora, and {run.name} is not. Leave it out.")
    group.once(lambda: export.check_destination(out))
    model, published = run.config.model, _published_base(run)
    network = AdaptedNetwork(model, build_mesh(MeshConfig(), jax.local_devices()[:1]), None, lora=run.wrapper)
    base = None
    if published:
        adapter = Adapter(network, run.context, kind_of(published))
        if keys := differing(model, from_settings(published)[0]):
            raise InputError(
                f"The run changed {', '.join(keys)} of {run.stored.get('init_from')}, which an adapter "
                "cannot hold. Export without --adapter, which merges it."
            )
        base = _verified_name(run, published, live)
    if not base:
        adapter = Adapter(network, run.context, WITH_IMAGES.get(str(run.model_type), run.model_type))
    weights = live or run.read_changing(network)
    values = {
        name: take(weights, Tensor(name, weights[name].shape, (name,)), np.float32)
        for target in network.targets
        for name in factors(target)
    }

    def add(folder: Path, on_disk: Callable[..., None]) -> None:
        on_disk(lambda: side_files.copy(run.side_files(), folder, processor=False))
        if not base:
            _write_base(run, folder / BASE, dtype, live)

    adapter.write(out, values, DTYPES[dtype], base or str(out.resolve() / BASE), run.tokenizer, add)
    if not base:
        say(f"The adapter fits only the weights that its run began from, which are in {out / BASE}.")
    if any(name.startswith("multi_token.") for name in network.targets):
        say(f"The blocks of model.multi_token only serve training, so {out} leaves their adapters out.")
    return adapter.architecture


def _published_base(run: Run) -> Settings | None:
    """The config.json of the run's base, if that is a Hugging Face model."""
    if kept := run.side_files().get(side_files.BASE):
        return read_json(kept)
    if not (name := run.stored.get("init_from")):
        return None
    folder = _folder_of(name)  # The run has no copy, so the model itself is asked.
    if not folder or not (folder / "config.json").is_file():
        return None
    settings = read_json(folder / "config.json")
    return settings if {"model_type", "architectures"} & settings.keys() else None


def _folder_of(name: str) -> Location | None:
    """Where the model that `init_from` names is. Of one on the Hub, only the cache is asked."""
    if base_and_adapter(name):
        return None
    return cached_folder(name) if name.startswith("hf:") else locate(name).resolve()


def _verified_name(run: Run, published: Settings, live: Weights | None) -> str | None:
    """A whole path or a Hub commit, if the source still has the config and weights that the run froze."""
    name = run.stored.get("init_from")
    if not name or is_url(name):  # transformers loads nothing from a bucket.
        return None
    folder = _folder_of(name)
    source = _open_unchanged(name, folder, published) if folder else None
    everywhere = all(group.gather(source is not None))  # Hosts may differ in what they have.
    if not (everywhere and folder and source and _has_base_weights(source, run, live)):
        return None
    return f"{name.partition('@')[0]}@{folder.name}" if name.startswith("hf:") else str(folder)


def _open_unchanged(name: str, folder: Location, published: Settings) -> Checkpoint | None:
    """The model in `folder`, if it has all its files and the `published` config."""
    try:
        source = Checkpoint(name, folder)
        source.fetch()
    except InputError:
        return None
    return source if source.given == published else None


def _has_base_weights(source: Checkpoint, run: Run, live: Weights | None) -> bool:
    """Whether its weights equal the run's frozen ones, once they are rounded as the run rounded them."""
    network, ours = _read_base(run, live)
    try:
        theirs = source.read(network)
    except InputError:
        return False
    return all(
        jnp.array_equal(ours[name], jax.device_put(theirs[name], ours[name].sharding).astype(weight.dtype))
        for name, weight in network.base.weights.items()
    )


def _read_base(run: Run, live: Weights | None) -> tuple[AdaptedNetwork, Weights]:
    """The run's own copy of its base, on all devices, in the precision that the run held it in."""
    assert run.wrapper
    lora = run.wrapper
    if lora.base_precision == "auto" and run.stored.get("precision") == "bf16":
        lora = replace(lora, base_precision="bf16")
    mesh = build_mesh(MeshConfig(fsdp=jax.device_count()), jax.devices())
    network = AdaptedNetwork(run.config.model, mesh, None, lora=lora)
    weights = live or run.read_changing(network)  # The statistics are stored with the adapters.
    if frozen := {name: array for name, array in network.abstract.items() if name not in weights}:
        weights = weights | run.read_base(frozen)
    return network, weights


def _write_base(run: Run, out: Path, dtype: str, live: Weights | None) -> None:
    """From the run's own copy, since the model that it began from may have changed or be gone."""
    network, weights = _read_base(run, live)
    stored = np.dtype(DTYPES[dtype])
    export.write(out, network.base, weights, stored, source=run, tokenizer=run.tokenizer, context=run.context)
