"""Read a user's text file, however their editor saved it."""

import codecs
from pathlib import Path

from groupwise.errors import UsageError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, unmarked: str = "utf-8", remedy: str = "Save it as UTF-8.") -> str:
    """The file's text with every line ending as a newline, and without a Markdown fence.

    A byte-order mark decides the encoding. A file without one is read as `unmarked`, unless it is
    plainly UTF-8: one option covers all of a run's files, and only some may come from Excel.
    """
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), unmarked)
    if encoding == unmarked != "utf-8" and _is_plainly_utf8(raw):
        encoding = "utf-8"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path}, line {line} is not {encoding.upper().removesuffix('-SIG')} text. {remedy}"
        ) from error
    if "\0" in text:
        raise UsageError(f"{path} is binary, or UTF-16 with no byte-order mark. {remedy}")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.startswith("```") and text.rstrip().endswith("\n```"):  # Pasted from a chat.
        return text[text.index("\n") :].rstrip().removesuffix("```")
    return text


def _is_plainly_utf8(raw: bytes) -> bool:
    return not raw.isascii() and b"\0" not in raw and raw.decode(errors="ignore").encode() == raw
