"""Read a user's text file, however their editor saved it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from charset_normalizer import from_bytes

from groupwise.errors import UsageError

BLOCK_BYTES = 2**22

_ESCAPED = {"\a": "a", "\b": "b", "\t": "t", "\n": "n", "\v": "v", "\f": "f", "\r": "r"}
_LOST_BACKSLASH = re.compile(
    r"[\a\b\f\v][a-z]{2,}|\t(?:imes|ext|heta|frac|riangle)\b|\r(?:ight|ho)\b|\n(?:eq|abla)\b(?!\W*[(=])"
)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return "".join(text_blocks(file, path, "utf-8", "Save it as UTF-8."))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def text_blocks(file: IO[bytes], path: Path, encoding: str, remedy: str) -> Iterator[str]:
    """A few megabytes of whole lines at a time, with newlines and without a Markdown fence.

    Unicode is read whatever `encoding` says: one option covers all of a run's files, and only some
    may come from Excel.
    """
    lines = 0
    while raw := file.read(BLOCK_BYTES):
        raw += file.read() if b"\0" in raw else file.readline()  # In UTF-16, a line's end is wider.
        # With no sample to judge, it takes the first of these that decodes, however odd it looks.
        allowed = ["utf_8", "utf_16", "utf_32", encoding]
        found = from_bytes(raw, 1, 1, float("inf"), allowed, preemptive_behaviour=False).best()
        if found is None:
            lines += raw.decode(encoding, "replace").partition("\ufffd")[0].count("\n")
            raise UsageError(f"{path}, line {lines + 1} is not {encoding.upper()} text. {remedy}")
        text = str(found).replace("\r\n", "\n").replace("\r", "\n")
        if "\0" in text:
            raise UsageError(f"{path} is binary, or UTF-16 with no byte-order mark. {remedy}")
        if not lines and text.startswith("```") and text.rstrip().endswith("\n```"):  # From a chat.
            text = text[text.index("\n") :].rstrip().removesuffix("```")
        lines += text.count("\n")
        yield text


def lost_backslash(text: str) -> str | None:
    """What to say, if JSON or YAML has taken the start of a LaTeX command for an escape."""
    if not (found := _LOST_BACKSLASH.search(text)):
        return None
    command = f"\\{_ESCAPED[found[0][0]]}{found[0][1:]}"
    return f"has a control character where {command} seems to be meant."
