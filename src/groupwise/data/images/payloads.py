"""Read one image, in whichever form a row gives it. Nothing is ever fetched."""

import os
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import PIL.Image

from groupwise.data.images.row_image import RowImage
from groupwise.system.images import BadImage, as_png, content_of, format_of, read_image
from groupwise.system.spool import is_spooled, spooled
from groupwise.types import Image

REMEMBERED_FILES = 4096
"""A file that is among this many of the latest is not read again."""

_KEYS = ("bytes", "image", "image_url", "base64", "data", "path", "url", "source")
"""Where a part or a cell holds its image, or holds another mapping that does."""
_IMAGE_NAME = re.compile(r"\.(?:png|jpe?g|jfif|gif|webp|bmp|tiff?|avif|hei[cf]|p[bgp]m)$", re.I)
_FILE_NAME = re.compile(rf"{_IMAGE_NAME.pattern}|\.(?:mp[34]|wav|flac)$", re.I)
_REMOTE = re.compile(r"(?!file:)[a-z][a-z\d+.-]+://|\\\\|//", re.I)
_BARE_BASE64 = re.compile(r"(?:iVBORw0KGgo|/9j/|UklGR|R0lGOD)[\w+/=\s-]{32}")
"""The start of a PNG, a JPEG, a WebP or a GIF."""


@dataclass(frozen=True)
class Origin:
    """Where a data set's paths lead."""

    folder: str = ""
    """What a relative path starts from. By default that is the working folder."""
    within: tuple[str, ...] = ()
    """If any are given, the only folders whose files the rows may name."""

    @classmethod
    def beside(cls, file: Path) -> Self:
        return cls(os.path.realpath(file.parent))


def payload_of(given: Any) -> tuple[Any, bool]:
    """Return the image within a part or a cell, and whether that is `datasets`' Image feature.

    A part that holds none gives None.
    """
    is_feature = False
    while isinstance(given, Mapping):
        is_feature |= "bytes" in given
        key = next((key for key in _KEYS if _is_given(given.get(key))), None)
        given = key and given[key]
        if key in ("base64", "data") and isinstance(given, str) and not given.startswith("data:"):
            given = f"data:;base64,{given}"
    return given, is_feature


def _is_given(value: Any) -> bool:
    return value is not None and not (isinstance(value, str | bytes) and not value)


def is_picture(value: Any) -> bool:
    """Return whether a value, or the first in a list, is an image itself and not its name."""
    payload, _ = payload_of(value[0] if isinstance(value, list) and value else value)
    if isinstance(payload, str):
        return payload.startswith("data:image/") or bool(_BARE_BASE64.match(payload))
    return isinstance(payload, PIL.Image.Image) or (
        isinstance(payload, bytes) and format_of(payload) is not None
    )


def named_file(value: Any, origin: Origin) -> str | None:
    """Return the path of an image that a value, or the first in a list, names. It may be gone."""
    payload, _ = payload_of(value[0] if isinstance(value, list) and value else value)
    name = os.fsdecode(payload).strip() if isinstance(payload, str | os.PathLike) else ""
    with suppress(BadImage):
        return _absolute(name, origin) if _IMAGE_NAME.search(name) else None
    return None


def is_image_text(value: Any, folder: str) -> bool:
    """Return whether a cell's text is meant as an image, even if it is one that cannot be read."""
    if not isinstance(value, str):
        return False
    text = value.strip()
    if text.startswith(("data:", "file:", "http://", "https://")) or _BARE_BASE64.match(text):
        return True
    if _FILE_NAME.search(text):
        return True
    if not os.path.isfile(path := os.path.join(folder, text)):
        return False
    try:
        with open(path, "rb") as file:
            return format_of(file.read(min(16, os.path.getsize(path)))) is not None
    except OSError:
        return False


def row_image(payload: Any, is_feature: bool, origin: Origin) -> RowImage:
    """Check and digest an image. If it is embedded, its bytes move to a temporary file."""
    if isinstance(payload, RowImage):
        return payload
    if isinstance(payload, PIL.Image.Image):
        with _lock_for(id(payload)):  # Rows may share one that has yet to be decoded.
            payload = as_png(payload)
    elif isinstance(payload, str) and (text := payload.strip()).startswith("data:"):
        payload = content_of(text)
    elif isinstance(payload, str) and _BARE_BASE64.match(text) and not _FILE_NAME.search(text):
        payload = content_of(f"data:;base64,{text}")

    if isinstance(payload, bytes | bytearray | memoryview):
        content = bytes(payload)
        path = spooled(content, f".{(format_of(content) or 'unknown').lower()}")
    elif isinstance(payload, str | os.PathLike):
        path = _absolute(os.fsdecode(payload).strip(), origin)
    else:
        kind = "a mapping with no bytes or path" if payload is None else type(payload).__name__
        raise BadImage(f"is given as {kind}. Give a path, bytes, a data URL or a PIL image.")
    return RowImage(_read_file(path), is_feature or is_spooled(path))


def _absolute(name: str, origin: Origin) -> str:
    if name.startswith("file:") and (url := urlsplit(name)).netloc in ("", "localhost"):
        name = unquote(url.path)
    if _REMOTE.match(name) or name.startswith("file:"):
        raise BadImage("is a URL, and is never fetched. Download it, and give the file's path.")
    path = os.path.abspath(os.path.join(origin.folder, name))
    if "\\" in name and not os.path.exists(path):  # As Windows writes it.
        path = os.path.abspath(os.path.join(origin.folder, name.replace("\\", "/")))
    if origin.within and not any(map(Path(path).is_relative_to, origin.within)):
        raise BadImage(
            "is a path on this machine, which a data set from the Hub may not name. Download the "
            "rows with their images, and give that file as the data."
        )
    return path


def _read_file(path: str) -> Image:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return read_image(path)  # It says what is wrong.
    with _lock_for(path):  # Rows that share an image are often next to each other.
        return _read_version(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=256)
def _lock_for(source: str | int) -> threading.Lock:
    return threading.Lock()


@lru_cache(maxsize=REMEMBERED_FILES)
def _read_version(path: str, *version: int) -> Image:
    return read_image(path)
