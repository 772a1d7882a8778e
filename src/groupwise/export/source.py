"""What is exported or merged: one of a run's sets of weights, an adapter or a model."""

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from groupwise.backends import load_backend
from groupwise.backends.choosing import is_mlx_quantized
from groupwise.config import Config, TuningOptions
from groupwise.config.recipe import IN_MEMORY
from groupwise.errors import UsageError
from groupwise.export.manifest import CARRIED, folder_config
from groupwise.rewards.loading import task_instruction, task_instructions
from groupwise.runs.checkpoints import Checkpoints
from groupwise.runs.folder import Run, is_run, result_name

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    config: Config
    """Loads the weights, and has the prompt that they were trained with."""
    start: Config | None = None
    """Loads the model as training found it, where that is known."""
    run: Run | None = None
    recipe: Config | None = None
    step: int | None = None
    in_checkpoint: bool = False
    """Until it is `unpacked`, `config` loads only where training began."""

    def unpacked(self, folder: Path) -> "Source":
        """A checkpoint becomes a result in `folder`, by the code that would resume and save it."""
        recipe = self.recipe
        if not (self.in_checkpoint and self.run and recipe and self.step is not None):
            return self
        tuning = {name: getattr(recipe, name) for name in TuningOptions.model_fields}
        learner = load_backend(self.config.replace(**tuning), training=True).learner
        Checkpoints(self.run.path / "checkpoints").load(self.step, learner)
        folder.mkdir()
        learner.save_result(folder)
        tokenizer = self.config.tokenizer or self.config.model
        config = self.config.replace(**{result_name(recipe): folder}, tokenizer=tokenizer)
        return replace(self, config=config, in_checkpoint=False)


def find_source(
    name: str, checkpoint: str | None = None, base: str | None = None, task: str | None = None
) -> Source:
    """`name` is a run, a folder within one, a model's or an adapter's folder, or a Hub name."""
    path = Path(name).expanduser()
    run, named = _enclosing_run(path)
    if named and checkpoint:
        raise UsageError(f"{name} already names the weights. Leave --checkpoint out.")
    if run:
        return _of_run(run, named or checkpoint or "final", base, task)
    if checkpoint or task:
        raise UsageError(f"--checkpoint and --task need a run, and {name} has no run.json.")
    could_be_on_hub = len(path.parts) in (1, 2) and not Path(path.parts[0]).exists()
    if not (path.is_dir() or could_be_on_hub):
        raise UsageError(f"There is no folder {name}. Give a run, a model or an adapter.")
    config = folder_config(path, base) if path.is_dir() else Config(model=name)
    if base and not config.adapter:
        raise UsageError(f"--model is for an adapter's base, but {name} is none. Leave it out.")
    config = _exactly(config)
    return Source(config, config.replace(adapter=None) if config.adapter else None)


def _exactly(config: Config) -> Config:
    """Loaded so, two models differ by their weights and not by their arithmetic."""
    rounded_by_mlx = config.backend == "mlx" and config.quantization != "none"
    if rounded_by_mlx or is_mlx_quantized(config.model):
        return config.replace(backend="mlx", dtype="float32")
    return config.replace(backend="pytorch", device="cpu", dtype="float32", fast_path=False)


def _enclosing_run(path: Path) -> tuple[Run | None, str | None]:
    """The run that `path` is or lies in, and which of its weights the path names."""
    if is_run(path):
        return Run(path), None
    whole = path.absolute()
    if is_run(whole.parent) and path.name in ("best", "adapter", "model"):
        return Run(whole.parent), "best" if path.name == "best" else "final"
    if whole.parent.name == "checkpoints" and is_run(whole.parent.parent):
        return Run(whole.parent.parent), path.name
    return None, None


def _of_run(run: Run, checkpoint: str, base: str | None, task: str | None) -> Source:
    recipe = run.config
    names = (*CARRIED, "model", "adapter", "tokenizer")
    start = Config(**{name: getattr(recipe, name) for name in names})
    if task and recipe.system_prompt:
        raise UsageError("The run gave every task the same system_prompt. Leave --task out.")
    system_prompt = recipe.system_prompt or _task_prompt(run, task)
    start = _exactly(start.replace(model=base or recipe.model, system_prompt=system_prompt))
    in_checkpoint = checkpoint not in ("final", "best")
    if start.model == IN_MEMORY and (in_checkpoint or recipe.tuning != "full"):
        raise UsageError(
            f"The run in {run.path} was given its model in Python. Save that model, and give its "
            "folder to `groupwise export` as --model."
        )
    if in_checkpoint:
        tokenizer = None if start.tokenizer == IN_MEMORY else start.tokenizer
        start = start.replace(tokenizer=tokenizer)
        return Source(start, start, run, recipe, _step(run, checkpoint), in_checkpoint=True)
    if checkpoint == "best":
        folder, step = run.best, json.loads((run.best / "best.json").read_text())["step"]
    elif (run.path / "summary.json").exists():  # A resumed run still has its earlier result.
        folder, step = run.path / result_name(recipe), run.summary["steps"]
    else:
        raise UsageError(
            f"The run in {run.path} has not finished. Export it with --checkpoint latest or best."
        )
    config = start.replace(**{result_name(recipe): folder}, tokenizer=folder)
    return Source(config, None if start.model == IN_MEMORY else start, run, recipe, step)


def _step(run: Run, checkpoint: str) -> int:
    steps = Checkpoints(run.path / "checkpoints").steps()
    if checkpoint == "latest" and steps:
        return steps[-1]
    number = checkpoint.removeprefix("step-")
    if not (number.isdecimal() and int(number) in steps):
        kept = ["latest", *map(str, steps)] if steps else []
        raise UsageError(
            f"The run in {run.path} has no checkpoint {checkpoint!r}. Choose from "
            f"{', '.join(['final', 'best', *kept])}."
        )
    return int(number)


def _task_prompt(run: Run, task: str | None) -> str | None:
    if task is None and len(tasks := task_instructions(run)) > 1:
        log.warning(
            "Of the tasks %s, only the first one's system prompt travels. `export --task` chooses.",
            ", ".join(tasks),
        )
    return task_instruction(run, task)
