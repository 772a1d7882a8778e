"""Notice images in a data set that the model would never be shown."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from groupwise.config import DataSpec
from groupwise.config.spec import has_users_code
from groupwise.data.ambiguity import refuse
from groupwise.data.columns import ANSWER_COLUMNS, HIDDEN, fold
from groupwise.data.images.image_reader import TURN_COLUMNS
from groupwise.data.images.markers import column_tags
from groupwise.data.images.payloads import Origin, is_picture, named_file
from groupwise.types import Problem

INSPECTED_ROWS = 16


class UnseenImages:
    """Is told each of a data set's problems, and then reports once."""

    def __init__(self, options: DataSpec, origin: Origin) -> None:
        self._options, self._origin = options, origin
        self._first: list[Problem] = []
        self._has_images = False

    def add(self, problem: Problem) -> None:
        self._has_images |= bool(problem.images)
        if len(self._first) < INSPECTED_ROWS:
            self._first.append(problem)

    def finish(self, warn: Callable[[str], None]) -> None:
        """Refuse images that are all in another column, unless the user's code may read them."""
        if self._options.hands_over_rows or not self._first:
            return
        unseen = {name: is_there for row in self._first for name, is_there in self._unseen(row)}
        for name, is_there in unseen.items():
            message = (
                f"The model would never see the images in the column {name!r}. Add image={name} "
                f"to columns or, to hide them on purpose, {HIDDEN}{fold(name)}={name}."
            )
            if is_there and not (self._has_images or has_users_code(self._options)):
                refuse("unseen column", message)
            elif is_there or not self._has_images:
                warn(message)
        if not (unseen or self._has_images) and column_tags(self._first[0].columns) == []:
            warn(
                "The image column is blank in every row, so the model sees no image. Give each "
                "image's path there. A picture that is pasted into a sheet is not read."
            )

    def _unseen(self, problem: Problem) -> Iterator[tuple[str, bool]]:
        """Yield each unread column with an image, and whether that is at hand or only named."""
        used = {fold(name) for pair in self._options.columns.items() for name in pair}
        used |= {*TURN_COLUMNS, *ANSWER_COLUMNS}
        shown = {image.source for image in problem.images}
        for name, cell in problem.columns.items():
            if fold(name) in used or _is_hidden(fold(name), problem.columns):
                continue
            file = named_file(cell, self._origin)
            if is_picture(cell):
                yield name, True
            elif file and file not in shown:
                yield name, os.path.isfile(file)


def _is_hidden(name: str, columns: Mapping[str, Any]) -> bool:
    """A file that Groupwise wrote keeps the hiding name as a column."""
    return name.startswith(HIDDEN) or f"{HIDDEN}{name}" in columns
