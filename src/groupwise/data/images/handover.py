"""A problem's images in the forms that others take: users' code, servers and written files."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from groupwise.data.images.row_image import RowImage, with_each_image
from groupwise.system.images import as_object, file_of, format_of, shown_url
from groupwise.system.spool import spooled
from groupwise.types import IMAGE_TAG, Image, Message, Problem

Prompt = str | list[Message]


def stored_messages(messages: Sequence[Message], images: Sequence[Image]) -> Any:
    """Return the messages as JSON data that is read back with the same images."""
    return _split(messages, images, lambda x: {"type": "image", "image": RowImage.of(x).stored()})


def for_server(messages: Sequence[Message], images: Sequence[Image]) -> list[Message]:
    """Return the messages with their images as OpenAI's API takes them, in data URLs."""

    def part(image: Image) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": _shown_url(image)}}

    return _split(messages, images, part)


_shown_url = lru_cache(maxsize=8)(shown_url)  # Each of a problem's samples is a request.


def trl_prompt(prompt: Prompt, images: Sequence[Image]) -> Prompt:
    """Return a prompt as TRL gives it to a reward. With images, every content is a list of parts.

    A prompt that is text stays text, without its images.
    """
    if not images:
        return prompt
    if isinstance(prompt, str):
        return _without(prompt, images)
    split = _split(prompt, images, lambda image: {"type": "image", "image": RowImage(image, True)})
    return [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message["content"], str)
        else message
        for message in split
    ]


def with_objects(value: Any) -> Any:
    """Return columns or prompts for a reward or an environment. A path stays a path.

    An embedded image, and one from the Image feature of `datasets`, is a PIL image.
    """
    turned: dict[Image, Any] = {}

    def opened(image: Image) -> Any:
        if image in turned:
            return turned[image]
        if (picture := as_object(image)).format is None:  # It had to be decoded, which is slow.
            turned[image] = picture
        return picture

    return with_each_image(value, lambda x: opened(x.image) if x.is_object else _path(x.image))


def with_paths(value: Any) -> Any:
    """Return columns with each image as a file's path. An embedded one's file is temporary."""
    return with_each_image(value, lambda given: _path(given.image))


def agent_row(problem: Problem) -> Mapping[str, Any]:
    """Return a row for an agent, which gets it as JSON and passes its prompt on to an SDK."""
    prompt, images = problem.prompt, problem.images
    if images:
        prompt = _without(prompt, images) if isinstance(prompt, str) else for_server(prompt, images)
    columns = with_paths(dict(problem.columns)) if images else problem.columns
    return {**columns, "prompt": prompt}


def _path(image: Image) -> str:
    if not image.source.startswith("data:"):
        return image.source
    content = file_of(image)
    return spooled(content, f".{str(format_of(content)).lower()}")


def _without(text: str, images: Sequence[Image]) -> str:
    tags = {image.tag for image in images}
    return IMAGE_TAG.sub(lambda tag: "" if tag[0] in tags else tag[0], text)


def _split(
    messages: Sequence[Message], images: Sequence[Image], part: Callable[[Image], dict[str, Any]]
) -> list[Message]:
    """Return the messages, with each one that shows an image as a list of parts."""
    by_tag = {image.tag: image for image in images}

    def split(message: Message) -> Message:
        content = message.get("content")
        pieces = IMAGE_TAG.split(content) if by_tag and isinstance(content, str) else []
        if message["role"] == "assistant" or by_tag.keys().isdisjoint(pieces):
            return message
        parts = [
            part(by_tag[piece]) if piece in by_tag else {"type": "text", "text": piece}
            for piece in pieces
            if piece
        ]
        return message | {"content": parts}

    return list(map(split, messages))
