"""Take images through a chat template and a tokenizer. In text, an image is its `Image.tag`."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from groupwise.backends.common.image_formats import (
    FAMILY_NAMES,
    Expansion,
    ImageFormat,
    image_format,
)
from groupwise.config import ModelSpec
from groupwise.errors import UsageError
from groupwise.types import IMAGE_TAG, Image, Media, Message, ModelInput, TokenIds


class ImageTags:
    """One model's way with images. It loads nothing until it meets one."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec

    @cached_property
    def _format(self) -> ImageFormat | None:
        model = self._spec.model  # A tokenizer is enough to render text.
        return None if model is None else image_format(model, self._spec.max_image_size)

    @property
    def marker(self) -> str | None:
        """What the chat template writes for an image, or None if the model takes none."""
        return self._format.marker if self._format else None

    @property
    def changed_settings(self) -> dict[str, Any]:
        """What the run has changed in the model's image processor."""
        return self._format.changed_settings if self._spec.max_image_size and self._format else {}

    def through_template(
        self, messages: Sequence[Message], template: Callable[[Sequence[Message]], str]
    ) -> str:
        """Return what the template writes, with each image's tag where it has put the image.

        It gets a user's images as parts, as it does from transformers' processor. Few templates
        take parts in another role, so there a tag goes through as text.
        """
        is_split = [m["role"] == "user" and bool(IMAGE_TAG.search(m["content"])) for m in messages]
        if not (any(is_split) and self._format):
            return template(messages)
        pairs = list(zip(messages, is_split, strict=True))
        tags = [tag for m, splits in pairs if splits for tag in IMAGE_TAG.findall(m["content"])]
        written = template([_in_parts(message) if splits else message for message, splits in pairs])
        first, *pieces = written.split(self._format.marker)
        if len(pieces) != len(tags):
            raise UsageError(
                f"A prompt has {len(tags)} images, but the chat template writes "
                f"{self._format.marker} {len(pieces)} times. Take that out of the prompt's text, "
                "or give a chat_template that writes image parts."
            )
        return first + "".join(chain(*zip(tags, pieces, strict=True)))

    def expansion(self, image: Image) -> Expansion:
        if not self._format:
            raise UsageError(f"This model cannot be given images. Use {FAMILY_NAMES}.")
        try:
            return self._format.expansion(image)
        except UsageError:
            raise
        except (ValueError, ZeroDivisionError) as error:
            raise UsageError(
                f"The model cannot take an image of {image.width} x {image.height} pixels "
                f"({error}). Crop it."
            ) from error

    def most_tokens(self, image: Image) -> int:
        """Return a bound on an image's tokens, each of which is a tag or a line break."""
        text = self.expansion(image).text
        return text.count("<") + text.count("\n")

    def size_that_saves(self, side: int) -> int | None:
        return self._format.size_that_saves(side) if self._format else None

    def input(
        self, text: str, images: Iterable[Image], tokenize: Callable[[str], TokenIds]
    ) -> ModelInput:
        """Return a rendered text as the model reads it. A tag of no given image is only text."""
        by_tag, pieces = {image.tag: image for image in images}, IMAGE_TAG.split(text)
        shown = [by_tag[tag] for tag in pieces[1::2] if tag in by_tag]
        if not shown:
            return ModelInput(tokenize(text))
        expansions = {image.tag: self.expansion(image) for image in shown}
        ids = tokenize("".join(expansions[p].text if p in expansions else p for p in pieces))
        assert self._format
        places = [place for place, token in enumerate(ids) if token == self._format.placeholder]
        if len(places) != sum(expansions[image.tag].placeholders for image in shown):
            raise UsageError(
                "A prompt's image tokens do not match its images. Take the model's own image "
                "token out of its text, and see that the tokenizer is the model's."
            )
        media = []
        for image in shown:
            _, count, grid = expansions[image.tag]
            media.append(Media(places[0], places[count - 1] + 1 - places[0], image, grid))
            del places[:count]
        return ModelInput(ids, tuple(media))


def _in_parts(message: Message) -> Message:
    parts = [
        {"type": "image"} if number % 2 else {"type": "text", "text": piece}
        for number, piece in enumerate(IMAGE_TAG.split(message["content"]))
        if piece
    ]
    return message | {"content": parts}
