"""What cuDNN's attention builds on each generation of GPUs, and the memory that its backward pass asks for.

`make test-cudnn` holds both to the real library. Shapes are [rows, positions, heads, width].
"""

import math
from dataclasses import dataclass

from treadle.parallel.cluster.gpus import BLACKWELL, HOPPER

Shape = tuple[int, ...]

WORKSPACE = 2 << 30  # The most that a call spends on listing documents, or on being deterministic.
WIDEST = 256
LATENT = (192, 128)  # Of unequal widths for keys and values, cuDNN has kernels for DeepSeek's alone.


@dataclass(frozen=True)
class Limits:
    generation: int
    deterministic: bool

    def widths(self, keys: int, values: int) -> tuple[int, int]:
        """The widths to which keys and values are padded."""
        if values <= LATENT[1] < keys <= LATENT[0]:
            return LATENT
        return max(keys, values), max(keys, values)

    def differentiates(self, keys: int, values: int) -> bool:
        """Whether there is a backward pass for these widths. The forward pass takes up to 256 anywhere."""
        widths = self.widths(keys, values)
        if self.generation == HOPPER or max(widths) <= 128:
            return True
        return self.generation == BLACKWELL and widths == LATENT

    @property
    def keeps_scores(self) -> bool:
        """Whether the backward pass holds the gradient of every score, in order to sum them in one order."""
        return self.deterministic and self.generation != BLACKWELL

    @property
    def differentiates_tiles(self) -> bool:
        """Whether the backward pass takes an array for a mask."""
        return not (self.deterministic and self.generation == BLACKWELL)

    def differentiates_lists(self, keys: int, values: int) -> bool:
        """Whether the backward pass should be given a list of sequences, for widths that it has.

        A list makes values as wide as keys. With scores kept, each sequence would hold a whole row's, and
        only Hopper builds that at all.
        """
        return self.differentiates(max(keys, values), max(keys, values)) and not self.keeps_scores

    def scores_bytes(self, rows: int, heads: int, queries: int, keys: int) -> int:
        if not self.keeps_scores:
            return 0
        return 2 * rows * heads * math.prod(-(-length // 128) * 128 for length in (queries, keys))

    def bytes_per_sequence(self, q: Shape, k: Shape) -> int:
        """The most that one more sequence in a list adds to `workspace`. No less than its queries in fp32."""
        q, k = (1, *q[1:]), (1, *k[1:])
        added = self.workspace(q, k, k, sequences=3) - self.workspace(q, k, k, sequences=2)
        return max(added, 4 * math.prod(q))

    def workspace(self, q: Shape, k: Shape, v: Shape, sequences: int | None = None) -> int:
        """The bytes that a backward call asks for. A forward call asks for next to none."""
        (rows, queries, heads, key_width), keys, value_width = q, k[1], v[3]
        modern = self.generation in (
            HOPPER,
            BLACKWELL,
        )  # Any other runs kernels that were written for Ampere.
        # Their sequences share the rows' buffers. Otherwise each has buffers as long as a row.
        shared = bool(sequences) and modern and key_width % 16 == 0
        count = sequences or rows
        copies = rows if shared else count
        total = 4 * count * heads * queries + self.scores_bytes(count, heads, queries, keys)
        if not self.deterministic:  # The gradient of the queries is summed in fp32.
            total += 4 * copies * heads * queries * key_width * (1 if modern else 2)
        if k[2] < heads:  # Each query head has its own gradients of keys and values, which are summed later.
            in_fp32 = shared or (self.deterministic and self.generation == BLACKWELL)
            total += (4 if in_fp32 else 2) * copies * heads * keys * (key_width + value_width)
        return total
