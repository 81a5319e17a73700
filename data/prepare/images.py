"""Checks each record's images, and writes them into its shard as they are encoded."""

from collections.abc import Iterator

import numpy as np

from treadle.data.chat.forms import Chat
from treadle.data.chat.pairs import Pair
from treadle.data.images.decode import checked
from treadle.data.images.marks import marking, places_of
from treadle.data.images.records import ImageReader, NamedImage
from treadle.data.prepare.finetuning import encode_record
from treadle.data.read.base import Item, Reader
from treadle.data.read.fields import Completion
from treadle.data.rules import Doubt
from treadle.data.store.dataset import ShardWriter
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError


class ImageWriter:
    def __init__(self, field: str | None, tokenizer: Tokenizer, writer: ShardWriter, *, strict: bool) -> None:
        self._field, self._tokenizer, self._writer, self._strict = field, tokenizer, writer, strict
        self._images: list[NamedImage] = []

    def read(self, reader: Reader, text_field: str | None) -> Iterator[Item]:
        """As the reader's own `read`. It keeps the images of the latest record for `encode`."""
        for item, self._images in ImageReader(reader, text_field, self._field).read():  # noqa: B020
            yield item

    def encode(self, record: Completion | Chat | Pair, document: int) -> tuple[np.ndarray, np.ndarray]:
        """As `encode_record`, for the shard's `document`. Nothing is written unless all of it is sound."""
        counts, stored = self._writer.counts, []
        for name, encoded in self._images:
            try:
                stored.append(checked(encoded, strict=self._strict))
            except InputError:
                raise
            except Doubt as doubt:
                raise Doubt(f"the image {name} {doubt}", doubt.fix, skippable=True) from None
            except ValueError as error:
                raise ValueError(f"the image {name} {error}") from None
        ids, mask = encode_record(record, marking(self._tokenizer), counts, strict=self._strict)
        places = places_of(ids, len(stored), self._tokenizer)
        for number, (place, image, checked_image) in enumerate(
            zip(places, stored, self._images, strict=True)
        ):
            counts.update(images=1, image_bytes=len(image), images_converted=image is not checked_image.value)
            entry = [document, place - number, counts["image_bytes"]]
            self._writer.write_checked("images", np.frombuffer(image, np.uint8))
            self._writer.write_checked("places", np.array(entry, "<u8"))
        return np.delete(ids, places), np.delete(mask, places)
