"""Meets, on the login node, whatever a sweep would refuse once its workers hold their devices."""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Any

import jax

from treadle.data.corpus import unprepared_bytes
from treadle.errors import InputError
from treadle.experiments.ablation.bases import Bases
from treadle.experiments.ablation.branches import Branches
from treadle.experiments.ablation.folder import SweepFolder
from treadle.experiments.ablation.variants import split_values
from treadle.parallel.cluster.config import ClusterConfig
from treadle.parallel.cluster.start import simulate_devices
from treadle.parallel.mesh import MeshConfig
from treadle.research.config.run import Config
from treadle.research.evaluation.suite import open_tasks
from treadle.research.inference.origin import open_frozen
from treadle.research.kernels.plain import Kernels
from treadle.research.loop import identity, preflight
from treadle.research.loop.corpus import data_options, whole_data
from treadle.research.loop.experiment import Experiment, resolve
from treadle.research.loop.growing import Course
from treadle.research.loop.sinks import standard_callbacks
from treadle.research.loop.trunk import Trunk, check_changes, check_same_data
from treadle.research.training.diloco.program import program_for
from treadle.research.training.layout import fit_layout

RAW_TEXT_LIMIT = 10**8
"""Bytes of raw text that the login node prepares, into the cache, to see what is in it."""


@dataclass(frozen=True)
class Place:
    """What one trial gets."""

    hosts: int
    devices: int | None
    """None if only the hosts know."""
    platform: str


def trunks_of(
    configs: dict[str, Config], out: str, checkpoint: str | None, cooldowns: str | None
) -> dict[str, Trunk]:
    """Where each variant leaves the trunk, if `--from` names a `checkpoint`."""
    if checkpoint is None:
        return {}
    lengths = None if cooldowns is None else split_values(cooldowns)
    branches = Branches(checkpoint, {}, lengths, SweepFolder(out).path)
    return {name: branches.trunk(config) for name, config in configs.items()}


def check_sweep(
    configs: dict[str, Config], trunks: dict[str, Trunk], out: str, place: Place, *, fetch: bool
) -> None:
    """Raises the InputError that a worker would. With `fetch`, it downloads the weights that trials read."""
    simulate_devices(1)
    folder = SweepFolder(out)
    configs, bases, stored = folder.as_accepted(configs), Bases(folder.path), folder.facts()
    corpora: dict[str, Any] = {}
    facts = {}
    for name, config in configs.items():
        trunk = trunks.get(name)
        try:
            standard_callbacks(config)
            if trunk and name not in stored:
                check_changes(trunk, config)
            experiment = resolve(config, trunk.source if trunk else None, bases.kept(config))
            mesh = experiment.config.mesh
            fit_layout(experiment.config, place.devices or math.prod(mesh.sizes().values()), place.platform)
            facts[name] = stored.get(name, {}) | _check_data(experiment, trunk, place, corpora)
            _check_model(experiment, place)
            if fetch:
                preflight.fetch_models(experiment)
        except InputError as error:
            raise InputError(f"In variant {name}: {error}") from None
    for tasks in filter(None, dict.fromkeys(config.eval.tasks for config in configs.values())):
        open_tasks(tasks)
    if folder.exists():
        identities = {name: identity.own_parts(config) for name, config in configs.items()}
        with contextlib.suppress(_Accepted):
            folder.register(configs, facts, [], _accept, identities)


def _check_data(
    experiment: Experiment, trunk: Trunk | None, place: Place, corpora: dict[str, Any]
) -> dict[str, Any]:
    """The data's hashes, unless too much of it is still raw. `corpora` has those opened so far."""
    config = experiment.config
    data, options = whole_data(config), data_options(config)
    if place.hosts > 1:
        preflight.refuse_unprepared_for(experiment)
    if unprepared_bytes(data, experiment.tokenizer, **options) > RAW_TEXT_LIMIT:
        return {}
    key = repr((data, options, config.seq_len, config.objective, config.init_from))
    opened = None if config.growths else corpora.get(key)
    course = Course(replace(experiment, opened=opened), trunk.source if trunk else None)
    corpus = corpora[key] = course.experiment.corpus
    if trunk:
        check_same_data(trunk, config, course.identities)
    open_frozen(config, corpus.tokenizer)
    return {f"data.{part}": content for part, content in corpus.identity.items()}


def _check_model(experiment: Experiment, place: Place) -> None:
    """Builds it on one device, without its weights."""
    config = experiment.sized()
    precision = "bf16" if (config.precision, place.platform) == ("auto", "gpu") else config.precision
    try:
        program_for(
            replace(
                config, mesh=MeshConfig(), microbatches=None, precision=precision, cluster=ClusterConfig()
            ),
            jax.devices(),
            frozen={name: source.config.model for name, source in open_frozen(config).items()},
            kernels=_AbsentGpu() if place.platform == "gpu" else None,
        )
    except InputError:
        raise
    except Exception:  # The user's own code failed. The job would not refuse that, but record it.
        return


class _AbsentGpu(Kernels):
    def check_attention(self, asked: str, dtype: Any, head_size: int) -> None:
        """Only the GPU itself can say what it fuses."""


class _Accepted(Exception):
    """Ends a registration once the variants have passed, before anything is stored."""


def _accept() -> None:
    raise _Accepted
