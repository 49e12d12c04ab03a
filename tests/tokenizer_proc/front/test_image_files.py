"""A picture as people really save it gives what a viewer shows, or a message that says why not."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from vision_models import as_file, picture

from stretto.client.images import with_data_urls
from stretto.protocol.errors import RequestError
from stretto.tokenizer_proc.front.images.decoding import decode
from stretto.tokenizer_proc.front.images.jobs import from_base64

PICTURE = picture(0, (64, 48))
PIXELS = np.asarray(PICTURE)
GREY = PIXELS[..., 0]
ORIENTATION = 0x0112


def assert_shows(data, expected, tolerance=0):
    found = np.asarray(decode(data)).astype(int)
    expected = expected if expected.ndim == 3 else np.dstack([expected] * 3)
    assert found.shape == expected.shape and np.abs(found - expected).mean() <= tolerance


def png(width, height, depth, colour_type, rows):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    body = zlib.compress(b"".join(b"\0" + row for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", body) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("kind", "options", "tolerance"),
    [
        *((kind, {}, 0) for kind in ("PNG", "BMP", "TIFF")),
        ("WEBP", {"lossless": True}, 0),
        ("WEBP", {"quality": 95}, 4),
        ("JPEG", {"quality": 95, "progressive": True}, 4),
        ("MPO", {"quality": 95, "save_all": True, "append_images": [picture(1)]}, 4),  # a phone's
        ("GIF", {"save_all": True, "append_images": [picture(1, (64, 48))]}, 8),
        ("PNG", {"save_all": True, "append_images": [picture(1, (64, 48))]}, 0),
    ],
)
def test_formats_and_first_frames(kind, options, tolerance):
    assert_shows(as_file(PICTURE, kind, **options), PIXELS, tolerance)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (3, np.rot90(PIXELS, 2)),
        (6, np.rot90(PIXELS)),
        (8, np.rot90(PIXELS, -1)),
        (2, PIXELS[:, ::-1]),
    ],
)
def test_exif_orientation(kind, orientation, stored):
    (exif := Image.Exif())[ORIENTATION] = orientation
    options = {} if kind == "TIFF" else {"quality": 95}
    assert_shows(as_file(Image.fromarray(stored), kind, exif=exif, **options), PIXELS, 4)


def test_transparency_is_white():
    clear = np.indices(GREY.shape)[1] < 20
    alpha = np.where(clear, 0, 255).astype(np.uint8)
    hidden = np.where(clear[..., None], 0, PIXELS).astype(np.uint8)  # black, as most tools leave it
    on_white = np.where(clear[..., None], 255, PIXELS)
    assert_shows(as_file(Image.fromarray(np.dstack([hidden, alpha]))), on_white)
    assert_shows(as_file(Image.fromarray(np.dstack([hidden[..., 0], alpha]))), on_white[..., 0])
    assert_shows(as_file(Image.fromarray(hidden), transparency=(0, 0, 0)), on_white, 1)
    indexed = Image.fromarray(clear.astype(np.uint8))
    indexed.putpalette([200, 0, 0, 0, 0, 0])
    for kind in ("GIF", "PNG"):
        expected = np.where(clear[..., None], 255, [200, 0, 0])
        assert_shows(as_file(indexed, kind, transparency=1), expected)


def test_grey_cmyk_and_16_bits():
    assert_shows(as_file(Image.fromarray(GREY)), GREY)
    assert_shows(as_file(Image.fromarray(GREY > 128)), (GREY > 128) * 255)
    assert_shows(as_file(PICTURE.convert("CMYK"), "JPEG", quality=95), PIXELS, 4)
    for kind in ("PNG", "TIFF"):
        assert_shows(as_file(Image.fromarray(GREY.astype(np.uint16) * 257), kind), GREY)
    rows = [row.tobytes() for row in (PIXELS.astype(np.uint16) * 257).astype(">u2")]
    assert_shows(png(64, 48, 16, 2, rows), PIXELS)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not a file of these formats: PNG, JPEG"),
        (b"%PDF-1.7", "not a file of these formats"),
        (
            b"%!PS-Adobe-3.0 EPSF-3.0\n",
            "not a file of these formats",
        ),  # Pillow would run Ghostscript
        (as_file(PICTURE)[:900], "broken file.*truncated"),
        (as_file(PICTURE, "JPEG")[:700], "broken file.*truncated"),
        (png(20_000, 20_000, 1, 0, []), "20000 by 20000 pixels"),
        (as_file(Image.fromarray(GREY.astype(np.float32)), "TIFF"), "floating-point"),
    ],
    ids=range(7),
)
def test_refusals(data, reason):
    with pytest.raises(RequestError, match=reason):
        decode(data)


def test_base64_as_it_is_really_written():
    data = bytes(range(250, 256)) + b"?"
    for text in (b"+vv8/f7/Pw==", b"-vv8_f7_Pw", b"+vv8\r\n/f7/\nPw==", b"%2Bvv8%2Ff7%2FPw%3D%3D"):
        assert from_base64(text) == data


@pytest.mark.parametrize("mode", ["RGB", "CMYK", "I;16", "P"])
def test_the_sdk_sends_a_pil_image_as_it_is_shown(mode):
    image = (
        Image.fromarray(GREY.astype(np.uint16) * 257) if mode == "I;16" else PICTURE.convert(mode)
    )
    image.getexif()[ORIENTATION] = 6
    expected = GREY if mode == "I;16" else np.asarray(image.convert("RGB"))
    url = with_data_urls({"image_data": image})["image_data"]
    assert_shows(from_base64(url.partition(",")[2].encode()), np.rot90(expected, -1))
