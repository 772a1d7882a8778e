"""The images in one request. Only inline data is read: never a URL, a path or a file's id."""

import re
from collections.abc import Mapping
from typing import Any

from groupwise.system.images import BadImage, read_image
from groupwise.types import Image

MOST_IMAGES = 100
MOST_PIXELS = 200_000_000
"""Of all a request's images together. A few bytes can take seconds to decode."""

_ONLY_INLINE = "this server fetches no URL and reads no file."
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")


class Attachments:
    """Decodes a request's images as its body is checked, and keeps them for its `Call`."""

    def __init__(self, refuses_images: str | None) -> None:
        self._refuses_images = refuses_images
        self._by_source: dict[str, Image] = {}
        self._parts = self._pixels = 0
        self.size = 0
        """How many of the body's bytes are images."""

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(dict.fromkeys(self._by_source.values()))

    def add(self, part: Mapping[str, Any]) -> Image:
        """Return the image in a content part. A `ValueError` says what is wrong with it."""
        if self._refuses_images:
            raise ValueError(f"it has an image, but {self._refuses_images}")
        source = _inline_data(part)
        self._parts, self.size = self._parts + 1, self.size + len(source)
        if self._parts > MOST_IMAGES:
            raise ValueError(f"a call may have at most {MOST_IMAGES} images. Send fewer")
        if source not in self._by_source:
            try:
                self._by_source[source] = image = read_image(source)
            except BadImage as error:
                raise ValueError(f"its image {error}") from None
            self._pixels += image.width * image.height
        if self._pixels > MOST_PIXELS:
            millions = MOST_PIXELS // 10**6
            raise ValueError(f"a call's images may have {millions} million pixels. Scale them down")
        return self._by_source[source]


def _inline_data(part: Mapping[str, Any]) -> str:
    """Return a part's image as a data URL. `read_image` would take any other text for a path."""
    match part:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return f"data:;base64,{data}"
        case {"type": "image"}:
            raise ValueError(f"{_ONLY_INLINE} Give the image a source of the type base64")
    given = part.get("image_url")  # Chat Completions has an object there, and Responses the URL.
    fields = given if isinstance(given, dict) else {**part, "url": given}
    url, detail = fields.get("url"), fields.get("detail")
    if not (isinstance(url, str) and _DATA_URL.match(url)):
        raise ValueError(f"{_ONLY_INLINE} Give the image as a data URL in base64")
    if detail not in (None, "auto", "high"):
        raise ValueError(
            f"detail cannot be {detail!r:.20}, since max_image_size decides how large the model "
            "sees every image. Leave it out"
        )
    return url
