"""The `lora` section of a config."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveFloat

if TYPE_CHECKING:
    from jax.sharding import Mesh

    from treadle.research.model.context import Compute
    from treadle.research.model.runtime.network import Network
    from treadle.research.model.weights import Weights


@dataclass(frozen=True)
class LoraConfig:
    """The model is frozen, and each target W acts as W + alpha / rank × A B. Only A and B are trained."""

    rank: Annotated[int, Field(gt=0, le=2**14)] = 16
    """The columns of A, and the rows of B."""
    alpha: PositiveFloat = 32.0
    """The product is scaled by `alpha / rank`."""
    targets: tuple[str, ...] = ("*",)
    """Patterns of linear layers, as in `freeze`. Any other matrix, such as `head`, is named in full."""
    base_precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the frozen matrices, in memory and on disk. `auto` is the run's `precision`."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def wrap(
        self, model: Any, mesh: Mesh, compute: Compute | None = None, freeze: Iterable[str] = ()
    ) -> Network:
        """`model` with adapters, which is a model like any other."""
        from treadle.research.model.lora.adapted import AdaptedNetwork

        return AdaptedNetwork(model, mesh, compute, freeze, lora=self)

    def unwrap(self, network: Network, read: Callable[[Network], Weights]) -> Weights:
        """Weights for the plain `network`, with the adapters added in. `read` fills a wrapped one."""
        from treadle.research.model.lora.adapted import AdaptedNetwork

        wrapped = AdaptedNetwork(network.model, network.mesh, None, lora=replace(self, base_precision="fp32"))
        return wrapped.merged(read(wrapped), use_up=True)
