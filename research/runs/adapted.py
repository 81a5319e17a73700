"""A LoRA run at rest. It holds its base once, and each checkpoint holds the rest."""

from dataclasses import replace
from typing import Any

from treadle.research.model.adapted import AdaptedNetwork
from treadle.research.model.lora import LoraConfig
from treadle.research.model.network import Network
from treadle.research.model.weights import Weights
from treadle.research.runs.checkpoints import Checkpoints, read_base, read_state, read_weights
from treadle.research.runs.config import CheckpointConfig
from treadle.research.runs.stored import State
from treadle.storage import Location


class AdapterCheckpoints(Checkpoints):
    """To the trainer, the state is as whole as in any other run."""

    def __init__(self, run: Location, config: CheckpointConfig, network: Network):
        super().__init__(run, config)
        self._run, self._network = run, network

    def restore(self, like: State) -> tuple[int, State] | None:
        found = super().restore(_changing(like, self._network))
        return found and _with_base(self._run, self._network, *found)

    def save(self, step: int, state: State, **options: Any) -> None:
        self.save_base({name: state["weights"][name] for name in _fixed(self._network)})
        super().save(step, _changing(state, self._network), **options)


def read_whole_state(run: Location, network: Network, like: State, steps: list[int]) -> tuple[int, State]:
    """As `read_state`."""
    return _with_base(run, network, *read_state(run, _changing(like, network), steps))


def read_adapters(run: Location, network: Network, step: int | None, *, raw: bool) -> Weights:
    """As `read_weights`. The statistics come too."""
    return read_weights(run, _changing({"weights": network.abstract}, network)["weights"], step, raw=raw)[1]


def read_merged(run: Location, network: Network, lora: LoraConfig, step: int | None, *, raw: bool) -> Weights:
    """The weights of a `network` that has no adapters, with the run's added in."""
    adapted = AdaptedNetwork(network.model, network.mesh, None, lora=replace(lora, base_precision="fp32"))
    weights = read_adapters(run, adapted, step, raw=raw)
    weights |= read_base(run, {name: each for name, each in network.abstract.items() if name not in weights})
    return adapted.merged(weights, use_up=True)


def _fixed(network: Network) -> list[str]:
    """The weights that are the same at every step: all but the factors and the statistics."""
    return [name for name, each in network.base.weights.items() if each.role != "state"]


def _changing(state: State, network: Network) -> State:
    fixed = _fixed(network)
    return state | {"weights": {name: x for name, x in state["weights"].items() if name not in fixed}}


def _with_base(run: Location, network: Network, step: int, state: State) -> tuple[int, State]:
    like = network.abstract
    state["weights"] |= read_base(run, {name: like[name] for name in _fixed(network)})
    return step, state
