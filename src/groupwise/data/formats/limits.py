"""How large and how deep a row in a file may be. An image has a limit of its own."""

from typing import Any

from groupwise.errors import UsageError
from groupwise.system.images import format_of

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 100
EMBEDDED_IMAGE = "data:image/"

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
        size = sum(len(value) for value in row.values() if type(value) is str)
        if size <= MAX_ROW_CHARACTERS:
            return
    level, size = [row], 0
    for _ in range(MAX_DEPTH + 1):
        size += sum(_size(item) if isinstance(item, str | bytes) else 1 for item in level)
        if size > MAX_ROW_CHARACTERS:
            raise too_large(where)
        containers = (item for item in level if isinstance(item, dict | list))
        level = [
            x for item in containers for x in (item.values() if isinstance(item, dict) else item)
        ]
        if not level:
            return
    raise too_deep(where)


def _size(item: str | bytes) -> int:
    is_image = item.startswith(EMBEDDED_IMAGE) if isinstance(item, str) else format_of(item)
    return 1 if is_image else len(item)
