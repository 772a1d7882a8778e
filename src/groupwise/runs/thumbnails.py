"""A run's images in its logs, and the small copies that let its report outlast their files."""

import logging
from collections.abc import Iterable
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from groupwise.errors import UsageError
from groupwise.runs.logs import Record
from groupwise.system.images import is_embedded, thumbnail
from groupwise.types import IMAGE_TAG, Completion, Image, Problem

log = logging.getLogger(__name__)

FOLDER = "thumbnails"
SIDE = 320
"""Large enough for most of a small form to be read."""
MOST_THREADS = 8


class LoggedImage(dict[str, Any]):
    """An entry in a sample's `images`. Until it is written, it also holds the image itself."""

    def __init__(self, image: Image, row: str | None) -> None:
        """`row` is the place of the row that has it, or None if an episode brought it."""
        file = None if is_embedded(image) else image.source
        super().__init__(digest=image.digest, file=file, row=row)
        self.image = image


def logged_images(problem: Problem, completion: Completion) -> list[LoggedImage]:
    """Return the images of a sample's prompt, and then those that came later in its episode."""
    later = completion.transcript.images if completion.transcript else ()
    return [
        LoggedImage(image, problem.where if image in problem.images else None)
        for image in dict.fromkeys((*problem.images, *later))
    ]


def keep_thumbnails(run: Path, samples: Iterable[Record]) -> None:
    """Save a thumbnail of each of the samples' images that the run has none of."""
    images = {entry.image for sample in samples for entry in sample.get("images", ())}
    if not (new := [image for image in images if not _path(run, image.digest).exists()]):
        return

    def keep(image: Image) -> None:
        path = _path(run, image.digest)
        try:
            path.with_suffix(".partial").write_bytes(thumbnail(image, SIDE))
        except UsageError as error:  # The model has already read it, so the run is unharmed.
            log.warning("The report will lack a thumbnail. %s", error)
        else:
            path.with_suffix(".partial").replace(path)

    (run / FOLDER).mkdir(exist_ok=True)
    with ThreadPool(min(MOST_THREADS, len(new))) as pool:
        pool.map(keep, new)


def read_thumbnail(run: Path, digest: str) -> bytes | None:
    """Return a thumbnail's WebP file, or None if the run has none."""
    is_digest = IMAGE_TAG.fullmatch(f"<image:{digest}>")  # A stranger's log could hold a path.
    path = _path(run, digest)
    return path.read_bytes() if is_digest and path.is_file() else None


def _path(run: Path, digest: str) -> Path:
    return run / FOLDER / f"{digest}.webp"
