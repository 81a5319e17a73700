"""Encoded images to a model's pixels. Pillow checks and converts files, and one DALI pipeline decodes."""

import functools
import importlib
import io
import os
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from treadle.data.images.layout import ImageLayout
from treadle.data.rules import OR_LENIENT, RECORD_LIMIT, Doubt
from treadle.errors import InputError

MOST_PIXELS = 2**26
_DECODED = ("JPEG", "PNG", "WEBP")  # By DALI.
_CONVERTED = ("GIF", "BMP")
_DAMAGE = ("Corrupt JPEG data", "Premature end", "Inconsistent progression")  # How libjpeg's reports begin.
_SEGMENT = re.compile(rb"\xff([^\x00\x01\xd0-\xd9\xff])(..)", re.DOTALL)  # A JPEG marker that has a length.
_TOO_LARGE = f"is over the limit of {MOST_PIXELS:,} pixels"


def upright(encoded: bytes) -> Image.Image:
    """The first frame in 8-bit RGB, turned as its EXIF says. What is transparent lies on white."""
    return _rgb(_load(encoded))


def for_dali(encoded: bytes) -> bytes:
    """`encoded` itself where DALI gives the pixels of `upright`, and else those pixels as a PNG."""
    image = _load(encoded, small=True)
    # Pillow also finds an orientation in XMP and in a PNG's text, where DALI does not look.
    turned = image.getexif().get(0x0112, 1) != 1 and not (image.format == "JPEG" and _in_exif(image))
    plain = image.mode in ("RGB", "L", "P", "1", "CMYK") and not image.has_transparency_data
    animated = image.format != "MPO" and getattr(image, "is_animated", False)
    if image.format not in _CONVERTED and plain and not (turned or animated or _is_deep(encoded)):
        return encoded
    converted = io.BytesIO()
    Image.fromarray(np.asarray(upright(encoded))).save(
        converted, "PNG", compress_level=3
    )  # With no metadata.
    return converted.getvalue()


def jpeg_damage(encoded: bytes) -> str | None:
    """What libjpeg reports of a JPEG that decodes all the same, with grey or noise for what it lost.

    Pillow hides these reports, and DALI only prints them.
    """
    if not encoded.startswith(b"\xff\xd8"):
        return None
    import simplejpeg  # GPU images lack it, and text needs none.

    try:
        simplejpeg.decode_jpeg(_bare(encoded), "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        if any(start in str(error) for start in _DAMAGE):
            return str(error)
    return None


def _bare(jpeg: bytes) -> bytes:
    """Without its metadata. libjpeg reports only the first fault, and one there harms no pixel."""
    kept, at = [jpeg[:2]], 2
    while (segment := _SEGMENT.search(jpeg, at)) and segment[1] != b"\xda":  # Which starts the pixels.
        at = segment.start() + 2 + int.from_bytes(segment[2])
        if segment[1] < b"\xe0":
            kept.append(jpeg[segment.start() : at])
    return b"".join(kept) + jpeg[segment.start() if segment else at :]


def _load(encoded: bytes, *, small: bool = False) -> Image.Image:
    """With `small`, a JPEG is read to its end but decoded at an eighth of its size."""
    if len(encoded) > RECORD_LIMIT:
        raise ValueError(f"is over the limit of {RECORD_LIMIT >> 20} MiB")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(encoded), formats=_DECODED + _CONVERTED)
            if image.width * image.height <= MOST_PIXELS:
                image.draft(None, (1, 1) if small else None)
                image.load()
                image.getexif()
                return image
    except Image.DecompressionBombError:
        pass
    except Image.UnidentifiedImageError:
        raise ValueError("is not a JPEG, PNG, WebP, GIF or BMP file" if encoded else "is empty") from None
    except Exception as error:  # Each of Pillow's formats fails in a way of its own.
        raise ValueError(f"is truncated or damaged ({error})") from None
    raise ValueError(_TOO_LARGE)


