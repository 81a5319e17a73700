"""Image files as people save them, read by Pillow. A fault is a ValueError, worded for a person."""

import io
import re
import warnings

import numpy as np
from PIL import Image, ImageOps

from treadle.data.limits import RECORD_LIMIT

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
