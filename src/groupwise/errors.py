"""The error that means "fix your input", as opposed to a fault in Groupwise."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake in a recipe, flag, file or call. The message names the cause and the remedy."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `word`, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
