"""A model that takes next to no time to trace, for tests that open many runs."""

from dataclasses import dataclass

import jax
from flax import nnx


class Table(nnx.Module):
    def __init__(self, vocab_size, rngs):
        self.embed = nnx.Param(jax.random.normal(rngs.params(), (vocab_size, 8)), axes=("vocab", "embed"))
        self.out = nnx.Linear(8, vocab_size, rngs=rngs)

    def __call__(self, tokens, context):
        return self.out(context.dropout(self.embed[...][tokens], 0.1))


@dataclass(frozen=True)
class Bigram:
    vocab_size: int | None = None

    def build(self, rngs):
        return Table(self.vocab_size, rngs)
