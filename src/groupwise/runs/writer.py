"""Fill a run's folder, so that a run neither overwrites another nor loses what it has saved."""

import errno
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, get_args

import yaml

from groupwise import __version__
from groupwise.backends.common.adapters import read_adapter, write_mlx
from groupwise.backends.protocols import Learner
from groupwise.config import Config
from groupwise.config.recipe import as_recipe
from groupwise.data.run_data import RunData
from groupwise.errors import UsageError
from groupwise.runs import lineage, migrations, trust
from groupwise.runs.checkpoints import Checkpoints
from groupwise.runs.folder import (
    FORMAT_VERSION,
    Log,
    RunFolder,
    is_run,
    result_name,
    to_json,
)
from groupwise.runs.identity import data_digest, file_digests, reward_code
from groupwise.runs.resuming import Changes, check_same_data, check_same_options
from groupwise.runs.thumbnails import keep_thumbnails
from groupwise.system import atomic
from groupwise.types import Problem, Progress, no_progress

logger = logging.getLogger(__name__)

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

Save = Callable[[Path], None]
"""Writes the model as it now stands into a folder."""


class RunWriter:
    """The constructor checks that the folder may be used. Nothing is written until `open`."""

    def __init__(self, config: Config, data: RunData, progress: Progress = no_progress) -> None:
        self._config, self._files = config, file_digests(config)
        self._data, self._digest = data, data_digest(data, progress)
        self._sft_steps, self._dtype = 0, ""
        self._chosen: Mapping[str, str] = {}
        self._held_out: Mapping[str | None, Sequence[Problem]] = {}
        self.changes: Changes = {}
        """What this resume does otherwise than the run has so far."""
        self.run = RunFolder(Path(config.output).expanduser() if config.output else unused_name())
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
        if not (self._path / "config.yaml").exists() and not self._checkpoints.steps():
            return  # It was stopped as it began.
        step = max(self._checkpoints.steps(), default=0)
        self.changes = check_same_options(self.run, self._config, self._files, step)
        self.changes |= check_same_data(self.run, self._config, self._data, self._digest)
        if (self._result.exists() or self.is_finished) and not self._checkpoints.steps():
            raise UsageError(
                f"The run in {self._path} has finished, and has no checkpoint left to continue "
                "from. Give a new --output."
            )
        last = self._config.steps + self.run.record["sft_steps"]
        if step > last and not self._config.epochs:
            raise UsageError(f"The run in {self._path} is at step {step}. Raise steps past it.")

    @contextmanager
    def open(
        self,
        config: Config,
        dtype: str,
        sft_steps: int,
        held_out: Mapping[str | None, Sequence[Problem]],
        chosen: Mapping[str, str],
    ) -> Iterator[RunFolder]:
        """Lock the folder for a run whose model has loaded.

        `config` has its epochs turned into steps. `held_out` has the problems to be evaluated, by
        their set's name in the logs. `chosen` has the reason for each option that was chosen.
        """
        self._config, self._files = config, file_digests(config)  # It may just have downloaded.
        self._sft_steps, self._dtype = sft_steps, dtype
        self._held_out, self._chosen = held_out, chosen
        try:
            with atomic.locked(self._path, "training"):
                self._check()  # Another run may have come and gone while the model loaded.
                if not is_run(self._path):  # One that is resumed waits for its checkpoint to load.
                    self._describe(0)
                    lineage.record_start(self.run)
                yield self.run
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise UsageError(
                f"Cannot write to {self._path}: {error.strerror}. What was saved before is intact. "
                "Make room, and run the same command with --resume."
            ) from error

    def _describe(self, step: int) -> None:
        """Write run.json and config.yaml for a run that goes on from `step`."""
        code, earlier = reward_code(self._config), {}
        changes = dict(self.changes)
        if is_run(self._path):
            earlier = self.run.record
            if earlier["reward_code"] not in (None, code):
                changes["rewards"] = ["their earlier code", "edited code"]
            earlier = migrations.resumed_record(self.run, self._held_out, changes)
        self.changes = changes if step else {}
        made = [{"step": step, "options": changes}] if self.changes else []
        record = earlier | {
            "format_version": FORMAT_VERSION,
            "groupwise": __version__,
            "data_hash": self._digest.problems,
            "dtype": self._dtype,
            "sft_steps": self._sft_steps,
            "columns": self._digest.columns,
            "has_images": self._digest.has_images,
            "files": earlier.get("files", {}) | self._files,
            "reward_code": code,
            "rows_as_given": earlier.get("rows_as_given", False),
            "changes": earlier.get("changes", []) + made,
            "chosen": earlier.get("chosen", {}) | dict(self._chosen),
        }
        atomic.write_file(self._path / "run.json", to_json(record))
        recipe = as_recipe(self._config.replace(output=self._path, resume=False))
        text = yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)
        atomic.write_file(self._path / "config.yaml", text)
        trust.grant(self.run, trust.all_references(self.run.config))

    def append(self, log: Log, records: Sequence[dict[str, Any]]) -> None:
        if log in ("samples", "eval_samples"):
            keep_thumbnails(self._path, records)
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
        files = self._checkpoints.restore(learner)
        step = files["learner"]["version"] if files else 0
        sizes = {log: files.get("logs", {}).get(log, 0) for log in get_args(Log)}
        # A finished run's last evaluation came after its checkpoint. It stands if the run goes on.
        record, is_over = self.run.record, self.is_finished
        if is_over and self.run.summary["steps"] == step:
            sizes |= {log: self._size(log) for log in ("evaluations", "eval_samples")}
            ended = {"finished": {"step": step, "logs": sizes}}
            atomic.write_file(self._path / "run.json", to_json(record | ended))
        elif record.get("finished", {}).get("step") == step:
            sizes = record["finished"]["logs"]
        for log in ("metrics", "evaluations"):  # The run reads these back. Samples may be deleted.
            if self._size(log) < sizes[log]:
                raise UsageError(
                    f"{self._log(log)} is shorter than it was at step {step}. Restore it from a "
                    "copy, or start a new run with another --output."
                )
        if not files and self._size("metrics"):
            logger.warning("The run in %s has no checkpoint, so it starts again.", self._path)
        self._describe(step)
        if step < self._sft_steps + self._config.steps:
            (self._path / "summary.json").unlink(missing_ok=True)
        for log in get_args(Log):
            with self._log(log).open("a+b") as file:
                file.truncate(_whole_lines(file, sizes[log]))
        return migrations.checkpoint(files, self.run)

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

    def keep_if_best(self, step: int, score: float | None, chosen_on: int, save: Save) -> None:
        best = self.best()
        if score is None:
            return
        # After a resume has taken the logs back, the same steps earn the same score again.
        is_again = best and best.get("is_orphan") and score == best["score"]
        if best is None or best["score"] is None or score > best["score"] or is_again:
            with atomic.new_folder(self._path / "best", replace=True) as folder:
                save(folder)
                note = {"step": step, "score": score, "chosen_on": chosen_on}
                (folder / "best.json").write_text(to_json(note))

    def rescore_best(
        self, scores: Mapping[int, float | None], *, is_new_scale: bool = False
    ) -> None:
        """Give best/ its step's score, from `scores` for every evaluation that the logs hold.

        If the logs have gone back to before that step, best/ is an orphan: a later evaluation of
        the same step may be of other weights. It keeps its score, unless the scale has changed.
        With a score of None, the next evaluation replaces it.
        """
        if not (best := self.best()):
            return
        if best.get("is_orphan") or best["step"] not in scores:
            note = best | {"is_orphan": True} | ({"score": None} if is_new_scale else {})
        else:
            note = best | {"score": scores[best["step"]]}
        if note != best:
            atomic.write_file(self._path / "best" / "best.json", to_json(note))

    def save_summary(self, summary: dict[str, Any]) -> None:
        atomic.write_file(self._path / "summary.json", to_json(summary, indent=2) + "\n")

    def _size(self, log: Log) -> int:
        return self._log(log).stat().st_size if self._log(log).exists() else 0

    def _log(self, log: Log) -> Path:
        return self._path / f"{log}.jsonl"


def _whole_lines(file: IO[bytes], size: int) -> int:
    """Return how many of a log's first `size` bytes are whole lines."""
    end = min(size, file.seek(0, os.SEEK_END))
    while end:
        start = file.seek(max(0, end - 2**16))
        if (newline := file.read(end - start).rfind(b"\n")) >= 0:
            return start + newline + 1
        end = start
    return 0


def unused_name() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    path, copies = Path("runs", stamp), 1
    while path.exists():
        copies += 1
        path = Path("runs", f"{stamp}-{copies}")
    return path
