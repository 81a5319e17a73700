"""`treadle.plan`."""

import os
from collections.abc import Collection
from typing import TYPE_CHECKING

from treadle.experiments.recipes import recipe
from treadle.parallel.compiled.clusters import Cluster, check_nodes, cluster_devices, load_cluster
from treadle.research.config.run import Config
from treadle.research.loop.experiment import resolve
from treadle.research.training.layout import fit_layout

if TYPE_CHECKING:
    from treadle.experiments.plan.forecast import Plan


def plan(
    config: Config | str,
    cluster: str | os.PathLike[str] | Cluster = "dgx-h100",
    nodes: int = 1,
    *,
    search: bool = False,
    keep: Collection[str] = (),
) -> "Plan":
    """What `nodes` nodes of a cluster will do with a config or a recipe, found by compiling for them.

    `cluster` is a built-in name or a TOML file. With `search`, the plan is that of the best layout found, and
    `config.override(plan.best)` uses it. Keys in `keep`, such as "mesh.tensor", are not searched over.
    """
    config, cluster = config if isinstance(config, Config) else recipe(config), load_cluster(cluster)
    check_nodes(cluster, nodes)
    if config.init_from:
        from treadle.parallel import compat  # noqa: F401 (It loads JAX without its plugin's log lines.)
    config = resolve(config).sized()
    if not search:
        fit_layout(config, nodes * cluster.gpus_per_node, "gpu")  # A bad mesh is refused before JAX loads.
    devices = cluster_devices(cluster, nodes)

    from treadle.experiments.plan.forecast import forecast
    from treadle.experiments.plan.search import search as find_best

    if search:
        return find_best(config, cluster, devices, keep)
    return forecast(config, cluster, devices, advised=True)
