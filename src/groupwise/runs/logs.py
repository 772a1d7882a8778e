"""The lines of a run's logs, and what several of their readers ask of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from groupwise.algorithm.advantages import mean

Record = Mapping[str, Any]
"""A line of a log, or a part of one. docs/run-folder.md gives the fields."""


def mean_of(records: Sequence[Record], key: str) -> float | None:
    """Return the mean of a field over the records that have a value for it."""
    return mean(record.get(key) for record in records)


def rl_steps(metrics: Sequence[Record]) -> list[Record]:
    """Return the lines of metrics.jsonl that are not the warm-up's."""
    return [step for step in metrics if not step.get("sft")]


def prompt_text(sample: Record) -> str:
    """Return a sample's prompt as text, with a line for each message of a conversation."""
    prompt = sample["prompt"]
    if not isinstance(prompt, str):
        prompt = "\n".join(f"{message['role']}: {message['content']}" for message in prompt)
    return with_numbered_images(prompt, sample)


def with_numbered_images(text: str, sample: Record) -> str:
    """Return a text with each of the sample's images as "[image 1]", and so on."""
    for number, image in enumerate(sample.get("images", ()), 1):
        text = text.replace(f"<image:{image['digest']}>", f"[image {number}]")
    return text


def image_lines(sample: Record, *, of_row: bool | None = None) -> str:
    """Return a line for each image of a sample, or only for those of its row or its episode."""
    return "".join(
        f"\n[image {number}]: {image_origin(image)}"
        for number, image in enumerate(sample.get("images", ()), 1)
        if of_row in (None, bool(image["row"]))
    )


def image_origin(image: Record) -> str:
    """Say where an entry of a sample's `images` came from."""
    if image["file"]:
        return str(image["file"])
    return f"embedded in {image['row']}" if image["row"] else "from the episode"
