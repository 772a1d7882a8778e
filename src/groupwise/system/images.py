"""Read an image as a viewer shows it, and know it again by its content."""

import base64
import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageCms, ImageOps, UnidentifiedImageError

from groupwise.errors import UsageError, first_line
from groupwise.types import DIGEST_CHARACTERS, Image

MOST_PIXELS = 80_000_000
MOST_BYTES = 256 * 10**6
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""Pillow reads others, but some of those by starting another program."""

_JPEGS = ("JPEG", "MPO")  # Many phones write the second, which adds a preview to a JPEG.
_TURNED_ON_ITS_SIDE = (5, 6, 7, 8)
_TOO_LARGE = f"has over {MOST_PIXELS // 10**6} million pixels. Scale it down."


class BadImage(UsageError):
    """Its message goes on from the image's name, as in "is missing. Correct its path."."""


def read_image(source: str) -> Image:
    """Check the image at an absolute path or in a data URL, and digest it. No pixel is kept."""
    with _opened(content := content_of(source)) as picture:
        if picture.format not in _JPEGS:
            shown = as_shown(picture)
            return Image(_digest_of_pixels(shown), *shown.size, source)
        width, height = picture.size
        if picture.getexif().get(ExifTags.Base.Orientation) in _TURNED_ON_ITS_SIDE:
            width, height = height, width
        picture.draft(None, (1, 1))  # An eighth of the size finds the same damage, far sooner.
        picture.load()
        # Saving a JPEG again changes its pixels, so they would find few more copies than its bytes.
        return Image(_digest(content), width, height, source)


def pixels(image: Image) -> PIL.Image.Image:
    """Return an image in RGB. Refuse one whose file has changed since `read_image`."""
    try:
        with _opened(content := content_of(image.source)) as picture:
            shown = as_shown(picture)
            digest = _digest(content) if picture.format in _JPEGS else _digest_of_pixels(shown)
        if digest != image.digest:
            raise BadImage("has changed since it was first read. Put it back.")
    except BadImage as error:
        raise UsageError(f"The image {image.source:.200} {error}") from error
    return shown


def content_of(source: str) -> bytes:
    """Return the bytes at an absolute path or in a data URL."""
    if source.startswith("data:"):
        try:
            return base64.b64decode(source.partition(";base64,")[2])
        except ValueError as error:
            raise BadImage(f"is not valid base64: {error}. Encode it again.") from error
    if not os.path.isfile(source):  # A pipe or a device might never end.
        raise BadImage("is missing. Correct its path.")
    try:
        if os.path.getsize(source) > MOST_BYTES:
            raise BadImage(f"has over {MOST_BYTES // 10**6} MB. Scale it down.")
        return Path(source).read_bytes()
    except OSError as error:
        raise BadImage(f"cannot be read: {error.strerror}.") from error


def data_url(content: bytes, media_type: str = "application/octet-stream") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def as_png(picture: PIL.Image.Image) -> bytes:
    """Return a picture in memory as a file's bytes, with the pixels that a viewer shows."""
    if picture.width * picture.height > MOST_PIXELS:
        raise BadImage(_TOO_LARGE)
    with _damage_named():
        as_shown(picture).save(file := io.BytesIO(), "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


def as_shown(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Return a copy in 8-bit RGB: upright, and on white where it is transparent."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):  # Pillow would clip these at 255, and not scale them.
        white = 1.0 if picture.mode == "F" else 65535.0
        levels = np.asarray(picture, np.float32) * (255 / white)
        picture = PIL.Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        picture = ImageCms.profileToProfile(picture, inks, screen, outputMode="RGB") or picture
    if picture.has_transparency_data:
        paper = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(paper, picture.convert("RGBA"))
    return picture if picture.mode == "RGB" else picture.convert("RGB")


@contextmanager
def _opened(content: bytes) -> Iterator[PIL.Image.Image]:
    """Yield a picture whose header has been checked, and whose pixels are yet to be decoded."""
    with _damage_named(), PIL.Image.open(io.BytesIO(content), formats=FORMATS) as picture:
        if picture.width * picture.height > MOST_PIXELS:
            raise BadImage(_TOO_LARGE)
        if picture.format not in _JPEGS and getattr(picture, "is_animated", False):
            raise BadImage("has several pages or frames. Save each that counts as its own image.")
        yield picture


@contextmanager
def _damage_named() -> Iterator[None]:
    try:
        yield
    except BadImage:
        raise
    except PIL.Image.DecompressionBombError as error:
        raise BadImage(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise BadImage(f"is in none of the formats {', '.join(FORMATS)}. Convert it.") from error
    except (OSError, ValueError, SyntaxError, EOFError, ImageCms.PyCMSError) as error:
        raise BadImage(f"is damaged: {first_line(error).rstrip('.')}. Save it again.") from error


def _digest_of_pixels(shown: PIL.Image.Image) -> str:
    return _digest(repr(shown.size).encode() + shown.tobytes())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGEST_CHARACTERS]
