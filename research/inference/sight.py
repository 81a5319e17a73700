"""Prompts with images.

Each image goes through the encoder once, before any text is read. Its outputs become rows of a table, which
the prompt names by ids past the vocabulary. So the generator cuts and shares such prompts as any others.
"""

import io
import math
import os
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from PIL import Image, ImageOps

from treadle.data.chat.encode import turn_ends
from treadle.data.images import decode, marks
from treadle.data.images.layout import ImageLayout
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.research.huggingface.vision import EDGE
from treadle.research.inference.passes import Passes, bucket
from treadle.research.inference.prompts import encode_prompt, is_one_prompt, require_utf8
from treadle.research.inference.samples import Encoded
from treadle.research.model.config import image_layout
from treadle.research.model.context import Context
from treadle.research.model.vision import first_feature
from treadle.research.model.weights import Weights
from treadle.terminal import plural


class _Shown(NamedTuple):
    """One image of the prompts."""

    ids: list[int]
    """Those of its tiles, if it has any, and then its own."""
    rows: range
    """Its rows in the table."""
    checksum: int


class Sight:
    """The encoder of the model that `passes` runs."""

    def __init__(self, passes: Passes):
        self._passes, self._model, network = passes, passes.network.model, passes.network
        self._vision = self._model.vision
        self._placeholder = self._vision.placeholder(self._model.vocab_size)
        self._everywhere = NamedSharding(network.mesh, PartitionSpec())

        def see(weights: Weights, images: jax.Array) -> jax.Array:
            context = Context(images[:, 0, 0], compute=network.compute)
            return network.bind(weights).module.see(images, context)

        self._see = passes.compile(see, out_shardings=self._everywhere)

    def arrays(self, tokens_BxT: np.ndarray, images: Any) -> dict[str, np.ndarray]:
        """Pixels that are already normalized, as a batch has them."""
        pixels, per_image = np.asarray(images), self._vision.tokens
        if pixels.dtype.kind in "iu" or pixels.ndim != 5:
            raise InputError("logits takes normalized pixels, as floats: [batch, image, height, width, 3].")
        for row, count in enumerate((tokens_BxT == self._placeholder).sum(1)):
            if count % per_image or count > per_image * pixels.shape[1]:
                raise InputError(
                    f"Row {row} has {count} placeholders for {plural(pixels.shape[1], 'image')}. "
                    f"Give the id {self._placeholder} {per_image} times for each."
                )
        return {"images": pixels.astype(np.float32)}

    def encode(
        self, weights: Weights, prompts: list[Any], images: Any, tokenizer: Tokenizer
    ) -> tuple[list[Encoded], dict[str, jax.Array]]:
        """The prompts, and the arrays that the model needs to read them. `images` has an entry for each."""
        images = [None] * len(prompts) if images is None else images
        if not isinstance(images, list | tuple | np.ndarray) or len(images) != len(prompts):
            raise InputError(f"images must be a list with an entry for each of the {len(prompts)} prompts.")
        layout = image_layout(self._model, tokenizer)
        assert layout
        files = [_files(prompt, own) for prompt, own in zip(prompts, images, strict=True)]
        plain = [
            _plain(prompt, len(own), layout, tokenizer) for prompt, own in zip(prompts, files, strict=True)
        ]
        shown: dict[decode.File, _Shown] = {}

        def views() -> Iterator[np.ndarray]:
            """One image at a time, so that their pixels are never all in memory."""
            end = 0
            for file in dict.fromkeys(file for own in files for file in own):
                pixels, ids = self._look(file, layout, tokenizer)
                start, end = end, end + len(pixels) * layout.tokens
                shown[file] = _Shown(ids, range(start, end), zlib.crc32(pixels.tobytes()))
                yield from pixels

        features = list(self._features(weights, views()))
        if not features:
            return plain, {}
        table = np.concatenate(features).reshape(-1, self._model.width)
        table = np.pad(table, ((0, bucket(len(table)) - len(table)), (0, 0)))
        encoded = [
            self._placed(prompt, [shown[file] for file in own], layout.ids(tokenizer))
            for prompt, own in zip(plain, files, strict=True)
        ]
        placed = jax.make_array_from_callback(table.shape, self._everywhere, table.__getitem__)
        return encoded, {"features": placed}

    def _look(
        self, file: decode.File, layout: ImageLayout, tokenizer: Tokenizer
    ) -> tuple[np.ndarray, list[int]]:
        if not (edge := self._vision.tile_edge):
            return decode.pixels([file], layout), layout.ids(tokenizer)
        return tiles_of(decode.picture(file), edge, layout, tokenizer)

    def _features(self, weights: Weights, views: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        size = self._passes.shards * max(1, self._passes.tokens // self._vision.patches)
        while some := list(islice(views, size)):
            yield np.asarray(self._see(weights, np.stack(some + some[:1] * (size - len(some)))))[: len(some)]

    def _placed(self, plain: Encoded, shown: list[_Shown], own: list[int]) -> Encoded:
        """`plain` has `own` for each of its images."""
        if not shown:
            return plain
        ids, placeholder = list(plain.ids), self._placeholder
        starts = np.flatnonzero(np.equal(ids, placeholder))[:: self._vision.tokens] - own.index(placeholder)
        for start, image in reversed([*zip(starts, shown, strict=True)]):
            ids[start : start + len(own)] = image.ids
        if len(ids) > self._passes.context:
            raise InputError(
                f"With its {plural(len(shown), 'image')} the prompt has {len(ids):,} tokens, and the model's "
                f"context is {self._passes.context:,}. Shorten it, or raise seq_len."
            )
        rows = (first_feature(self._model) + row for image in shown for row in image.rows)
        read = [next(rows) if token == placeholder else token for token in ids]
        return Encoded(ids, plain.ends, read, ids + [image.checksum for image in shown])


def _plain(prompt: Any, count: int, layout: ImageLayout, tokenizer: Tokenizer) -> Encoded:
    """With each image as training has it."""
    if not count:
        if marks.SPELLED in str(prompt):
            raise InputError(f"A prompt has {marks.SPELLED} and no image. Give one, or take that out.")
        return Encoded.of(*encode_prompt(prompt, tokenizer))
    if not is_one_prompt(prompt) or not isinstance(prompt, str | list | tuple):
        raise InputError("A prompt with images is text or a chat's messages. Give one of those.")
    chat = not isinstance(prompt, str)
    given = (
        require_utf8(prompt, "prompt") if isinstance(prompt, str) else [dict(message) for message in prompt]
    )
    ids = marks.encode_prompt(given, count, layout, tokenizer)
    if ids.count(layout.placeholder) != count * layout.tokens:
        raise InputError(
            f"The prompt's text gives the id {layout.placeholder}, which holds the place of images. "
            "Change the text, or model.vision.token."
        )
    ends = encode_prompt("", tokenizer)[1]
    return Encoded.of(ids, ends | turn_ends(tokenizer) if chat else ends)


def _files(prompt: Any, given: Any) -> list[decode.File]:
    """A prompt's images: those `given` beside it, or else those that its messages name."""
    named: list[Any] = []
    if isinstance(prompt, list | tuple):
        marks.without_parts(list(prompt), named)
    listed = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if named and listed:
        raise InputError("The messages name their images, and `images` gives others. Leave one out.")
    return [_file(image) for image in named or listed]


def _file(image: Any) -> decode.File:
    if isinstance(image, str | os.PathLike | bytes):
        return image
    grey_or_colour = isinstance(image, np.ndarray) and image.ndim > 1 and image.shape[2:] in ((), (3,), (4,))
    if grey_or_colour and image.dtype == np.uint8 and image.size:
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        raise InputError(
            f"An image cannot be this {type(image).__name__}. Give a path, a file's bytes, a PIL image, or a "
            "uint8 array of [height, width] or [height, width, 3]."
        )
    image = ImageOps.exif_transpose(image)
    image = image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "HSV") else image
    image.save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def tiles_of(
    image: Image.Image, edge: int, layout: ImageLayout, tokenizer: Tokenizer
) -> tuple[np.ndarray, list[int]]:
    """Normalized views, float32[views, size, size, 3], and the ids that stand for them all in a prompt.

    The longer side is scaled to `edge`, and then both to whole tiles. Each resizing rounds the pixels, so
    one in place of the two would give others than the processor's.
    """
    size, resample = layout.size, Image.Resampling[layout.resample.upper()]
    width, height = _scaled(image.size, edge)
    even = (width, height + height % 2) if image.width >= image.height else (width + width % 2, height)
    image = image.resize((max(1, even[0]), max(1, even[1])), resample)
    columns, rows = (math.ceil(side / size) for side in _scaled(image.size, math.ceil(edge / size) * size))
    columns, rows = max(1, columns), max(1, rows)
    image = image.resize((columns * size, rows * size), resample)

    views, ids, text = [], [], ""
    for row, column in np.ndindex(rows, columns) if rows * columns > 1 else ():
        views.append(image.crop((column * size, row * size, (column + 1) * size, (row + 1) * size)))
        marker = f"{text}{EDGE}<row_{row + 1}_col_{column + 1}>"
        ids += tokenizer.encode(marker, special=True) + [layout.placeholder] * layout.tokens
        text = "\n" if column + 1 == columns else ""
    ids += tokenizer.encode("\n\n") if views else []
    views.append(image.resize((size, size), resample))
    mean, std = np.array([layout.mean, layout.std], np.float32)
    return (np.array(views, np.float32) / 255 - mean) / std, ids + layout.ids(tokenizer)


def _scaled(sides: tuple[int, int], longer: int) -> tuple[int, int]:
    """A width and a height in the same ratio, rounded down."""
    ratio = sides[0] / sides[1]
    return (longer, int(longer / ratio)) if ratio >= 1 else (int(longer * ratio), longer)
