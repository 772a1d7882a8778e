"""The gold answer in a data file's field, which may hold the working too."""

import itertools
import re
from typing import NamedTuple

BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
HASHES = re.compile(r"####[ \t]*(\S.*)")
MARKUP = r"(?:[\s*$]|\\[()\[\]])*"
_CONJUNCTION = re.compile(rf"{MARKUP}(?:,|,{MARKUP}and|and){MARKUP}(?:\w+ ?= ?)?")


class Span(NamedTuple):
    value: str
    start: int
    end: int


def gold_answer(field: str) -> str | None:
    """The answer in a data file's field: after GSM8K's ####, in MATH's last box, or all of it."""
    if (marked := HASHES.findall(field)) and not BOX.search(field.rpartition("####")[2]):
        return str(marked[-1]).strip()
    if boxes := find_boxes(field):
        return joined_boxes(field, boxes) or boxes[-1].value or None
    return field.strip() or None


def joined_boxes(text: str, boxes: list[Span]) -> str | None:
    """Different boxes joined by commas or "and" are the parts of one answer."""
    gaps = [text[first.end : second.start] for first, second in itertools.pairwise(boxes)]
    values = [box.value for box in boxes]
    if len(set(values)) > 1 and all(map(_CONJUNCTION.fullmatch, gaps)):
        return ", ".join(values)
    return None


def find_boxes(text: str) -> list[Span]:
    """The outermost boxes. One that is never closed is empty."""
    boxes: list[Span] = []
    while box := BOX.search(text, boxes[-1].end if boxes else 0):
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                inside = text[box.end() : brace.start()].strip()
                boxes.append(Span(inside, box.start(), brace.end()))
                break
        else:
            boxes.append(Span("", box.start(), len(text)))
    return boxes
