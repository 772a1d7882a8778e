"""Which of the runs' thumbnails a page holds."""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from groupwise.runs.report.browser import Json
from groupwise.runs.thumbnails import read_thumbnail
from groupwise.system.images import data_url

MOST_THUMBNAILS = 1000


def page_thumbnails(
    runs: Sequence[Path], views: Sequence[Json], groups: Sequence[Sequence[Json]], budget: int
) -> dict[str, str]:
    """Return data URLs by digest, in at most `budget` characters.

    Each of the page's lists takes its turn, in the order in which it first shows its rows.
    """
    lists = [*map(_of_problems, views), *map(_of_groups, groups)]
    urls: dict[str, str] = {}
    for digest in filter(None, dict.fromkeys(chain.from_iterable(zip_longest(*lists)))):
        if content := next(filter(None, (read_thumbnail(run, digest) for run in runs)), None):
            url = data_url(content, "image/webp")
            if (budget := budget - len(url)) < 0 or len(urls) == MOST_THUMBNAILS:
                break
            urls[digest] = url
    return urls


def _of_problems(view: Json) -> Iterator[str]:
    def rank(problem: Json) -> tuple[float, float]:
        """The worst come first, and among equals those that were lost."""
        return problem["score"] or 0, -(problem["scoreBefore"] or 0)

    for problem in sorted(view["problems"], key=rank):
        yield from _digests(problem, [*problem["after"], *problem["before"]])


def _of_groups(groups: Sequence[Json]) -> Iterator[str]:
    for group in sorted(groups, key=lambda group: -group["step"]):
        yield from _digests(group, group["replies"])


def _digests(entry: Json, replies: Sequence[list[Any]]) -> Iterator[str]:
    for images in (entry.get("images", ()), *(reply[4] for reply in replies if reply[4:])):
        yield from (digest for digest, _ in images)
