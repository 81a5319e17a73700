"""The `loss` and `objective` sections of a config. Nothing here needs JAX until it is built.

An objective is a dataclass with `build()`, and any members of `DeclaredObjective`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from treadle.errors import InputError
from treadle.keys import FREE
from treadle.research.config.declared import DeclaredObjective
from treadle.research.objectives.grpo.config import Grpo
from treadle.research.objectives.rollouts.config import RolloutOptions

if TYPE_CHECKING:
    import jax

    from treadle.data.corpus import BatchSource
    from treadle.research.model.prediction import Prediction


@dataclass(frozen=True)
class LossConfig:
    """Cross-entropy. The step sums a loss over the global batch's tokens and divides by their count."""

    z_loss: NonNegativeFloat = 0.0
    """Weight of (log Z)², which keeps the logits from drifting."""

    def build(self) -> Callable[[Prediction], jax.Array]:
        """A function that gives each token's loss, [batch, position]."""
        return CrossEntropy(self.z_loss)


@dataclass(frozen=True)
class CrossEntropy:
    """It reads only two numbers of each token, so the step need never hold all of the logits."""

    z_loss: float

    def __call__(self, prediction: Any) -> jax.Array:
        return prediction.cross_entropy + self.z_loss * prediction.log_z**2


@dataclass(frozen=True)
class Distill(RolloutOptions):
    """Learns a teacher's distribution over the next token."""

    name: Literal["distill"] = "distill"
    """Chooses this objective."""
    teacher: Annotated[str | None, FREE] = None
    """A run or a Hugging Face model with the run's ids. It may move, but must not change."""
    kl: Literal["forward", "reverse"] = "forward"
    """KL(teacher ‖ student), which covers all that the teacher might write, or KL(student ‖ teacher)."""
    temperature: PositiveFloat = 1.0
    """Divides both models' logits in the KL term, which is multiplied by its square."""
    cross_entropy: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the loss that is the cross-entropy with the text. The rest is the KL term."""
    on_policy: bool = False
    """The data is prompts, and the student learns on what it writes for them."""
    rollout_temperature: NonNegativeFloat = 1.0
    """At which the student writes in training. 0 is greedy."""

    def check(self) -> None:
        if self.on_policy and self.cross_entropy:
            raise InputError(
                "With objective.on_policy, the text is the student's own, and its cross-entropy teaches "
                "nothing. Set objective.cross_entropy=0."
            )
        for name in ("max_tokens", "chat", "system", "environment", "rollout_temperature"):
            if not self.on_policy and getattr(self, name) != getattr(Distill, name):
                raise InputError(
                    f"objective.{name} is for what the student writes. Set objective.on_policy=true."
                )

    def source(self) -> BatchSource:
        if not self.on_policy:
            return source_of(None)
        from treadle.research.objectives.on_policy import StudentSource

        return StudentSource(self)

    def models(self) -> dict[str, str]:
        if not self.teacher:
            raise InputError("Distillation needs a teacher. Set objective.teacher to a run or a model.")
        return {"teacher": self.teacher}

    def build(self) -> Callable[..., Any]:
        from treadle.research.objectives.distill import distill

        return partial(distill, self)


@dataclass(frozen=True)
class Dpo:
    """Learns to prefer each pair's chosen reply to its rejected one."""

    name: Literal["dpo"] = "dpo"
    """Chooses this objective."""
    loss: Literal["sigmoid", "ipo", "simpo"] = "sigmoid"
    """DPO's own, IPO's squared one, or SimPO's, which needs no reference. The last two are per token."""
    beta: PositiveFloat = 0.1
    """Scales the rewards. A larger one keeps the model nearer its reference. `simpo` wants about 2."""
    gamma: NonNegativeFloat = 0.0
    """The margin that a pair's rewards should exceed. It is for `simpo`."""
    reference: Annotated[str | None, FREE] = None
    """A run or a Hugging Face model to measure rewards against. By default, the run's starting model."""
    exact_policy: bool = True
    """Score replies as generation would write them: no dropout, no expert capacity, LongRoPE by length."""
    auxiliary: bool = False
    """Also minimize the model's own terms, such as the balance loss, and let its statistics move."""
    sides: ClassVar[int] = 2

    def check(self) -> None:
        if self.loss == "simpo" and self.reference:
            raise InputError("objective.loss=simpo has no reference. Leave objective.reference out.")
        if self.loss != "simpo" and self.gamma:
            raise InputError("objective.gamma is for objective.loss=simpo. Set that, or leave gamma out.")

    def models(self) -> dict[str, str | None]:
        return {} if self.loss == "simpo" else {"reference": self.reference}

    def source(self) -> BatchSource:
        from treadle.data.pairs import PairSource

        return PairSource()

    def build(self) -> Callable[..., Any]:
        from treadle.research.objectives.dpo import dpo

        return partial(dpo, self)


BuiltIn = Dpo | Distill | Grpo
"""What `objective.name` chooses among."""


def starting_models(objective: Any) -> tuple[str, ...]:
    """The objective's names for the model that the run started from."""
    return tuple(name for name, path in DeclaredObjective(objective).models().items() if path is None)


def source_of(objective: Any) -> BatchSource:
    """What makes the objective's batches. None is the next token's."""
    return DeclaredObjective(objective).source()


def leading_metric(names: Iterable[str]) -> str:
    """The one that shows a run's progress. Where there is a reward, the loss shows none."""
    return "reward" if any(name.partition("/")[0] == "reward" for name in names) else "loss"
