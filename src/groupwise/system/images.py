"""Read an image as a viewer shows it, and know it again by its content."""

import base64
import hashlib
import io
import os
import re
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import unquote

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageCms, UnidentifiedImageError
from PIL.Image import Transpose

from groupwise.errors import UsageError, first_line
from groupwise.system.spool import is_spooled
from groupwise.types import DIGEST_CHARACTERS, Image

MOST_PIXELS = 80_000_000
MOST_BYTES = 256 * 10**6
_SIGNATURES = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM....\0\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(?:avi[fs]|m[is]f1)",
    "PPM": rb"P[1-6]\s",
}
FORMATS = tuple(_SIGNATURES)
"""Pillow reads others, but some of those by starting another program."""

_JPEGS = ("JPEG", "MPO")  # Many phones write the second, which adds a preview to a JPEG.
_TO_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
"""By EXIF orientation. Pillow's `exif_transpose` also rewrites the tags, and fails on odd ones."""
_TURNED_ON_ITS_SIDE = (5, 6, 7, 8)
_TOO_LARGE = f"has over {MOST_PIXELS // 10**6} million pixels. Scale it down."
_UNKNOWN_FORMAT = f"is in none of the formats {', '.join(FORMATS)}. Convert it."
_DECODING_ERRORS = (
    *(OSError, ValueError, SyntaxError, EOFError, LookupError, TypeError, RuntimeError),
    *(struct.error, ImageCms.PyCMSError),
)


class BadImage(UsageError):
    """Its message goes on from the image's name, as in "is missing. Correct its path."."""


def read_image(source: str) -> Image:
    """Check the image at an absolute path or in a data URL, and digest it. No pixel is kept."""
    with _opened(content := content_of(source)) as picture:
        if picture.format not in _JPEGS:
            shown = as_shown(picture)
            return Image(_digest_of_pixels(shown), *shown.size, source)
        width, height = picture.size
        if _orientation(picture) in _TURNED_ON_ITS_SIDE:
            width, height = height, width
        picture.draft(None, (1, 1))  # An eighth of the size finds the same damage, far sooner.
        as_shown(picture)
        # Saving a JPEG again changes its pixels, so they would find few more copies than its bytes.
        return Image(_digest(content), width, height, source)


def pixels(image: Image) -> PIL.Image.Image:
    """Return an image in RGB. Refuse one whose file has changed since `read_image`."""
    with _named(image), _opened(content := content_of(image.source)) as picture:
        shown = as_shown(picture)
        digest = _digest(content) if picture.format in _JPEGS else _digest_of_pixels(shown)
        if digest != image.digest:
            raise BadImage("has changed since it was first read. Put it back.")
    return shown


def thumbnail(image: Image, side: int) -> bytes:
    """Return a WebP file of the image, at most `side` pixels wide and high."""
    with _named(image), _opened(content_of(image.source)) as picture:
        picture.draft(None, (side, side))
        (shown := as_shown(picture)).thumbnail((side, side))
        shown.save(file := io.BytesIO(), "WEBP", quality=70, method=2)
    return file.getvalue()


def as_object(image: Image) -> PIL.Image.Image:
    """Return the image as `datasets` would: upright, but in its own mode.

    Unless it has to be turned, it is not decoded until its pixels are used.
    """
    with _named(image), _damage_named():
        picture = PIL.Image.open(io.BytesIO(file_of(image)), formats=FORMATS)
        # Pillow turns a TIFF itself, and would decode a PNG to look for EXIF after its pixels.
        if "exif" not in picture.info or _orientation(picture) not in _TO_UPRIGHT:
            return picture
        return _upright(picture)


def shown_url(image: Image) -> str:
    """Return a data URL in which any server finds what a viewer shows."""
    shown = pixels(image)
    with _opened(content := file_of(image)) as picture:
        is_plain = picture.mode in ("RGB", "L") and _orientation(picture) not in _TO_UPRIGHT
        is_sent_as_it_is = is_plain and picture.format in _JPEGS  # It would be a far larger PNG.
    return data_url(content if is_sent_as_it_is else as_png(shown))


def is_embedded(image: Image) -> bool:
    """Return whether the image has no file that outlasts this process."""
    return image.source.startswith("data:") or is_spooled(image.source)


def file_of(image: Image) -> bytes:
    """Return the bytes from which an image was read."""
    with _named(image):
        return content_of(image.source)


