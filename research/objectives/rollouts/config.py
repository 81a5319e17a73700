"""The keys of an objective whose model writes its own batches."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat

from treadle.keys import FREE
from treadle.limits import Size
from treadle.research.config.user_code import function_name


@dataclass(frozen=True)
class RolloutOptions:
    name: str
    max_tokens: Size | None = None
    """The longest reply. By default, what the text before it leaves of `seq_len`."""
    chat: bool = False
    """Put each prompt that is text in the chat template, as the user's message."""
    system: str | None = None
    """A system message for each prompt that has none. It implies `chat`."""
    environment: Any = None
    """A function of the messages so far and the record. It gives the next messages, or None to end."""
    concurrency: Annotated[int, Field(ge=0, le=4096), FREE] = 64
    """The most calls of your functions at once, in each process. With 0, the main thread makes each."""
    timeout: Annotated[PositiveFloat | None, FREE] = 600.0
    """The seconds that one such call may take, unless `concurrency` is 0."""
    completions_every: Annotated[NonNegativeInt, FREE] = 100
    """Steps between completions that are logged; 0 for never."""
    cache_tokens: Annotated[Size, FREE] = 65_536
    """Bounds the cache: each shard of the batch writes this many, over `seq_len`, rows at once."""

    def __post_init__(self) -> None:
        if self.environment is not None:
            object.__setattr__(self, "environment", function_name(self.environment, "objective.environment"))

    @property
    def row_metrics(self) -> list[str]:
        """What a batch tells of each episode, only to be logged."""
        return ["length", "truncated", *(["turns"] if self.environment else [])]

    def functions(self) -> tuple[Any, ...]:
        return (self.environment,) if self.environment else ()
