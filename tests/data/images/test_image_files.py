import contextlib
import io
import struct
import sys
import zlib
from dataclasses import replace

import numpy as np
import pytest
from captioned import LAYOUT, drawn, encoded, levels_from
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

from treadle.data.images.decode import View, checked, on_host, picture, pixels
from treadle.errors import InputError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="DALI has wheels for Linux only")
KINDS = ["JPEG", "PNG", "WEBP"]


def png(width, height, depth, colour, rows):
    """Written by the specification, since Pillow writes neither 16 bits of colour nor a false size."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks = [b"IHDR" + header, b"IDAT" + data, b"IEND"]
    framed = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("kind", "mode", "options", "kept"),
    [
        *((kind, mode, {}, True) for kind in KINDS for mode in ("RGB", "L")),
        ("JPEG", "RGB", {"progressive": True}, True),
        ("JPEG", "CMYK", {}, True),
        ("WEBP", "RGB", {"lossless": True}, True),
        ("PNG", "P", {}, True),
        ("PNG", "1", {}, True),
        ("GIF", "P", {}, False),
        ("BMP", "RGB", {}, False),
        *((kind, "RGB", {"save_all": True, "append_images": [drawn(1)]}, False) for kind in ("PNG", "WEBP")),
        ("MPO", "RGB", {"save_all": True, "append_images": [drawn(1)]}, True),
    ],
)
def test_each_format_and_mode_gives_pillows_pixels(kind, mode, options, kept):
    file = encoded(drawn(0).convert(mode), kind, **options)
    assert levels_from(pixels([file], LAYOUT)[0], Image.open(io.BytesIO(file)).convert("RGB")) < 1
    assert (checked(file) == file) == kept


@pytest.mark.parametrize("resample", ["bilinear", "bicubic", "lanczos"])
def test_shrinking_noise_is_antialiased_by_the_filter_that_the_model_names(resample):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 130, 3), dtype=np.uint8))
    layout = replace(LAYOUT, size=48, resample=resample)
    assert levels_from(pixels([encoded(noise)], layout)[0], noise, layout) < 0.7


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("orientation", [0, *range(2, 10)])
def test_a_photograph_is_turned_as_its_exif_says(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    file = encoded(drawn(0), kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    assert levels_from(pixels([file], LAYOUT)[0], expected) < 1
    assert picture(file).tobytes() == expected.tobytes()


def test_an_orientation_in_xmp_counts_too():
    (info := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", 'tiff:Orientation="3"')
    assert levels_from(pixels([encoded(drawn(0), pnginfo=info)], LAYOUT)[0], drawn(0).rotate(180)) < 1


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("WEBP", "RGBA")])
def test_what_is_transparent_lies_on_white(kind, mode):
    image = drawn(0).convert(mode)
    image.putalpha(drawn(1).convert("L"))
    values = np.asarray(image.convert("RGBA"), float)
    expected = values[..., :3] * values[..., 3:] / 255 + 255 - values[..., 3:]
    found = pixels([encoded(image, kind, lossless=True)], LAYOUT)[0]
    assert levels_from(found, Image.fromarray(expected.round().astype(np.uint8))) < 1


def test_a_palettes_transparent_colour_is_white():
    file = encoded(Image.new("RGB", (5, 5), "black").convert("P"), transparency=0)
    assert levels_from(pixels([file], LAYOUT)[0], Image.new("RGB", (5, 5), "white")) < 0.01


@pytest.mark.parametrize(("mode", "colour"), [("L", 0), ("RGB", 2)])
def test_16_bits_are_scaled_and_not_clipped(mode, colour):
    image = drawn(0).convert(mode)
    file = png(*image.size, 16, colour, (np.asarray(image, int) * 256 + 99).astype(">u2"))
    assert levels_from(pixels([file], LAYOUT)[0], image.convert("RGB")) < 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "is not a JPEG, PNG, WebP"),
        *((encoded(drawn(0), kind)[:-60], "truncated or damaged") for kind in KINDS),
        (encoded(drawn(0))[:-13] + b"?" + encoded(drawn(0))[-12:], "DALI cannot decode it"),
        (png(9000, 9000, 8, 2, []), "over the limit of 67,108,864 pixels"),
        (png(10**5, 10**5, 8, 2, []), "over the limit of 67,108,864 pixels"),
        (None, "Cannot read the image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    if content is not None:
        (tmp_path / "cat.jpg").write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        pixels([tmp_path / "cat.jpg"], LAYOUT)
    assert "cat.jpg" in str(error.value)


def jpeg(mode="RGB", **options):
    return encoded(drawn(0, (200, 120)).convert(mode), "JPEG", **options)


QUIRKS = {
    "none": lambda file: file,
    "an unknown JFIF revision": lambda file: file.replace(b"JFIF\0\1", b"JFIF\0\3"),
    "bytes after the end": lambda file: file + b"trailer",
    "a thumbnail": lambda file: file[:2] + b"\xff\xe2" + (2 + len(file)).to_bytes(2) + file + file[2:],
}


@pytest.mark.parametrize("quirk", QUIRKS)
@pytest.mark.parametrize("whole", [jpeg(), jpeg("L"), jpeg("CMYK"), jpeg(progressive=True)], ids=range(4))
def test_a_jpeg_that_lost_data_is_refused_and_a_harmless_quirk_is_not(whole, quirk):
    cut = QUIRKS[quirk](whole[: whole.rindex(b"\xff\xda") + 40] + b"\xff\xd9")
    assert checked(file := QUIRKS[quirk](whole)) == file
    assert checked(cut, strict=False) == cut
    with pytest.raises(ValueError, match="premature end"):
        checked(cut)
    with pytest.raises(InputError, match="premature end"):
        picture(cut)


def test_a_png_that_is_converted_is_held_to_its_checksums():
    file = bytearray(encoded(drawn(0).convert("RGBA")))
    file[-13] ^= 1
    with pytest.raises(ValueError, match="damaged"):
        checked(bytes(file))


@given(st.sampled_from(KINDS), st.integers(0, 10**4), st.integers(0, 255), st.booleans())
def test_whatever_damage_passes_the_check_also_passes_the_feed(kind, place, byte, cut):
    file = bytearray(encoded(drawn(0), kind))
    place %= len(file)
    file[place : None if cut else place + 1] = [byte]
    stored = None
    with contextlib.suppress(ValueError):
        stored = checked(bytes(file))
    found = on_host([View(stored)], LAYOUT)
    assert np.isfinite(found).all() and found.any() == (stored is not None)
