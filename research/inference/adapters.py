"""`export --adapter`. A base that transformers cannot load from elsewhere is written beside the adapter."""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from treadle.errors import InputError
from treadle.files import Location, locate, read_json
from treadle.parallel.mesh import MeshConfig, build_mesh
from treadle.research.huggingface import export, side_files
from treadle.research.huggingface.adapter import Adapter
from treadle.research.huggingface.families import differing, from_settings, kind_of
from treadle.research.huggingface.table import WITH_IMAGES
from treadle.research.huggingface.tensors import Tensor
from treadle.research.huggingface.traits import Settings
from treadle.research.huggingface.transfer import take
from treadle.research.model.adapted import AdaptedNetwork, factors
from treadle.research.model.weights import Weights
from treadle.research.runs.source import Run
from treadle.research.source import Source
from treadle.research.training.placement import DTYPES
from treadle.terminal import say

BASE = "base"


def export_adapter(run: Source, out: Location, dtype: str, live: Weights | None = None) -> str:
    """Gives the architecture that it adapts. A trainer gives its `live` weights."""
    if not isinstance(run, Run) or run.lora is None:
        raise InputError(f"--adapter needs one run that has lora, and {run.name} is not. Leave it out.")
    model, base, published = run.config.model, run.stored.get("init_from"), _published_base(run)
    network = AdaptedNetwork(model, build_mesh(MeshConfig(), jax.local_devices()[:1]), None, lora=run.lora)
    if published:
        adapter = Adapter(network, run.context, kind_of(published))
        if keys := differing(model, from_settings(published)[0]):
            raise InputError(
                f"The run changed {', '.join(keys)} of {base}, which an adapter cannot hold. "
                "Export without --adapter, which merges it."
            )
    else:
        adapter = Adapter(network, run.context, WITH_IMAGES.get(str(run.model_type), run.model_type))
        base = str(out.resolve() / BASE)
    weights = live or run.read_adapters(network)
    values = {
        name: take(weights, Tensor(name, weights[name].shape, (name,)), np.float32)
        for target in network.targets
        for name in factors(target)
    }

    def add(folder: Path, on_disk: Callable[..., None]) -> None:
        on_disk(lambda: side_files.copy(run.side_files(), folder, processor=False))
        if not published:
            _write_base(run, folder / BASE, dtype, live)

    adapter.write(out, values, DTYPES[dtype], str(base), run.tokenizer, add)
    if not published:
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
    if name.startswith("hf:"):  # The run has no copy, so the model itself is asked.
        from huggingface_hub import try_to_load_from_cache

        repository, _, revision = name.removeprefix("hf:").partition("@")
        cached = try_to_load_from_cache(repository, "config.json", revision=revision or None)
        return read_json(Path(cached)) if isinstance(cached, str) else None
    file = locate(name) / "config.json"
    settings = read_json(file) if file.is_file() else {}
    return settings if {"model_type", "architectures"} & settings.keys() else None


def _write_base(run: Run, out: Path, dtype: str, live: Weights | None) -> None:
    """From the run's own copy, since the run that it began from may have trained on or be gone."""
    assert run.lora
    mesh = build_mesh(MeshConfig(fsdp=jax.device_count()), jax.devices())
    network = AdaptedNetwork(run.config.model, mesh, None, lora=run.lora)
    weights = live or run.read_adapters(network)  # The statistics are stored with the adapters.
    if frozen := {name: each for name, each in network.abstract.items() if name not in weights}:
        weights = weights | run.read_base(frozen)
    stored = np.dtype(DTYPES[dtype])
    export.write(out, network.base, weights, stored, source=run, tokenizer=run.tokenizer, context=run.context)
