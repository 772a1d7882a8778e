"""Fill a `prompt_template` from a row. Not str.format: templates are full of LaTeX and JSON."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from groupwise.data.columns import ANSWER_COLUMNS, IMAGE_COLUMNS, MISSING, fold, lookup
from groupwise.data.images.markers import MARKER
from groupwise.data.images.row_image import RowImage

# Braces after a command, an argument, ^ or _ are LaTeX's.
_FIELD = re.compile(r"(?:\\(?![nt]\{)[a-zA-Z]+|[_^])(?:\{[^{}]*\})+|\{([^\W\d][\w. -]*)\}")


@lru_cache(maxsize=64)
def fields(template: str) -> tuple[str, ...]:
    """The names that may be columns. {answer} stays as it is: it must not give the gold away."""
    names = dict.fromkeys(filter(None, _FIELD.findall(template)))
    hidden = ("prompt", *ANSWER_COLUMNS)
    return tuple(name for name in names if fold(name.rpartition(".")[2]) not in hidden)


def names_columns(template: str | None, columns: Iterable[str]) -> bool:
    """Return whether the template takes text from any of these columns, or lacks {prompt}."""
    if template is None:
        return False
    named = {fold(column) for name in fields(template) for column in (name, name.partition(".")[0])}
    return "{prompt}" not in template or not named.isdisjoint(map(fold, columns))


def values(template: str, columns: Mapping[str, Any]) -> dict[str, str]:
    """The text of each field that the row has."""
    by_field = {name: lookup(columns, name) for name in fields(template)}
    return {name: _text(value) for name, value in by_field.items() if value is not MISSING}


def filled(template: str, texts: Mapping[str, str]) -> tuple[str, ...]:
    """Return the template's pieces around {prompt}, with `texts` filled in.

    Braces in a column's own text are never read as a field.
    """
    return tuple(
        _FIELD.sub(lambda field: texts.get(field[1], field[0]), piece)
        for piece in template.split("{prompt}")
    )


def with_image_marks(template: str, mapping: Mapping[str, str]) -> str:
    """Return the template with a mark wherever it names the image column.

    `mapping` is the `columns` option, by which that column has a second name.
    """
    marks = dict.fromkeys(_image_fields(template, mapping), MARKER)
    return "{prompt}".join(filled(template, marks))


def around_images(template: str, mapping: Mapping[str, str]) -> str:
    """Return a template for rows that are only images, such as "{image}Total?", as one for a
    message: the message, with its images, stands where the column did. Others stay as they are.
    """
    names = _image_fields(template, mapping)
    if "{prompt}" in template or len(names) != 1 or names != fields(template):
        return template
    return filled(template, {names[0]: "{prompt}"})[0]


def _image_fields(template: str, mapping: Mapping[str, str]) -> tuple[str, ...]:
    names = {*IMAGE_COLUMNS, *(fold(mapping.get(name, name)) for name in IMAGE_COLUMNS)}
    return tuple(field for field in fields(template) if fold(field) in names)


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(value, list) and all(isinstance(item, RowImage) for item in value):
        return "".join(map(str, value))
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)
