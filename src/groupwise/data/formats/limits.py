"""How large and how deep a row in a file may be."""

from typing import Any

from groupwise.errors import UsageError

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 100

_FLAT = frozenset({str, int, float, bool, type(None)})


def too_large(where: str) -> UsageError:
    return UsageError(
        f"{where} has more than {MAX_ROW_CHARACTERS:,} characters. Check that the file has a line "
        "for each row and no unclosed quote, or shorten the row."
    )


def too_deep(where: str) -> UsageError:
    return UsageError(f"{where} is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten it.")


def check_row(where: str, row: Any) -> None:
    if type(row) is dict and _FLAT.issuperset(map(type, row.values())):  # Most are, so be quick.
        if sum(len(value) for value in row.values() if type(value) is str) > MAX_ROW_CHARACTERS:
            raise too_large(where)
        return
    level, size = [row], 0
    for _ in range(MAX_DEPTH + 1):
        size += sum(len(item) if isinstance(item, str | bytes) else 1 for item in level)
        if size > MAX_ROW_CHARACTERS:
            raise too_large(where)
        containers = (item for item in level if isinstance(item, dict | list))
        level = [
            x for item in containers for x in (item.values() if isinstance(item, dict) else item)
        ]
        if not level:
            return
    raise too_deep(where)
