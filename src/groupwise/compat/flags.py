"""Take another tool's flags out of a command line, before Groupwise's own parser sees it."""

import re
from collections import deque
from collections.abc import Collection, Sequence

from groupwise.config.recipe import option_name
from groupwise.errors import UsageError

_STATES = ("true", "false")


def take_flags(
    argv: Sequence[str],
    names: Collection[str],
    switches: Collection[str] = (),
    lists: Collection[str] = (),
) -> tuple[list[str], dict[str, str]]:
    """The other words, and the values of the flags with these names.

    A bare switch is "true". One of `lists` takes the words up to the next flag, joined by commas.
    """
    rest, taken, words = list[str](), dict[str, str](), deque(argv)
    while words:
        spelling, equals, value = (word := words.popleft()).partition("=")
        name = option_name(spelling[2:]) if spelling.startswith("--") else ""
        if word == "--":
            return [*rest, word, *words], taken
        if name in switches:
            has_state = not equals and words and words[0].lower() in _STATES
            taken[name] = value if equals else words.popleft() if has_state else "true"
        elif name in names:
            if not (equals or (words and not re.fullmatch(r"--[a-z][\w-]*(=.*)?", words[0]))):
                raise UsageError(f"{spelling} needs a value.")
            taken[name] = value if equals else words.popleft()
            while name in lists and words and not re.search(r"^-|=|\.ya?ml$", words[0]):
                taken[name] += f",{words.popleft()}"
        else:
            rest.append(word)
    return rest, taken
