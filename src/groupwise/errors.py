"""The errors that are no fault in Groupwise, and what words their messages."""

import difflib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterable

from groupwise.system.secrets import redact

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UsageError(ValueError):
    """A mistake in a recipe, flag, file or call. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return redact(super().__str__())


class JobFailure(Exception):
    """Another process of the same job has failed or gone. The message says which, and why."""


class GraderError(Exception):
    """A grader could not give a result, through no fault of the completion."""


def printable(text: str) -> str:
    """Text without secrets, and with control characters spelled out so as to drive no terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], redact(text))


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `word`, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    lines = redact(str(error)).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def hub_fault(error: BaseException, remedy: str) -> str:
    """Why a model's files could not be had, and what to do."""
    if "gated repo" in str(error):
        return (
            "It is gated. Accept its licence on its Hub page, and log in with `hf auth login` or "
            "HF_TOKEN."
        )
    return f"{first_line(error)} {remedy}"


def require(*packages: str, extra: str, purpose: str) -> None:
    """Refuse an option whose extra is not installed."""
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise UsageError(
            f"{purpose} needs {' and '.join(missing)}, from Groupwise's {extra} extra: "
            f"pip install {' '.join(missing)}"
        )


def describe_error(error: BaseException) -> str:
    """An error in a user's code, and the line of that code where it arose."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = ("<", sys.base_prefix, sys.prefix, os.path.dirname(__file__))
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return redact(f"{type(error).__name__}: {error}{place}.")
