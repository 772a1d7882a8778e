"""Image files, against pixels that are worked out by hand."""

import base64
import io
import os
import random
import signal
import struct
import subprocess
import sys
import warnings
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from groupwise import UsageError
from groupwise.system.images import (
    BadImage,
    as_object,
    as_png,
    data_url,
    pixels,
    read_image,
    shown_url,
    thumbnail,
)

ORIENTATION = 0x0112
UPRIGHT = {
    1: [[1, 2, 3], [4, 5, 6]],
    2: [[3, 2, 1], [6, 5, 4]],
    3: [[6, 5, 4], [3, 2, 1]],
    4: [[4, 5, 6], [1, 2, 3]],
    5: [[1, 4], [2, 5], [3, 6]],
    6: [[4, 1], [5, 2], [6, 3]],
    7: [[6, 3], [5, 2], [4, 1]],
    8: [[3, 6], [2, 5], [1, 4]],
}
"""From the EXIF standard, which names the sides on which the first row and column belong."""


def saved(picture, format="PNG", **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def read(content):
    return read_image(data_url(content))


def row_of(mode, *values):
    picture = PIL.Image.new(mode, (len(values), 1))
    for place, value in enumerate(values):
        picture.putpixel((place, 0), value)
    return picture


def noise(side=64):
    return PIL.Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side * side))


def from_url(url):
    return PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_every_orientation_is_turned_once(format):
    def blocks(picture):
        """Each block of 8 by 8 has one grey, which a JPEG keeps."""
        return (np.asarray(picture.convert("L"))[4::8, 4::8] / 40).round().tolist()

    stored = PIL.Image.fromarray(np.kron(UPRIGHT[1], np.full((8, 8), 40)).astype(np.uint8))
    for orientation, expected in UPRIGHT.items():
        (exif := PIL.Image.Exif())[ORIENTATION] = orientation
        image = read(content := saved(stored, format, exif=exif))
        assert (image.width, image.height) == (8 * len(expected[0]), 8 * len(expected))
        in_memory = read(as_png(PIL.Image.open(io.BytesIO(content))))
        small = PIL.Image.open(io.BytesIO(thumbnail(image, 24)))
        for form in (pixels(image), pixels(in_memory), as_object(image), small):
            assert blocks(form) == expected
            assert form.getexif().get(ORIENTATION, 1) == 1
        assert blocks(from_url(shown_url(image))) == expected


def paletted():
    picture = row_of("P", 0, 1, 2)
    picture.putpalette([200, 0, 0, 0, 100, 0, 0, 0, 0])
    return picture


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        # On white, a fifth of 0 and four fifths of 255 make 204.
        (
            saved(row_of("RGBA", (9, 8, 7, 255), (255, 0, 0, 51), (0, 0, 0, 0))),
            [(9, 8, 7), (255, 204, 204), (255, 255, 255)],
        ),
        (saved(row_of("LA", (0, 51), (10, 255))), [(204,) * 3, (10,) * 3]),
        (
            saved(paletted(), transparency=bytes([255, 0, 51])),
            [(200, 0, 0), (255,) * 3, (204,) * 3],
        ),
        (saved(paletted(), "GIF", transparency=2), [(200, 0, 0), (0, 100, 0), (255,) * 3]),
        (
            saved(row_of("RGB", (1, 2, 3), (4, 5, 6)), transparency=(1, 2, 3)),
            [(255,) * 3, (4, 5, 6)],
        ),
        (
            saved(row_of("CMYK", (255, 0, 0, 0), (0, 0, 0, 255), (0, 51, 0, 0)), "TIFF"),
            [(0, 255, 255), (0, 0, 0), (255, 204, 255)],
        ),
        (saved(row_of("CMYK", (255, 0, 0, 0)), "JPEG", quality=100), [(0, 255, 255)]),
        (saved(row_of("I;16", 255, 257 * 100, 65535)), [(1,) * 3, (100,) * 3, (255,) * 3]),
        (saved(row_of("I;16", 7, 0), transparency=7), [(255,) * 3, (0,) * 3]),
        (saved(row_of("F", 0.2, 1.0), "TIFF"), [(51,) * 3, (255,) * 3]),
        (saved(row_of("F", 1.0, 200.0), "TIFF"), [(1,) * 3, (200,) * 3]),
        (saved(row_of("1", 0, 1), "BMP"), [(0,) * 3, (255,) * 3]),
    ],
    ids=lambda value: "" if isinstance(value, list) else value[:4].hex(),
)
def test_colours_are_a_viewers(content, expected):
    assert list(map(tuple, np.asarray(pixels(read(content)))[0].tolist())) == expected


def test_a_digest_goes_by_what_is_seen():
    forms = [saved(noise(), format, lossless=True) for format in ("PNG", "WEBP", "BMP", "PPM")]
    assert len({read(content).digest for content in forms}) == 1
    wide, tall = (read(saved(PIL.Image.new("L", size))) for size in ((2, 1), (1, 2)))
    assert wide.digest != tall.digest


def claiming(width, height):
    """Return a small PNG whose header gives this size."""
    content = saved(row_of("L", 0))
    header = content[12:16] + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (saved(noise(), "JPEG")[:-500], "is damaged: image file is truncated"),
        (saved(noise())[:-500], "is damaged"),
        (saved(noise())[:12], "is damaged"),
        (saved(row_of("CMYK", 0), "JPEG", icc_profile=b"no profile"), "is damaged"),
        (claiming(9_000, 9_000), "has over 80 million pixels"),
        (claiming(10_000, 10_000), "has over 80 million pixels"),  # Pillow warns of this.
        (claiming(10**6, 10**6), "has over 80 million pixels"),
        (saved(noise(), "GIF", save_all=True, append_images=[noise().rotate(90)]), "several pages"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "is in none of the formats"),
        (b"", "is in none of the formats"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_no_warning(content, fault):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(BadImage, match=fault):
            read(content)
        warnings.warn("This one is the caller's.", stacklevel=1)
    assert len(caught) == 1


def test_a_file_that_changes_or_goes_is_noticed():
    noise().save("a.png")
    image = read_image(os.path.abspath("a.png"))
    noise().rotate(90).save("a.png")
    with pytest.raises(UsageError, match=r"a\.png has changed since it was first read"):
        pixels(image)
    os.remove("a.png")
    with pytest.raises(UsageError, match=r"a\.png is missing"):
        pixels(image)


def test_a_photograph_goes_to_a_server_as_it_is():
    content = saved(noise(), "JPEG")
    expected = f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"
    assert shown_url(read(content)) == expected


SPOOLING = """
import sys
from groupwise.system.spool import spooled
print(spooled(b"content", ".png"), flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_temporary_files_go_at_exit_or_after_a_kill_with_the_next_process(tmp_path):
    def start():
        process = subprocess.Popen(
            [sys.executable, "-c", SPOOLING],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"TMPDIR": str(tmp_path)},
        )
        return process, Path(process.stdout.readline().strip())

    (killed, left), (running, in_use) = start(), start()
    killed.send_signal(signal.SIGKILL)
    killed.communicate()
    assert left.read_bytes() == b"content"
    later, _ = start()
    assert (left.exists(), in_use.exists()) == (False, True)
    for process in (running, later):
        process.communicate()
    assert not list(tmp_path.iterdir())
