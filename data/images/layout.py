"""What a model asks of its images: their pixels, and the tokens that stand for each in a row."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from treadle.data.source import Array
from treadle.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class ImageLayout:
    size: int
    """Each image is stretched to a square of this many pixels a side."""
    tokens: int
    """How many placeholders stand for one image."""
    placeholder: int
    """Their id, which no text may give. With the byte tokenizer 255 serves, since UTF-8 never has it."""
    before: str = ""
    """Text before an image's placeholders. It may spell special tokens, and is outside the loss."""
    after: str = ""
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    """Of red, green and blue, on a scale of 0 to 1."""
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    resample: Literal["bilinear", "bicubic", "lanczos"] = "bilinear"
    per_row: int = 1
    """The most images that a row holds."""

    def ids(self, tokenizer: Tokenizer) -> list[int]:
        """What a row holds for one image."""
        before, after = (tokenizer.encode(text, special=True) for text in (self.before, self.after))
        return [*before, *[self.placeholder] * self.tokens, *after]

    def array(self, slots: int | None = None) -> Array:
        """A batch's `images`, with room for `per_row`, or `slots`, in each row."""
        return Array((slots or self.per_row, self.size, self.size, 3), np.float32)
