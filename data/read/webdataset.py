"""WebDataset tars. The members `KEY.txt` and `KEY.json` are the fields `txt` and `json` of a record."""

import io
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from treadle.data.read import compression, records
from treadle.data.read.base import Records
from treadle.data.read.fields import Fields, choose_fields
from treadle.data.read.nested import MISSING, dig, top_name
from treadle.data.read.raw import BLOCK, Blocks, Damaged, Fault, Piece, reading
from treadle.data.rules import RECORD_LIMIT
from treadle.errors import InputError
from treadle.storage import Location

_USUAL = ("txt", "text", "json.text", "json.messages")
_TEXTS = ("txt", "text", "json")
IMAGES = ("jpg", "jpeg", "png", "webp", "gif", "bmp")
_MEDIA = {"jpg", "jpeg", "png", "webp", "gif", "wav", "flac", "mp3", "mp4"}


class WebDataset(Records):
    format = "WebDataset"
    unit = "sample"
    done = 0
    reads_images = False
    key = ""
    """The latest sample's."""

    def divide(self, size: int) -> list[Piece]:
        return [self.piece]

    def is_of_images(self) -> bool:
        """Whether its first samples have a member such as `KEY.jpg`, so that it is not plain text."""
        return any(_MEDIA & {*IMAGES} & record.keys() for record in self._sample(None))

    def _choose_fields(self, sample: list[Any], wanted: str | None) -> Fields:
        if sample and not wanted:
            names = list(dict.fromkeys(name for record in sample for name in record))
            wanted = next(
                (p for p in _USUAL if any(dig(record, p) is not MISSING for record in sample)), None
            )
            texts = [name for name in names if name.rpartition(".")[2] in ("txt", "text")]
            if not wanted or _MEDIA & set(names) or len(texts) > 1:
                raise InputError(
                    f"{self.piece.path} is not a WebDataset of one text a sample: its members end in "
                    f"{', '.join(names[:10])}. Name the one to read with --text-field (data.text_field in a "
                    "config), or unpack it if it is an archive of files."
                    + (
                        " Its images need a model with a vision encoder."
                        if any(n in IMAGES for n in names)
                        else ""
                    )
                )
        return choose_fields(sample, wanted, str(self.piece.path))

    def _records(self, blocks: Blocks, fields: Fields | None) -> Iterator[tuple[int, Any] | Fault]:
        number, key = 0, None
        record: dict[str, Any] = {}
        fault = None
        try:
            for own_key, name, member, tar in self._members(blocks.piece):
                if own_key != key or name in record:
                    if number:
                        yield fault or (number, record)
                    number, key, record, fault = number + 1, own_key, {}, None
                    self.key = key.lstrip("/")
                used = any(top_name(path, [name]) for path in fields) if fields else name.endswith(_TEXTS)
                used |= self.reads_images and name.rpartition(".")[2] in IMAGES
                try:
                    record[name] = _content(name, member, tar) if used else b""
                except ValueError as error:
                    record[name] = b""  # Until the fields are chosen, no member's fault matters.
                    fault = (
                        Fault(number, f"in {member.name}, {error}") if fields or self.reads_images else None
                    )
        except (Damaged, tarfile.TarError) as error:
            # The record in hand may be whole, and damage to the next header does not make it less so.
            if number and not fault and all(top_name(path, list(record)) for path in fields or ()):
                yield number, record
            reason = (
                str(error) if isinstance(error, Damaged) else f"the file is truncated or damaged ({error})"
            )
            yield Fault(max(1, number), reason, hides=True)
            return
        if number:
            yield fault or (number, record)

    def _members(self, piece: Piece) -> Iterator[tuple[str, str, tarfile.TarInfo, tarfile.TarFile]]:
        """Each member's key and field name."""
        with reading(piece.path) as file:
            stream = compression.decompress(file)
            with _Tar.open(fileobj=stream, mode="r|", ignore_zeros=True, bufsize=BLOCK // 16) as tar:
                while member := tar.next():
                    tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                    self.done = min(piece.size, file.tell())
                    folder, _, base = member.name.rpartition("/")
                    key, _, name = base.partition(".")
                    if key and not member.isdir() and not (key.startswith("__") and base.endswith("__")):
                        inner, _, last = name.lower().rpartition(".")
                        packed = inner and f".{last}" in compression.SUFFIXES
                        yield f"{folder}/{key}", inner if packed else name.lower(), member, tar


def has_images(path: Location) -> bool:
    """Whether `path` is a tar that, with no field named, can only be meant as images and their text."""
    with suppress(Damaged), reading(path) as file:
        head = compression.decompress(file).read(512)
        return head[257:262] == b"ustar" and WebDataset(Piece(path, 0), head, False).is_of_images()
    return False


def _content(name: str, member: tarfile.TarInfo, tar: tarfile.TarFile) -> Any:
    """Raises ValueError with a reason for a person."""
    if not member.isfile():
        raise ValueError("there is a link in place of the text")
    try:
        file: Any = tar.extractfile(member)
        raw = file.read(RECORD_LIMIT + 1)
        raw = compression.decompress(io.BufferedReader(io.BytesIO(raw))).read(RECORD_LIMIT + 1)
    except compression.errors() as error:
        raise Damaged(f"the file is truncated or damaged ({error})") from None
    if name.rpartition(".")[2] in IMAGES:
        return raw
    if len(raw) > RECORD_LIMIT:
        raise ValueError(f"the text is over the limit of {RECORD_LIMIT >> 20} MiB")
    if name.endswith("json"):
        return records.parse_json(raw)
    try:
        return io.TextIOWrapper(io.BytesIO(raw), "utf-8-sig").read()
    except UnicodeDecodeError:
        return raw  # Its user will say so.


class _Header(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive, or passes over it."""

    @classmethod
    def fromtarfile(cls, tar: Any) -> Self:
        try:
            header = super().fromtarfile(tar)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]  # Zeros, with which an archive ends.
            tar.ended = True
            raise
        except tarfile.HeaderError as error:
            if tar.ended and isinstance(error, tarfile.EmptyHeaderError):  # type: ignore[attr-defined]
                raise
            raise OSError(f"{error} at byte {tar.offset:,}") from None
        tar.ended = False
        return header


class _Tar(tarfile.TarFile):
    tarinfo, ended = _Header, False
