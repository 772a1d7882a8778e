"""Writes that happen whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write_file(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that becomes `path` once the block has filled it."""
    draft = path.with_name(f".{path.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.rglob("*"):
            if file.is_file():
                flush(file)
        remove_folder(path)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def new_files(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder`, each whole, once the block has made them."""
    draft = folder / ".files.partial"
    draft.mkdir(exist_ok=True)
    try:
        yield draft
        for file in sorted(draft.iterdir()):
            flush(file)
            file.replace(folder / file.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Take the name away first, so that nobody finds half a folder under it."""
    doomed = path.with_name(f".{path.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(doomed))


def sweep(folder: Path) -> None:
    """Remove the scratch folders that a killed process left."""
    for leftover in [*folder.glob(".*.partial"), *folder.glob(".*.removed")]:
        shutil.rmtree(leftover, ignore_errors=True)


def flush(path: Path) -> None:
    """Have the file on the disk, so that it survives a loss of power."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
