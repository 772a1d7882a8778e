"""Fill a run's folder, so that a run neither overwrites another nor loses what it has saved."""

import errno
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import yaml

from groupwise import __version__
from groupwise.backends.common.adapters import read_adapter, write_mlx
from groupwise.backends.protocols import Learner
from groupwise.config import Config, Trait, options_with
from groupwise.config.recipe import as_recipe
from groupwise.errors import UsageError
from groupwise.runs.checkpoints import Checkpoints
from groupwise.runs.folder import (
    FORMAT_VERSION,
    HELD_OUT_ROWS,
    Log,
    Run,
    is_run,
    result_name,
    to_json,
)
from groupwise.system import atomic

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

Save = Callable[[Path], None]
"""Writes the model as it now stands into a folder."""


class RunWriter:
    """Making one checks that the folder may be used. Nothing is written until `open`."""

    def __init__(self, config: Config, data_hash: str) -> None:
        self._config, self._data_hash = config, data_hash
        self.run = Run(Path(config.output).expanduser() if config.output else _unused_name())
        self._path = self.run.path
        self._result = self._path / result_name(config)
        self._checkpoints = Checkpoints(self._path / "checkpoints")
        self._check()

    def _check(self) -> None:
        path = self._path
        if is_run(path) and self._config.resume:
            self._check_same_run()
        elif is_run(path):
            raise UsageError(
                f"{path} already holds a run. Continue it with --resume, or give a new --output."
            )
        elif path.is_file() or any(not file.name.startswith(".") for file in path.glob("*")):
            raise UsageError(
                f"{path} is in use by other files. Give --output a new or empty folder."
            )

    def _check_same_run(self) -> None:
        if not (self._path / "config.yaml").exists():
            return
        before, now = as_recipe(self.run.config), as_recipe(self._config)
        free = set(options_with(Trait.RESUMABLE))
        if before["quantization"] != "none" and "mlx" in (before["backend"], now["backend"]):
            free -= {"backend"}  # Each quantises in its own way, so the base would change.
        if changed := [
            f"{name} was {before[name]!r} and is now {now[name]!r}"
            for name in now
            if name not in free and before[name] != now[name]
        ]:
            raise UsageError(
                f"This is not the run in {self._path}: {'; '.join(changed)}. Resume with the same "
                "options, or start a new run with another --output."
            )
        if json.loads((self._path / "run.json").read_text())["data_hash"] != self._data_hash:
            raise UsageError(
                f"The data has changed since the run in {self._path} began. Restore it, or start "
                "a new run with another --output."
            )
        if self._result.exists() and not self._checkpoints.steps():
            raise UsageError(
                f"The run in {self._path} has finished, and has no checkpoint left to continue "
                "from. Give a new --output."
            )
        step = max(self._checkpoints.steps(), default=0)
        if step > self._config.steps and not self._config.epochs:
            raise UsageError(f"The run in {self._path} is at step {step}. Raise steps past it.")

    @contextmanager
    def open(self, config: Config, dtype: str) -> Iterator[Run]:
        """Take the folder. `config` is the first one with its epochs turned into steps."""
        self._config = config
        try:
            with atomic.locked(self._path, "training"):
                self._check()  # Another run may have come and gone while the model loaded.
                self._describe(dtype)
                yield self.run
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise UsageError(
                f"Cannot write to {self._path}: {error.strerror}. What was saved before is intact. "
                "Make room, and run the same command with --resume."
            ) from error

    def _describe(self, dtype: str) -> None:
        marker = {
            "format_version": FORMAT_VERSION,
            "groupwise": __version__,
            "data_hash": self._data_hash,
            "dtype": dtype,
        }
        atomic.write_file(self._path / "run.json", to_json(marker))
        recipe = as_recipe(self._config.replace(output=self._path, resume=False))
        text = yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)
        atomic.write_file(self._path / "config.yaml", text)

    def append(self, log: Log, records: Iterable[dict[str, Any]]) -> None:
        with self._log(log).open("a", encoding="utf-8") as file:
            file.writelines(to_json(record) + "\n" for record in records)

    def checkpoint(self, step: int, learner: Learner, files: dict[str, Any]) -> None:
        """Save the learner, each of `files` as JSON, and how far each log has come."""
        for log in get_args(Log):
            atomic.flush(self._log(log))
        sizes = {log: self._log(log).stat().st_size for log in get_args(Log)}
        self._checkpoints.save(
            step, learner, files | {"logs": sizes}, self._config.keep_checkpoints
        )

    def restore(self, learner: Learner) -> dict[str, Any]:
        """Take the learner and the logs back to the newest sound checkpoint. Returns its files."""
        for folder in (self._path, self._path / "checkpoints"):
            atomic.sweep(folder)
        notes = self._checkpoints.restore(learner)
        step = notes["learner"]["version"] if notes else 0
        sizes = {log: notes.get("logs", {}).get(log, 0) for log in get_args(Log)}
        for log in ("metrics", "evaluations"):  # The run reads these back. Samples may be deleted.
            path = self._log(log)
            if (path.stat().st_size if path.exists() else 0) < sizes[log]:
                raise UsageError(
                    f"{path} is shorter than it was at step {step}. Restore it from a "
                    "copy, or start a new run with another --output."
                )
        # A finished run's last evaluation came after its checkpoint, and stands.
        if step < self._config.steps or not self.is_finished:
            (self._path / "summary.json").unlink(missing_ok=True)
            for log in get_args(Log):
                with self._log(log).open("ab") as file:
                    file.truncate(min(sizes[log], file.tell()))
        return notes

    @property
    def is_finished(self) -> bool:
        return (self._path / "summary.json").exists()

    def save_result(self, save: Save) -> None:
        with atomic.new_folder(self._result, replace=True) as folder:
            save(folder)
        if self._config.mlx_adapter:
            with atomic.new_files(self._path) as draft:
                write_mlx(read_adapter(self._result), draft)

    def best(self) -> dict[str, Any] | None:
        """The `step` and `score` of the weights in best/."""
        note = self._path / "best" / "best.json"
        return json.loads(note.read_text()) if note.exists() else None

    def keep_if_best(self, step: int, score: float | None, save: Save) -> None:
        """best/ holds its own score, so it stays true when a resume takes the logs back."""
        best = self.best()
        if score is not None and (best is None or best["score"] is None or score > best["score"]):
            with atomic.new_folder(self._path / "best", replace=True) as folder:
                save(folder)
                (folder / "best.json").write_text(to_json({"step": step, "score": score}))

    def rescore_best(self, scores: Mapping[int, float | None]) -> None:
        """With no score for its step, the next evaluation takes its place."""
        if best := self.best():
            note = to_json(best | {"score": scores.get(best["step"])})
            atomic.write_file(self._path / "best" / "best.json", note)

    def save_held_out(self, rows: Iterable[Mapping[str, Any]]) -> None:
        text = "".join(to_json(dict(row)) + "\n" for row in rows)
        atomic.write_file(self._path / HELD_OUT_ROWS, text)

    def save_summary(self, summary: dict[str, Any]) -> None:
        atomic.write_file(self._path / "summary.json", to_json(summary, indent=2) + "\n")

    def _log(self, log: Log) -> Path:
        return self._path / f"{log}.jsonl"


def with_recorded_dtype(config: Config) -> Config:
    """A run that is resumed goes on in its own number type, whatever this CPU would choose."""
    if not (config.resume and config.output and is_run(path := Path(config.output).expanduser())):
        return config
    # Before the type was recorded, auto always meant float32 on a CPU.
    return config.with_auto_dtype(
        json.loads((path / "run.json").read_text()).get("dtype", "float32")
    )


def _unused_name() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    path, copies = Path("runs", stamp), 1
    while path.exists():
        copies += 1
        path = Path("runs", f"{stamp}-{copies}")
    return path
