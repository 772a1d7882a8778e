"""An evaluation's rows, kept on disk as they come so that the same command takes it up again."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from groupwise.errors import UsageError
from groupwise.runs import atomic
from groupwise.runs.folder import to_json

FORMAT_VERSION = 1

Row = dict[str, Any]


class Ledger:
    """Without a folder it keeps nothing. `settings` are all that decides the rows."""

    def __init__(self, folder: Path | None, settings: dict[str, Any]) -> None:
        self._folder, self._settings = folder, json.loads(to_json(settings))
        if folder and (folder / "eval.json").exists():
            self._check_same(folder)
        elif folder and (folder.is_file() or any(folder.glob("[!.]*"))):
            raise UsageError(
                f"{folder} is in use by other files. Give --output a new or empty folder."
            )

    def fill(self, chunks: Sequence[int], work: Callable[[int], list[Row]]) -> list[Row]:
        """Every chunk's rows: `chunks` has how many each gives, and `work` makes one's."""
        if self._folder is None:
            return [row for index in range(len(chunks)) for row in work(index)]
        with self._held(self._folder), (self._folder / "attempts.jsonl").open("a+b") as file:
            file.seek(0)
            lines = [line for line in file if line.endswith(b"\n")]
            rows: list[Row] = []
            for index, size in enumerate(chunks):
                if len(lines) < len(rows) + size:  # A chunk that was cut short is made again.
                    del lines[len(rows) :]
                    file.truncate(sum(map(len, lines)))
                    lines += [(to_json(row) + "\n").encode() for row in work(index)]
                    file.writelines(lines[len(rows) :])
                    file.flush()
                rows += map(json.loads, lines[len(rows) : len(rows) + size])
        return rows

    def conclude(self, figures: dict[str, Any]) -> None:
        if self._folder:
            atomic.write_file(self._folder / "results.json", to_json(figures, indent=2) + "\n")

    def _check_same(self, folder: Path) -> None:
        saved = json.loads((folder / "eval.json").read_text("utf-8"))
        if saved["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{folder} is from a later release. Upgrade Groupwise to open it.")
        before = saved["settings"]
        if changed := [key for key in before if self._settings.get(key) != before[key]]:
            raise UsageError(
                f"{folder} holds an evaluation that differs in {', '.join(changed)}. Repeat its "
                "command to take it up, or give a new --output."
            )

    @contextmanager
    def _held(self, folder: Path) -> Iterator[None]:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / ".lock", blocking=False).acquire()
            marker = {"format_version": FORMAT_VERSION, "settings": self._settings}
            atomic.write_file(folder / "eval.json", to_json(marker, indent=2))
        except Timeout:
            raise UsageError(f"Another process is evaluating in {folder}. Stop it first.") from None
        except OSError as error:
            raise UsageError(
                f"Cannot write to {folder}: {error.strerror}. Choose another --output."
            ) from error
        with lock:
            yield
