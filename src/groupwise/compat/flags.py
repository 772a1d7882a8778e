"""Take another tool's flags out of a command line, before Groupwise's own parser sees it."""

from collections.abc import Collection, Sequence

from groupwise.config.recipe import option_name
from groupwise.errors import UsageError


def take_flags(
    argv: Sequence[str], names: Collection[str], switches: Collection[str] = ()
) -> tuple[list[str], dict[str, str]]:
    """The other words, and the values of the flags with these names. A bare switch is "true"."""
    rest, taken, words = [], {}, iter(argv)
    for word in words:
        spelling, equals, value = word.partition("=")
        name = option_name(spelling[2:]) if spelling.startswith("--") else None
        if word == "--":
            rest += [word, *words]
        elif name is not None and name in switches:
            taken[name] = value if equals else "true"
        elif name is not None and name in names:
            if (given := value if equals else next(words, None)) is None:
                raise UsageError(f"{spelling} needs a value.")
            taken[name] = given
        else:
            rest.append(word)
    return rest, taken
