"""The run folder: `Run` reads one, and `RunWriter` fills one. docs/runs.md gives the format."""

import errno
import json
import math
import os
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_args

import yaml
from filelock import FileLock, Timeout

from groupwise import __version__
from groupwise.config import Config, MemoryOptions
from groupwise.errors import UsageError
from groupwise.protocols import Learner
from groupwise.recipe import as_recipe, read_recipe
from groupwise.runs import atomic
from groupwise.runs.checkpoints import Checkpoints

FORMAT_VERSION = 1

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

Log = Literal["metrics", "samples", "evaluations", "eval_samples"]

MAY_CHANGE_ON_RESUME = frozenset(
    {"output", "resume", "steps", "save_every", "keep_checkpoints", "eval_every"}
    | {"backend", "device", "fast_path", "cpu_kernels", *MemoryOptions.model_fields}
)


class Run:
    """A run's folder, read on demand."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def config(self) -> Config:
        return Config(**read_recipe(self._file("config.yaml")))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A record for each step."""
        return list(read_log(self, "metrics"))

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """A record for each evaluation on the held-out problems."""
        return list(read_log(self, "evaluations"))

    @property
    def summary(self) -> dict[str, Any]:
        """The verdict, with `before` and `after` if there was held-out data."""
        summary: dict[str, Any] = json.loads(self._result("summary.json").read_text("utf-8"))
        return summary

    @property
    def adapter(self) -> Path:
        """The folder of the trained adapter, in PEFT's format."""
        return self._result("adapter")

    def _result(self, name: str) -> Path:
        if not (path := self._file(name)).exists():
            raise UsageError(
                f"The run in {self.path} has not finished. Continue it with: {resume_command(self)}"
            )
        return path

    def _file(self, name: str) -> Path:
        if not is_run(self.path):
            raise UsageError(f"{self.path} is not a Groupwise run: it has no run.json.")
        version = json.loads((self.path / "run.json").read_text("utf-8"))["format_version"]
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{self.path} is in run format {version}. Upgrade Groupwise to open it."
            )
        return self.path / name


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file()


def resume_command(run: Run) -> str:
    return shlex.join(["groupwise", "train", str(run.path / "config.yaml"), "--resume"])


def read_log(run: Run, log: Log) -> Iterator[dict[str, Any]]:
    path = run._file(f"{log}.jsonl")
    if path.exists():
        with path.open("rb") as lines:  # A line with no end is still being written.
            yield from (json.loads(line) for line in lines if line.endswith(b"\n"))


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN: a number that is not finite becomes null."""

    def plain(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: plain(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [plain(inner) for inner in item]
        if hasattr(item, "tolist"):
            return plain(item.tolist())
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(plain(value), indent=indent, default=str)


class RunWriter:
    """Making one checks that the folder may be used. Nothing is written until `open`."""

    def __init__(self, config: Config, data_hash: str) -> None:
        self._config, self._data_hash = config, data_hash
        self.run = Run(Path(config.output).expanduser() if config.output else _unused_name())
        self._path = self.run.path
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
        if changed := [
            f"{name} was {before[name]!r} and is now {now[name]!r}"
            for name in now
            if name not in MAY_CHANGE_ON_RESUME and before[name] != now[name]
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
        if (self._path / "adapter").exists() and not self._checkpoints.steps():
            raise UsageError(
                f"The run in {self._path} has finished, and has no checkpoint left to continue "
                "from. Give a new --output."
            )
        if (step := max(self._checkpoints.steps(), default=0)) > self._config.steps:
            raise UsageError(f"The run in {self._path} is at step {step}. Raise steps past it.")

    @contextmanager
    def open(self) -> Iterator[Run]:
        lock = FileLock(self._path / ".lock", blocking=False)
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UsageError(
                f"Another process is training in {self._path}. Stop it, or choose another --output."
            ) from None
        except OSError as error:
            raise UsageError(
                f"Cannot write to {self._path}: {error.strerror}. Choose another --output."
            ) from error
        try:
            self._check()  # Another run may have come and gone while the model loaded.
            marker = {
                "format_version": FORMAT_VERSION,
                "groupwise": __version__,
                "data_hash": self._data_hash,
            }
            atomic.write_file(self._path / "run.json", to_json(marker))
            recipe = as_recipe(self._config.replace(output=self._path, resume=False))
            text = yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)
            atomic.write_file(self._path / "config.yaml", text)
            yield self.run
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise UsageError(
                f"Cannot write to {self._path}: {error.strerror}. What was saved before is intact. "
                "Make room, and run the same command with --resume."
            ) from error
        finally:
            lock.release()

    def append(self, log: Log, records: Iterable[dict[str, Any]]) -> None:
        with self._log(log).open("a", encoding="utf-8") as file:
            file.writelines(to_json(record) + "\n" for record in records)

    def checkpoint(self, learner: Learner) -> None:
        """Save the learner and how far each log has come."""
        for log in get_args(Log):
            atomic.flush(self._log(log))
        sizes = {log: self._log(log).stat().st_size for log in get_args(Log)}
        self._checkpoints.save(learner, sizes, self._config.keep_checkpoints)

    def restore(self, learner: Learner) -> None:
        """Return the learner and the logs to the newest sound checkpoint, or to the start."""
        sizes = self._checkpoints.restore(learner) or {}
        if learner.version == self._config.steps and (self._path / "summary.json").exists():
            return  # A finished run: its last evaluation came after the checkpoint, and stands.
        (self._path / "summary.json").unlink(missing_ok=True)
        for log in get_args(Log):
            with self._log(log).open("ab") as file:
                file.truncate(min(sizes.get(log, 0), file.tell()))

    def save_adapter(self, save: Callable[[Path], None]) -> None:
        with atomic.new_folder(self._path / "adapter") as folder:
            save(folder)

    def save_summary(self, summary: dict[str, Any]) -> None:
        atomic.write_file(self._path / "summary.json", to_json(summary, indent=2) + "\n")

    def _log(self, log: Log) -> Path:
        return self._path / f"{log}.jsonl"


def _unused_name() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    path, copies = Path("runs", stamp), 1
    while path.exists():
        copies += 1
        path = Path("runs", f"{stamp}-{copies}")
    return path
