"""Read a run's folder. docs/run-folder.md gives the format."""

import json
import math
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import yaml

from groupwise.config import Config, TuningOptions
from groupwise.config.recipe import as_recipe, read_recipe
from groupwise.errors import UsageError
from groupwise.runs import migrations
from groupwise.runs.evaluation import EvaluationRecord
from groupwise.system.secrets import redact, redactor

FORMAT_VERSION = 2

Log = Literal["metrics", "samples", "evaluations", "eval_samples"]


class RunFolder:
    """A run's files, read on demand and in today's format. `groupwise.Run` adds `export`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path: Path = Path(path)
        """The run's folder."""
        self.rewards_in_memory: list[Any] | None = None
        """The rewards that `train` was given, if it returned this run. No file can hold them."""
        self._has_read_secrets = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    @property
    def config(self) -> Config:
        """The run's options, with those that were chosen for it."""
        if not (path := self._file("config.yaml")).is_file():
            raise _damaged(path)
        return Config(**migrations.recipe(read_recipe(path)))

    @property
    def record(self) -> dict[str, Any]:
        """run.json: what the run was made from, and what each resume changed."""
        return migrations.run_record(_parsed(self._file("run.json"), "data_hash"))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A record for each step."""
        return migrations.metrics(read_log(self, "metrics"), self)

    @property
    def evaluations(self) -> list[dict[str, Any]]:
        """A record for each evaluation on the held-out problems."""
        # One that was graded again is in the log twice.
        lines = {line["step"]: line for line in read_log(self, "evaluations")}
        return migrations.evaluations(list(lines.values()), read_log(self, "eval_samples"), self)

    @property
    def evaluation_records(self) -> list[EvaluationRecord]:
        """`evaluations`, as `compare` takes them."""
        return list(map(EvaluationRecord.from_line, self.evaluations))

    @property
    def summary(self) -> dict[str, Any]:
        """The verdict, with `before` and `after` if there was held-out data."""
        return migrations.summary(self._redactor()(_parsed(self._result("summary.json"), "steps")))

    @property
    def adapter(self) -> Path:
        """The folder of the trained adapter, in PEFT's format."""
        if self.config.tuning == "full":
            raise UsageError(f"The run in {self.path} tuned the whole model. Use its `model`.")
        return self._result("adapter")

    @property
    def model(self) -> Path:
        """The folder of a fully tuned model, in transformers' format."""
        if self.config.tuning != "full":
            raise UsageError(f"The run in {self.path} tuned an adapter. Use its `adapter`.")
        return self._result("model")

    @property
    def best(self) -> Path:
        """Like `adapter` or `model`, from the evaluation with the highest held-out score."""
        if not (path := self._file("best")).exists():
            raise UsageError(
                f"The run in {self.path} has kept no best. That needs eval_data, keep_best and an "
                "evaluation after the first step."
            )
        return path

    def _redactor(self) -> Callable[[Any], Any]:
        """Return `redact` for this folder's files, which may have been saved with secrets."""
        if not self._has_read_secrets:
            self._has_read_secrets = True
            with suppress(UsageError):
                _ = self.config  # Reading it makes the secrets in it known.
        return redactor()

    def _result(self, name: str) -> Path:
        if not (path := self._file(name)).exists():
            raise UsageError(
                f"The run in {self.path} has not finished. Continue it with: {resume_command(self)}"
            )
        return path

    def _file(self, name: str) -> Path:
        if not is_run(self.path):
            raise UsageError(f"{self.path} is not a Groupwise run: it has no run.json.")
        version = _parsed(self.path / "run.json", "format_version")["format_version"]
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{self.path} is in run format {version}. Upgrade Groupwise to open it."
            )
        return self.path / name


def _parsed(path: Path, needed: str) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict) and needed in content:
            return content
    raise _damaged(path)


def _damaged(path: Path) -> UsageError:
    return UsageError(f"{path} is missing or damaged. If the run was copied, copy all of it again.")


def result_name(options: TuningOptions) -> str:
    """Return the folder that a run's result goes into, which is also the option that loads it."""
    return "model" if options.tuning == "full" else "adapter"


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file()


def recipe_text(run: RunFolder) -> str:
    """Return config.yaml for showing. The file itself may have been saved with secrets."""
    recipe, saved = as_recipe(run.config), read_recipe(run.path / "config.yaml")
    shown = {name: value for name, value in recipe.items() if name in (*saved, "lora_rank")}
    return yaml.safe_dump(redact(shown), sort_keys=False, allow_unicode=True)


def resume_command(run: RunFolder, *, under_torchrun: bool = False) -> str:
    command = shlex.join(["groupwise", "train", str(run.path / "config.yaml"), "--resume"])
    return f"torchrun ... -m {command}" if under_torchrun else command


def warm_up_command(run: RunFolder) -> str:
    words = [str(run.path / "config.yaml"), "sft_epochs=1", f"output={run.path}-warm"]
    return shlex.join(["groupwise", "train", *words])


def read_log(run: RunFolder, log: Log) -> Iterator[dict[str, Any]]:
    path, redacted = run._file(f"{log}.jsonl"), run._redactor()
    if path.exists():
        with path.open("rb") as lines:  # A line with no end is still being written.
            for line in filter(lambda line: line.endswith(b"\n"), lines):
                try:
                    yield redacted(json.loads(line))
                except ValueError:
                    if log != "samples":  # No result rests on those.
                        raise _damaged(path) from None


def held_out_samples(run: RunFolder, name: str | None = None) -> dict[int, list[dict[str, Any]]]:
    """Return each evaluation's replies by step, as last graded. `name` is a further set's."""
    by_step: dict[int, list[dict[str, Any]]] = {}
    for sample in read_log(run, "eval_samples"):
        if sample.get("set") == name:
            by_step.setdefault(sample["step"], []).append(sample)
    attempts = run.config.eval_samples
    sizes = {
        record.step: attempts * len((record.sets[name] if name else record).problems)
        for record in run.evaluation_records
    }
    return {step: samples[-sizes[step] :] for step, samples in by_step.items() if step in sizes}


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON without secrets. A number that is not finite becomes null."""

    def plain(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: plain(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [plain(inner) for inner in item]
        if hasattr(item, "tolist"):
            return plain(item.tolist())
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(redact(plain(value)), indent=indent, default=lambda item: redact(str(item)))
