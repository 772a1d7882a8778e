"""Read a user's text file, however their editor saved it."""

from pathlib import Path

from charset_normalizer import from_bytes

from groupwise.errors import UsageError


def read_text(path: Path, encoding: str = "utf-8", remedy: str = "Save it as UTF-8.") -> str:
    """The file's text with every line ending as a newline, and without a Markdown fence.

    Unicode is read whatever `encoding` says: one option covers all of a run's files, and only some
    may come from Excel.
    """
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    # With no sample to judge, it takes the first of these that decodes, however odd the text looks.
    allowed = ["utf_8", "utf_16", "utf_32", encoding]
    found = from_bytes(raw, 1, 1, float("inf"), allowed, preemptive_behaviour=False).best()
    if found is None:
        line = raw.decode(encoding, "replace").partition("\ufffd")[0].count("\n") + 1
        raise UsageError(f"{path}, line {line} is not {encoding.upper()} text. {remedy}")
    text = str(found).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise UsageError(f"{path} is binary, or UTF-16 with no byte-order mark. {remedy}")
    if text.startswith("```") and text.rstrip().endswith("\n```"):  # Pasted from a chat.
        return text[text.index("\n") :].rstrip().removesuffix("```")
    return text
