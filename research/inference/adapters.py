"""`export --adapter`. It reads a run's factors, and leaves the base where it is."""

import jax
import numpy as np

from treadle.errors import InputError
from treadle.files import Location, locate
from treadle.keys import RUNNING, marked
from treadle.parallel.mesh import MeshConfig, build_mesh
from treadle.research.huggingface.adapter import Adapter
from treadle.research.huggingface.tensors import Tensor
from treadle.research.huggingface.transfer import take
from treadle.research.model.adapted import AdaptedNetwork, factors
from treadle.research.model.weights import Weights
from treadle.research.runs.source import Run
from treadle.research.source import Source
from treadle.research.training.placement import DTYPES
from treadle.terminal import say, warn


def export_adapter(source: Source | str, out: Location, dtype: str, weights: Weights | None = None) -> str:
    """Gives the architecture that it adapts. A trainer gives its folder, and its live `weights`."""
    run = Run(source, locate(source)) if isinstance(source, str) else source
    if not isinstance(run, Run) or run.lora is None:
        raise InputError(f"--adapter needs one run that has lora, and {run.name} is not. Leave it out.")
    model, base = run.config.model, run.stored.get("init_from")
    if not base:
        raise InputError(f"{run.name} has no init_from, so its base is nowhere else. Leave --adapter out.")
    network = AdaptedNetwork(model, build_mesh(MeshConfig(), jax.local_devices()[:1]), None, lora=run.lora)
    adapter = Adapter(network, run.context, run.model_type)
    weights = weights or run.read_adapters(network)
    values = {
        name: take(weights, Tensor(name, weights[name].shape, (name,)), np.float32)
        for target in network.targets
        for name in factors(target)
    }
    adapter.write(out, values, DTYPES[dtype], base, run.tokenizer)
    running = [f"model.{key}" for key in marked(type(model), RUNNING)]
    if keys := [
        x for x in run.stored.get("init_overrides", ()) if x.startswith("model") and x not in running
    ]:
        warn(f"The run set {', '.join(keys)}, which an adapter cannot hold. Give the base the same values.")
    if run.model_type is None:
        warn(
            f"The base is a run. For peft, write it with `treadle export {base} --out DIR`. If it has "
            "trained on since this run began, name the checkpoint that it then had: no other fits."
        )
    if any(name.startswith("multi_token.") for name in network.targets):
        say(f"The blocks of model.multi_token only serve training, so {out} leaves their adapters out.")
    return adapter.architecture