def _rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip at 255.
        deep = np.asarray(image)
        clear = deep == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(clear, 255, deep >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _in_exif(image: Image.Image) -> bool:
    exif = Image.Exif()
    exif.load(image.info.get("exif", b""))
    return exif.get(0x0112) in range(2, 9)


def _is_deep(encoded: bytes) -> bool:
    """Whether it is a PNG of 16 bits, which Pillow opens as 8 if it has colour."""
    return encoded.startswith(b"\x89PNG") and encoded[24] == 16


_AT_ONCE = 32  # Images that the host holds at their full size.
File = str | os.PathLike[str] | bytes


class View(NamedTuple):
    """A part of an image. Corners are (y, x) from 0 to 1, and a `start` to the right of `end` mirrors it."""

    encoded: bytes | None
    """None gives zeros."""
    start: Sequence[float] = (0, 0)
    end: Sequence[float] = (1, 1)


def dali() -> Any:
    try:
        return importlib.import_module("nvidia.dali")
    except (ImportError, OSError) as error:
        raise InputError(
            f"Images need DALI, which does not load ({error}). On Linux, run: pip install nvidia-dali-cuda120"
        ) from None


def picture(file: File) -> Image.Image:
    """A file, or its bytes, as the upright RGB image that training would see."""
    return _named(_whole_picture, file)


def pixels(images: Sequence[File], layout: ImageLayout) -> np.ndarray:
    """float32[len(images), size, size, 3]: each file, or its bytes, as a validation batch has it."""
    return on_host([View(_named(checked, file)) for file in images], layout)


def checked(encoded: bytes, *, strict: bool = True) -> bytes:
    """What to store, once Pillow and DALI have both decoded it. Raises ValueError with a reason.

    Without `strict`, an image passes with damage that its decoder reports and gets over.
    """
    stored = for_dali(encoded)
    if not _decodes(stored):
        raise ValueError("is damaged (DALI cannot decode it)")
    if strict:
        _check_jpeg(encoded)
        # Pillow converted it, and checks neither a PNG's checksums nor that it has all its rows.
        if stored is not encoded and encoded.startswith(b"\x89PNG") and not _decodes(encoded):
            raise _damaged("libpng cannot decode it")
    return stored


def _whole_picture(encoded: bytes) -> Image.Image:
    image = upright(encoded)
    _check_jpeg(encoded)
    return image


def _check_jpeg(encoded: bytes) -> None:
    if report := jpeg_damage(encoded):
        raise _damaged(report)


def _damaged(report: str) -> Doubt:
    return Doubt(f"is damaged ({report})", f"Replace it. {OR_LENIENT}", skippable=True)


def _decodes(encoded: bytes) -> bool:
    try:
        _host(None).run([np.frombuffer(encoded, np.uint8)])
    except RuntimeError:
        return False
    return True


def on_host(views: Sequence[View], layout: ImageLayout) -> np.ndarray:
    """float32[len(views), size, size, 3]."""
    pixels = np.zeros((len(views), layout.size, layout.size, 3), np.float32)
    used = [at for at, view in enumerate(views) if view.encoded is not None]
    for first in range(0, len(used), _AT_ONCE):
        some = used[first : first + _AT_ONCE]
        pixels[some] = _host(layout).run(*_inputs([views[at] for at in some], layout))
    return pixels


def on_device(
    batches: Iterator[Sequence[View]], layout: ImageLayout, count: int, gpu: int | None, threads: int
) -> Iterator[Any]:
    """For each batch of `count` views, a JAX array as `on_host` gives. DALI reads two batches ahead."""
    from nvidia.dali.plugin.jax import data_iterator

    def pipeline() -> Any:
        source = (_inputs(views, layout) for views in batches)
        return _graph(layout, gpu is not None, *dali().fn.external_source(source, num_outputs=4))

    build: Callable = data_iterator(pipeline, output_map=["images"])
    iterator = build(batch_size=count, num_threads=threads, device_id=gpu, prefetch_queue_depth=2)
    return (next(iterator)["images"] for _ in iter(int, 1))


def _graph(layout: ImageLayout | None, on_gpu: bool, encoded: Any, *settings: Any) -> Any:
    """It has no random operator. With no `layout`, it only decodes."""
    fn, types = dali().fn, dali().types
    # Without fancy upsampling, the GPU's colours would differ from the CPU's by many levels at each edge.
    decoded = fn.decoders.image(encoded, device="mixed" if on_gpu else "cpu", jpeg_fancy_upsampling=True)
    if layout is None:
        return decoded
    start, end, mean = settings
    kinds = {"bilinear": types.INTERP_LINEAR, "bicubic": types.INTERP_CUBIC, "lanczos": types.INTERP_LANCZOS3}
    box = {"roi_start": start, "roi_end": end, "roi_relative": True}
    resized = fn.resize(decoded, size=[layout.size] * 2, interp_type=kinds[layout.resample], **box)
    return fn.crop_mirror_normalize(
        resized, mean=mean, std=[255.0 * x for x in layout.std], output_layout="HWC"
    )


def _inputs(views: Sequence[View], layout: ImageLayout) -> list[Any]:
    """An unused slot is one black pixel, from which no mean is taken."""
    mean = 255 * np.array(layout.mean)
    return [
        [np.frombuffer(view.encoded or _one_pixel(), np.uint8) for view in views],
        np.array([view.start for view in views], np.float32),
        np.array([view.end for view in views], np.float32),
        np.array([mean * bool(view.encoded) for view in views], np.float32),
    ]


@functools.cache
def _one_pixel() -> bytes:
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class _Host:
    """The pipeline on the CPU, run on demand by any thread."""

    def __init__(self, layout: ImageLayout | None) -> None:
        self._layout, self._lock = layout, threading.Lock()
        self._pipeline: Any = None

    def run(self, *inputs: Any) -> np.ndarray:
        named = {f"input{number}": array for number, array in enumerate(inputs)}
        with self._lock:
            pipeline, self._pipeline = self._pipeline, None  # One that has failed cannot run again.
            if pipeline is None:
                threads = min(8, os.cpu_count() or 1) if self._layout else 1
                pipeline = dali().Pipeline(_AT_ONCE, threads, device_id=None, prefetch_queue_depth=1)
                with pipeline:
                    sources = [dali().fn.external_source(name=name) for name in named]
                    pipeline.set_outputs(_graph(self._layout, False, *sources))
            [output], self._pipeline = pipeline.run(**named), pipeline
            return np.array(output.as_tensor())


_host = functools.lru_cache(maxsize=4)(_Host)


def _named(function: Callable[[bytes], Any], file: File) -> Any:
    name = "The image" if isinstance(file, bytes) else os.fspath(file)
    try:
        if not isinstance(file, bytes):
            with Path(file).expanduser().open("rb") as opened:
                file = opened.read(RECORD_LIMIT + 1)
        return function(file)
    except OSError as error:
        raise InputError(f"Cannot read the image {name}: {error.strerror}. Check the path.") from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{name} {error}. Give another.") from None
