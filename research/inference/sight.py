"""Prompts with images.

Each image goes through the encoder once, before any text is read. Its outputs become rows of a table, which
the prompt names by ids past the vocabulary. So the generator cuts, shares and forks such prompts as any others.
"""

import io
import os
import zlib
from collections.abc import Iterator, Sequence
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
from treadle.research.inference.passes import Passes
from treadle.research.inference.prompts import Encoded, encode_prompt, is_one_prompt, require_utf8
from treadle.research.inference.shapes import bucket
from treadle.research.inference.tiles import tiles_of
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
    def __init__(self, passes: Passes, layout: ImageLayout, tokenizer: Tokenizer):
        self._passes, self._layout, self._tokenizer = passes, layout, tokenizer
        network, self._model = passes.network, passes.network.model
        self._everywhere = NamedSharding(network.mesh, PartitionSpec())

        def see(weights: Weights, images: jax.Array) -> jax.Array:
            context = Context(images[:, 0, 0], compute=network.compute)
            return network.bind(weights).module.see(images, context)

        self._see = passes.compile(see, out_shardings=self._everywhere)

    def __call__(
        self, weights: Weights, prompts: Sequence[Any], images: Sequence[Any]
    ) -> tuple[list[Encoded], dict[str, jax.Array]]:
        """The prompts, and the arrays that the model needs to read them. `images` has an entry for each."""
        files = [_files(prompt, own) for prompt, own in zip(prompts, images, strict=True)]
        plain = [self._plain(prompt, len(own)) for prompt, own in zip(prompts, files, strict=True)]
        shown: dict[decode.File, _Shown] = {}

        def views() -> Iterator[np.ndarray]:
            """One image at a time, so that their pixels are never all in memory."""
            end = 0
            for file in dict.fromkeys(file for own in files for file in own):
                pixels, ids = self._look(file)
                start, end = end, end + len(pixels) * self._layout.tokens
                shown[file] = _Shown(ids, range(start, end), zlib.crc32(pixels.tobytes()))
                yield from pixels

        features = list(self._features(weights, views()))
        if not features:
            return plain, {}
        table = np.concatenate(features).reshape(-1, self._model.width)
        table = np.pad(table, ((0, bucket(len(table)) - len(table)), (0, 0)))
        encoded = [self._placed(each, [shown[file] for file in own]) for each, own in zip(plain, files, strict=True)]
        return encoded, {"features": jax.make_array_from_callback(table.shape, self._everywhere, table.__getitem__)}

    def _plain(self, prompt: Any, count: int) -> Encoded:
        """With each image as training has it."""
        if not count:
            return Encoded.of(*encode_prompt(prompt, self._tokenizer))
        if not is_one_prompt(prompt) or not isinstance(prompt, str | list | tuple):
            raise InputError("A prompt with images is text or a chat's messages. Give one of those.")
        chat = not isinstance(prompt, str)
        given = [*map(dict, prompt)] if chat else require_utf8(prompt, "prompt")
        ids = marks.encode_prompt(given, count, self._layout, self._tokenizer)
        if ids.count(self._layout.placeholder) != count * self._layout.tokens:
            raise InputError(
                f"The prompt's text gives the id {self._layout.placeholder}, which holds the place of images. "
                "Change the text, or model.vision.token."
            )
        ends = encode_prompt("", self._tokenizer)[1]
        return Encoded.of(ids, ends | turn_ends(self._tokenizer) if chat else ends)

    def _look(self, file: decode.File) -> tuple[np.ndarray, list[int]]:
        own = self._layout.ids(self._tokenizer)
        if not (edge := self._model.vision.tile_edge):
            return decode.pixels([file], self._layout), own
        tiles = tiles_of(decode.picture(file), edge, self._layout, self._tokenizer)
        return tiles.pixels, tiles.ids + own

    def _features(self, weights: Weights, views: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        size = self._passes.shards * max(1, self._passes.tokens // self._model.vision.patches)
        while some := list(islice(views, size)):
            yield np.asarray(self._see(weights, np.stack(some + some[:1] * (size - len(some)))))[: len(some)]

    def _placed(self, plain: Encoded, shown: list[_Shown]) -> Encoded:
        if not shown:
            return plain
        layout, ids = self._layout, list(plain.ids)
        own = layout.ids(self._tokenizer)
        starts = np.flatnonzero(np.equal(ids, layout.placeholder))[:: layout.tokens] - own.index(layout.placeholder)
        for start, image in reversed([*zip(starts, shown, strict=True)]):
            ids[start : start + len(own)] = image.ids
        if len(ids) > self._passes.context:
            raise InputError(
                f"With its {plural(len(shown), 'image')} the prompt has {len(ids):,} tokens, and the model's "
                f"context is {self._passes.context:,}. Shorten it, or raise seq_len."
            )
        rows = (first_feature(self._model) + row for image in shown for row in image.rows)
        read = [next(rows) if each == layout.placeholder else each for each in ids]
        return Encoded(ids, plain.ends, read, ids + [image.checksum for image in shown])


def _files(prompt: Any, given: Any) -> list[decode.File]:
    """A prompt's images: those `given` beside it, or else those that its messages name."""
    named: list[Any] = []
    if isinstance(prompt, list | tuple):
        marks.without_parts(list(prompt), named)
    listed = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if named and listed:
        raise InputError("The messages name their images, and `images` gives others. Leave one out.")
    return [_file(each) for each in named or listed]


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
