"""Where a result goes: whole or not at all, and never over a file that is there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from groupwise.errors import UsageError, first_line
from groupwise.system import atomic


class Destination:
    """A new or empty folder, or a .gguf file with its companions beside it."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path.expanduser()))
        self.is_file = self.path.suffix == ".gguf"
        self.weights, self.modelfile, self.card = (
            (self.path.name, f"{self.path.stem}.Modelfile", f"{self.path.stem}.md")
            if self.is_file
            else ("model.gguf", "Modelfile", "README.md")
        )
        self.folder = self.path.parent if self.is_file else self.path

    @contextmanager
    def drafting(self) -> Iterator[tuple[Path, Path]]:
        """An empty draft, whose files are put in place if the block ends well, and scratch room."""
        try:
            self._refuse_taken()
            # A folder that is there may be a mount, so it is kept.
            fill = atomic.new_files if self.folder.exists() else atomic.new_folder
            with fill(self.folder) as draft, atomic.scratch(self.folder) as scratch:
                yield draft, scratch
                self._refuse_taken()  # The work may have taken minutes.
        except OSError as error:
            raise UsageError(
                f"Cannot write {self.path}: {error.strerror or first_line(error)}. Make room, or "
                "give another --output."
            ) from error

    def _refuse_taken(self) -> None:
        if self.is_file:
            places = [self.folder / name for name in (self.weights, self.modelfile, self.card)]
        else:
            places = list(self.path.glob("[!.]*")) if self.path.is_dir() else [self.path]
        for place in filter(os.path.lexists, places):
            raise UsageError(f"{place} exists, and is never overwritten. Give another --output.")
