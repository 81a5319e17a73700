"""The `objective` section of a config, where its name is `grpo`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from treadle.errors import InputError, suggest
from treadle.keys import FREE
from treadle.limits import Size
from treadle.research.config.user_code import function_name
from treadle.research.objectives.rollouts.config import RolloutOptions

if TYPE_CHECKING:
    from treadle.data.corpus import BatchSource

Functions = Annotated[tuple[Any, ...], BeforeValidator(lambda given: [given] if callable(given) else given)]


@dataclass(frozen=True)
class Grpo(RolloutOptions):
    """Reinforcement learning from rewards. `batch_size` counts completions, and `data` holds the prompts."""

    name: Literal["grpo"] = "grpo"
    """Chooses this objective."""
    rewards: Functions = ()
    """Each `FILE.py:FUNCTION`, `MODULE:FUNCTION` or a callable, of a completion and its record."""
    reward_weights: dict[str, float] | None = None
    """By the function's name. The reward is the weighted sum, and a weight that is left out is 1."""
    group_size: Annotated[int, Field(ge=2, le=2**14)] = 8
    """Completions of each prompt."""
    temperature: PositiveFloat = 1.0
    """Of the rollouts, and of the policy in the loss."""
    normalize: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """The mean is over all tokens, over each completion's and then over completions, or by `max_tokens`."""
    scale_rewards: bool | None = None
    """Divide advantages by their group's standard deviation. By default, except under `dr_grpo`."""
    minibatches: Annotated[int, Field(ge=1, le=256)] = 1
    """Batches that are written at once, each for a step of its own."""
    iterations: Size = 1
    """Passes over those batches before new ones are written."""
    epsilon: Annotated[float, Field(gt=0, le=1)] = 0.2
    """The ratio of new to old probability is clipped at 1 ± this. It matters from a rollout's second step."""
    epsilon_high: PositiveFloat | None = None
    """Another bound for above, such as DAPO's 0.28."""
    beta: NonNegativeFloat = 0.0
    """Weight of the KL divergence from the reference. At 0, no reference is loaded."""
    unbiased_kl: bool = True
    """Multiply the KL term by the ratio, as DeepSeek-V3.2 and TRL do. The GRPO paper does not."""
    reference: Annotated[str | None, FREE] = None
    """A run or Hugging Face model. By default, the model that the run starts from."""
    eval_temperature: Annotated[NonNegativeFloat, FREE] = 0.0
    """For the one completion of each held-out prompt. 0 is greedy."""
    exact_policy: bool = True
    """Score the policy that wrote the rollouts. With `false`, the loss runs the model as pretraining does."""
    auxiliary: bool = False
    """Also minimize the model's own terms, such as the balance loss, and let its statistics move."""
    max_ties: Annotated[NonNegativeInt, FREE] = 20
    """Stop once every group has tied in this many new batches in a row; 0 for never."""
    mask_truncated: bool = False
    """Leave completions that were cut off out of the loss. Their rewards still count in their groups."""
    skip_unscored: Annotated[bool, FREE] = False
    """A completion for which every reward returns None gets no advantage. By default, it stops the run."""
    timeout_reward: Annotated[float | None, FREE] = None
    """What a reward that passes `timeout` counts as. By default, it stops the run."""
    share_prompts: Annotated[bool, FREE] = True
    """Under `max_tokens`, the update reads a group's prompt once, and less padding. Only rounding differs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.rewards if isinstance(self.rewards, list | tuple) else [self.rewards]
        object.__setattr__(
            self, "rewards", tuple(function_name(reward, "objective.rewards") for reward in given)
        )

    @property
    def span(self) -> int:
        """The steps that one set of rollouts serves."""
        return self.minibatches * self.iterations

    @property
    def shares_prompts(self) -> bool:
        """Where nothing that is trained depends on a row's layout, and a row is a prompt and one reply."""
        return self.share_prompts and self.exact_policy and not (self.auxiliary or self.environment)

    @property
    def reward_names(self) -> list[str]:
        return [reward.rpartition(":")[2] for reward in self.rewards]

    @property
    def row_metrics(self) -> list[str]:
        parts = [f"reward/{name}" for name in self.reward_names if len(self.rewards) > 1]
        return ["reward", *parts, *super().row_metrics, "reward_std", "tied_groups"]

    def check(self) -> None:
        names = self.reward_names
        if self.environment and (name := self.environment.rpartition(":")[2]) in names:
            raise InputError(f"The environment and a reward are both called {name}. Give each its own name.")
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"objective.rewards has two functions called {twice}. Give each its own name.")
        for name in (self.reward_weights or {}).keys() - set(names):
            raise InputError(f"objective.reward_weights.{name} names no reward. {suggest(name, names)}")

    def models(self) -> dict[str, str | None]:
        return {"reference": self.reference} if self.beta else {}

    def functions(self) -> tuple[Any, ...]:
        return (*self.rewards, *super().functions())

    def source(self) -> BatchSource:
        from treadle.research.objectives.grpo.rollouts import RolloutSource

        return RolloutSource(self)

    def build(self) -> Callable[..., Any]:
        from treadle.research.objectives.grpo.loss import grpo

        return grpo(self)
