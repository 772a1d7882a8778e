"""An evaluation's rows, kept on disk as they come so that the same command takes it up again."""

import json
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from groupwise.config.address import Address
from groupwise.errors import UsageError
from groupwise.eval.attempts import Row
from groupwise.runs import migrations
from groupwise.runs.folder import to_json
from groupwise.system import atomic

FORMAT_VERSION = 1


class ResultCache:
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
        """Every chunk's rows: `chunks` has how many each gives, and `work` makes one's.

        A saved chunk is made again if it was cut short, or if a grader or server failed in it.
        """
        if self._folder is None:
            return [row for index in range(len(chunks)) for row in work(index)]
        path = self._folder / "attempts.jsonl"
        with atomic.locked(self._folder, "evaluating"):
            marker = {"format_version": FORMAT_VERSION, "settings": self._settings}
            atomic.write_file(self._folder / "eval.json", to_json(marker, indent=2))
            saved = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
            rows: list[Row] = [migrations.attempt(json.loads(line)) for line in saved]
            for index, (start, end) in enumerate(pairwise(accumulate(chunks, initial=0))):
                if len(rows) >= end and not any(row["failure"] for row in rows[start:end]):
                    continue
                text = _lines(work(index))
                appends = start == len(rows) > len(saved)  # Onto lines of this call's own.
                rows[start:end] = map(json.loads, text.splitlines())
                if appends:
                    with path.open("a", encoding="utf-8") as file:
                        file.write(text)
                else:
                    atomic.write_file(path, _lines(rows))
        return rows

    def conclude(self, metrics: dict[str, Any]) -> None:
        if self._folder:
            atomic.write_file(self._folder / "results.json", to_json(metrics, indent=2) + "\n")

    def _check_same(self, folder: Path) -> None:
        saved = json.loads((folder / "eval.json").read_text("utf-8"))
        if saved["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{folder} is from a later release. Upgrade Groupwise to open it.")
        before = {"response_format": None, "agent": None} | saved["settings"]
        for name in before.keys() & {"url", "judge_url", "auxiliary_url", "mcp_server"}:
            before[name] = before[name] and Address(before[name], name)  # It may hold a secret.
        if changed := [key for key in before if self._settings.get(key) != before[key]]:
            raise UsageError(
                f"{folder} holds an evaluation that differs in {', '.join(changed)}. Repeat its "
                "command to take it up, or give a new --output."
            )


def _lines(rows: Sequence[Row]) -> str:
    return "".join(to_json(row) + "\n" for row in rows)
