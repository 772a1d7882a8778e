"""The images in what a tool or an environment returns: which the model can see, and their bytes."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import PIL.Image

from groupwise.rollout.image_tags import ImageTags
from groupwise.system.images import BadImage, as_png, content_of, data_url, read_image
from groupwise.types import Image, Media

log = logging.getLogger(__name__)


class ResultImages:
    """Reads image parts for one model. All its episodes share this."""

    def __init__(self, tags: ImageTags, refuses_images: str | None) -> None:
        self._tags, self._refuses_images = tags, refuses_images
        self._warned: set[str] = set()

    def read(self, part: Mapping[str, Any]) -> Image | None:
        """Return a part's image, or None if the model takes none. A bad one is a `UsageError`."""
        if self._refuses_images:
            self._warn_once(
                "A tool or an environment returned an image. The model reads [image] in its "
                "place, since %s",
                self._refuses_images,
            )
            return None
        try:
            image = read_image(_as_data_url(part))
        except BadImage as error:
            raise BadImage(f"The image that it returned {error}") from error
        self._tags.expansion(image)  # This refuses a shape that the model cannot take.
        return image

    def warn_if_never_fits(self, media: Media, budget: int) -> None:
        """`budget` is the tokens of a whole episode, among which an image's count."""
        if media.length >= budget:
            self._warn_once(
                "A returned image takes %d tokens, but an episode may have only %d, so it ends "
                "unseen. Raise max_completion_length, or lower max_image_size.",
                *(media.length, budget),
            )

    def _warn_once(self, message: str, *details: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, *details)


def _as_data_url(part: Mapping[str, Any]) -> str:
    """Return the image in a part of TRL's, OpenAI's, Anthropic's or MCP's form.

    It is copied, since an environment may draw its next frame on the same picture or file. Text is
    never taken for a path: a tool may be repeating what the model, or a web page, wrote.
    """
    match part:
        case {"image": PIL.Image.Image() as picture}:
            return data_url(as_png(picture))
        case {"image": bytes(content)}:
            return data_url(content)
        case {"image": Path() as path}:
            return data_url(content_of(os.path.abspath(path)))
        case {"data": str(encoded)} | {"source": {"type": "base64", "data": str(encoded)}}:
            return f"data:;base64,{encoded}"
        case {"image": str(url)} | {"image_url": str(url) | {"url": str(url)}} if url.startswith(
            "data:"
        ):
            return url
    raise BadImage(
        "is not inline. No URL is fetched, and no text is read as a path. Return a PIL image, "
        "bytes, a pathlib.Path or a data URL."
    )
