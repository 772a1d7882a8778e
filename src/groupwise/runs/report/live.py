"""Keep a run's report.html up to date as the run goes."""

import logging
import time
from typing import Self

from groupwise.errors import first_line
from groupwise.runs.display import Display
from groupwise.runs.folder import RunFolder
from groupwise.runs.report import write_report

log = logging.getLogger(__name__)

SHORTEST_PAUSE = 10.0
"""Seconds before the first page, and between two."""
TIME_SHARE = 0.01
"""The pause after a page is long enough that writing it took at most this share of the time."""


class LiveReport:
    """While entered, its pages refresh themselves. The last one does not, however the run ends."""

    def __init__(self, run: RunFolder, display: Display) -> None:
        self._run, self._display, self._path = run, display, run.path / "report.html"
        # A resumed run's page is out of date already.
        self._due = time.monotonic() + (0 if self._path.exists() else SHORTEST_PAUSE)
        self._is_live = self._has_failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self.conclude()

    def refresh(self) -> None:
        """Write the page, if one is due."""
        if (started := time.monotonic()) < self._due:
            return
        if self._write(is_live=True) and not self._is_live:
            self._is_live = True
            self._display.facts(Watch=f"{self._path}, which refreshes as the run goes")
        self._due = started + max(SHORTEST_PAUSE, (time.monotonic() - started) / TIME_SHARE)

    def conclude(self) -> None:
        self._has_failed = False
        self._write(is_live=False)
        self._is_live = False

    def _write(self, *, is_live: bool) -> bool:
        try:
            write_report([self._run], self._path, is_live=is_live)
        except Exception as error:  # No fault in a page is worth a run.
            if not self._has_failed:
                log.warning(
                    "Could not write %s (%s). The run is unharmed, and `groupwise report` tries "
                    "again.",
                    self._path,
                    first_line(error),
                )
            self._has_failed = True
            return False
        return True
