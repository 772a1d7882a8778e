"""Whether a run had images, and a drawn one that stands in for them when its export is checked."""

from functools import cache
from itertools import chain
from typing import Literal

import PIL.Image

from groupwise.runs.folder import RunFolder, read_log
from groupwise.system.images import as_png, data_url, read_image
from groupwise.types import IMAGE_TAG, Image, Message, Problem

ImagePlace = Literal["before", "after"]
"""Where an image stands, beside the text of its message."""


def image_place(run: RunFolder) -> ImagePlace | None:
    """Return where the first image in a run's logs stood, or None if the run had no images."""
    for row in chain(read_log(run, "eval_samples"), read_log(run, "samples")):
        for message in (*Problem(row["prompt"]).messages, *row.get("messages", ())):
            if tag := IMAGE_TAG.search(str(message["content"])):
                return "after" if tag.start() else "before"
    return "before" if run.record["has_images"] else None  # A warm-up logs no prompts.


@cache
def example_image() -> Image:
    """It is large enough that a processor with other limits would give it other tokens."""
    picture = PIL.Image.effect_mandelbrot((640, 480), (-2.0, -1.2, 1.0, 1.2), 50)
    return read_image(data_url(as_png(picture)))


def with_example_image(prompt: str | list[Message]) -> Problem:
    """Return a logged prompt with the example in each image's place, since files may have gone."""
    image = example_image()
    messages = [
        message | {"content": IMAGE_TAG.sub(image.tag, message["content"])}
        for message in Problem(prompt).messages
    ]
    return Problem(messages, images=(image,))
