"""What takes an image's place in a row's columns, once it has been read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from groupwise.system.images import data_url, file_of, is_embedded
from groupwise.types import Image

_DEEPEST = 12
"""No layout has an image further down, and a row from Python may contain itself."""


@dataclass(frozen=True, slots=True)
class RowImage:
    """Its `repr` and its `str` tell only its content, so a row's digests do not go by place."""

    image: Image
    is_object: bool = field(compare=False, repr=False)
    """Whether a user's code expects it as a PIL image, and not as a path."""

    @classmethod
    def of(cls, image: Image) -> Self:
        return cls(image, is_embedded(image))

    def __str__(self) -> str:
        return self.image.tag

    def stored(self) -> Any:
        """Return JSON data that is read back as this image, from any folder."""
        if is_embedded(self.image):
            return data_url(file_of(self.image))
        return {"bytes": None, "path": self.image.source} if self.is_object else self.image.source


def with_each_image(value: Any, change: Callable[[RowImage], Any]) -> Any:
    """Return a row, or a part of one, with what `change` makes of each image in it."""
    return substituted(value, lambda item: change(item) if type(item) is RowImage else item)


def images_in(value: Any) -> list[RowImage]:
    """Return the images in a row, or in a part of one."""
    images: list[RowImage] = []

    def note(image: RowImage) -> RowImage:
        images.append(image)
        return image

    with_each_image(value, note)
    return images


def substituted(value: Any, change: Callable[[Any], Any], depth: int = _DEEPEST) -> Any:
    """Apply `change` at every level of nested lists and dictionaries, copying only what changes."""
    changed = change(value)
    if changed is not value or not depth or not isinstance(value, list | dict):
        return changed
    before = value.values() if isinstance(value, dict) else value
    after = [substituted(item, change, depth - 1) for item in before]
    if all(new is old for new, old in zip(after, before, strict=True)):
        return value
    return dict(zip(value, after, strict=True)) if isinstance(value, dict) else after