def content_of(source: str) -> bytes:
    """Return the bytes at an absolute path or in a data URL."""
    if source.startswith("data:"):
        header, _, encoded = source.partition(",")
        if not header.endswith(";base64"):
            raise BadImage("is a data URL without base64. Encode it so.")
        try:
            return base64.b64decode(unquote(encoded).encode("ascii"), altchars=b"-_")
        except ValueError as error:
            raise BadImage(f"is not valid base64: {error}. Encode it again.") from error
    if not os.path.isfile(source):  # A pipe or a device might never end.
        raise BadImage("is missing. Correct its path.")
    try:
        if (size := os.path.getsize(source)) > MOST_BYTES:
            raise BadImage(f"has over {MOST_BYTES // 10**6} MB. Scale it down.")
        with open(source, "rb") as file:
            return file.read(size)  # Nor need a file in /proc, whose size is 0.
    except OSError as error:
        raise BadImage(f"cannot be read: {error.strerror}.") from error


def format_of(content: bytes) -> str | None:
    """Return which of `FORMATS` a file's first bytes announce, if any."""
    return next((n for n, start in _SIGNATURES.items() if re.match(start, content, re.S)), None)


def data_url(content: bytes, media_type: str | None = None) -> str:
    media_type = media_type or f"image/{(format_of(content) or 'unknown').lower()}"
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def as_png(picture: PIL.Image.Image) -> bytes:
    """Return a picture in memory as a file's bytes, with the pixels that a viewer shows."""
    if picture.width * picture.height > MOST_PIXELS:
        raise BadImage(_TOO_LARGE)
    with _damage_named():
        as_shown(picture).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def as_shown(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Return a copy in 8-bit RGB with no metadata: upright, and on white if it is transparent."""
    picture = _upright(picture)
    if picture.mode.startswith(("I", "F")):
        picture = _in_eight_bits(picture)
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        screen = ImageCms.createProfile("sRGB")
        inks = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        picture = ImageCms.profileToProfile(picture, inks, screen, outputMode="RGB") or picture
    if picture.has_transparency_data:
        paper = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(paper, picture.convert("RGBA"))
    shown = picture.convert("RGB")
    shown.info = {}
    return shown


def _orientation(picture: PIL.Image.Image) -> int:
    orientation = picture.getexif().get(ExifTags.Base.Orientation)
    return orientation if isinstance(orientation, int) else 1


def _upright(picture: PIL.Image.Image) -> PIL.Image.Image:
    picture.load()  # This turns a TIFF, and removes its tag.
    if (turn := _TO_UPRIGHT.get(_orientation(picture))) is None:
        return picture
    turned = picture.transpose(turn)
    for metadata in ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"):
        turned.info.pop(metadata, None)  # The next reader would turn it again.
    return turned


def _in_eight_bits(picture: PIL.Image.Image) -> PIL.Image.Image:
    """Scale a deep grey picture, which Pillow's `convert` would clip at 255."""
    levels = np.nan_to_num(np.asarray(picture, np.float32))
    # Floats and 32-bit integers have no set range, so white is the first usual one that holds all.
    whites = {"F": (1, 255), "I": (255,)}.get(picture.mode, ())
    white = next((white for white in whites if levels.max() <= white), 65535)
    grey = (levels * (255 / white)).clip(0, 255).round().astype(np.uint8)
    if (transparent := picture.info.get("transparency")) is not None:
        grey[levels == transparent] = 255
    return PIL.Image.fromarray(grey)


@contextmanager
def _opened(content: bytes) -> Iterator[PIL.Image.Image]:
    """Yield a picture whose header has been checked, and whose pixels are yet to be decoded."""
    if not format_of(content):
        raise BadImage(_UNKNOWN_FORMAT)
    with _damage_named(), PIL.Image.open(io.BytesIO(content), formats=FORMATS) as picture:
        if picture.width * picture.height > MOST_PIXELS:
            raise BadImage(_TOO_LARGE)
        if picture.format not in _JPEGS and getattr(picture, "is_animated", False):
            raise BadImage("has several pages or frames. Save each that counts as its own image.")
        yield picture


class _PillowSilenced:
    """Ignores Pillow's warnings while any thread is inside. `catch_warnings` serves only one."""

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._undo.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module=r"PIL\.")
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


_pillow_silenced = _PillowSilenced()


@contextmanager
def _damage_named() -> Iterator[None]:
    try:
        with _pillow_silenced:
            yield
    except UsageError:
        raise
    except PIL.Image.DecompressionBombError as error:
        raise BadImage(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise BadImage("is damaged: its header cannot be read. Save it again.") from error
    except _DECODING_ERRORS as error:
        raise BadImage(f"is damaged: {first_line(error).rstrip('.')}. Save it again.") from error


@contextmanager
def _named(image: Image) -> Iterator[None]:
    """Raise a fault in an image that was once sound as a whole sentence."""
    try:
        yield
    except BadImage as error:
        raise UsageError(f"The image {image.source:.200} {error}") from error


def _digest_of_pixels(shown: PIL.Image.Image) -> str:
    return _digest(repr(shown.size).encode() + shown.tobytes())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGEST_CHARACTERS]
