"""`groupwise.train`: read the data, load the model, open the run's folder, and start the loop."""

import os
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from groupwise.config import Config
from groupwise.config.recipe import configure
from groupwise.data.run_data import read_run_data
from groupwise.distributed.group import WorkerGroup
from groupwise.distributed.launching import launch, split_for
from groupwise.distributed.ranks import check_shared, on_all_ranks
from groupwise.errors import UsageError
from groupwise.run import Run
from groupwise.runs.display import Display
from groupwise.runs.folder import RunFolder, resume_command
from groupwise.runs.forecast import Forecast
from groupwise.runs.held_out import save_held_out
from groupwise.runs.paths import with_absolute_paths
from groupwise.runs.resuming import as_begun, data_checks, recorded_warm_up
from groupwise.runs.rounds import as_next_round
from groupwise.runs.settings import as_consent, model_name
from groupwise.runs.trained_on import save_fingerprints
from groupwise.runs.writer import RunWriter, unused_name
from groupwise.system import launched
from groupwise.training.callbacks import Callbacks
from groupwise.training.engine import Engine
from groupwise.training.job import Job, prepare_job
from groupwise.training.loop import Loop
from groupwise.training.plan import describe_plan
from groupwise.training.state import from_files


def train(
    recipe: str | os.PathLike[str] | Config | None = None,
    /,
    *,
    callbacks: Iterable[Any] | None = (),
    trust: bool = False,
    **options: Any,
) -> Run:
    """Train a model and return its run.

    `recipe` is a YAML file, the name of a shipped recipe, or a `Config`. Keywords override it.
    If `model` is a run, this one goes on from it, and `trust` allows the code that it names.
    A callback is a function of each step's metrics, or an object with any of `on_step`,
    `on_evaluation` and `on_end`. Returning True stops the run, which can be resumed.
    """
    options |= {"model": model_name(options["model"])} if "model" in options else {}
    config, listeners = as_begun(configure(recipe, options)), Callbacks(callbacks)
    config = as_next_round(config, is_trusted=as_consent(trust))
    output = config.output or str(unused_name())
    config = with_absolute_paths(config.model_copy(update={"output": output}))
    if split := split_for(config):
        if listeners:
            raise UsageError(
                "callbacks cannot reach the processes that trainer_devices_fraction starts. Leave "
                "them out, or start your script under torchrun."
            )
        return Run(launch("train", config, split).path)
    run = Run(on_all_ranks(config, partial(_train_on_rank_0, config, output, listeners)))
    run.rewards_in_memory = config.rewards
    return run


def _train_on_rank_0(
    config: Config, output: str, callbacks: Callbacks, workers: WorkerGroup | None
) -> Path:
    """`output` is the folder as the user gave it."""
    with Display() as display, data_checks(config):
        data = read_run_data(config, display.phase("Reading the data", "rows"))
        writer = RunWriter(config, data, display.phase("Hashing the data", "rows"))
        pinned = recorded_warm_up(config, writer.run)
        job = prepare_job(config.model_copy(update=pinned), data, workers, display)
        as_given = job.config.model_copy(update={name: getattr(config, name) for name in pinned})
        display.facts(**describe_plan(job), Output=str(_as_given(writer.run, output).path))
        rl_step = job.costs.rl_step if job.costs else None
        forecast = Forecast(job.config, job.warm_up_steps, _curve_share(job), rl_step, job.savings)
        display.expect(job.config, forecast)
        backend = job.parts.backend
        evaluated = {name: s.problems for name, s in job.held_out_by_log_name.items()}
        chosen = {choice.option: choice.reason for choice in job.choices}
        opened = writer.open(as_given, backend.info.dtype, job.warm_up_steps, evaluated, chosen)
        with opened as run, closing(job.parts):
            if workers and (config.sharding == "fsdp" or config.is_spmd):
                check_shared(workers, run.path / "run.json")
            source = config.data if config.eval_data is None else config.eval_data
            if held_out := job.separation.data.held_out.get(None):
                save_held_out(run, held_out, has_source=isinstance(source, str))
            save_fingerprints(run, "trained_on", job.separation.trained)
            save_fingerprints(run, "held_out", job.separation.held)
            try:
                engine = Engine(job.parts, from_files(writer.restore(backend.learner)))
                has_broken_down = Loop(job, engine, writer, display, callbacks).run()
            except BaseException:
                under_torchrun = bool(workers) and not launched.folder()
                with suppress(OSError, SystemExit):  # The terminal may be what has gone.
                    shown = _as_given(run, output)
                    display.facts(Resume=resume_command(shown, under_torchrun=under_torchrun))
                raise
        display.conclude(_as_given(run, output), job.config)
    callbacks.call("on_end", Run(run.path))
    if has_broken_down:
        raise UsageError(run.summary["stopped"])
    return run.path


def _curve_share(job: Job) -> float:
    """Return the share of the held-out problems that an evaluation within a stage takes."""
    whole = sum(len(held_out.problems) for held_out in job.held_out)
    curve = sum(len(held_out.problems[: held_out.curve_size]) for held_out in job.held_out)
    return curve / whole if whole else 1.0


def _as_given(run: RunFolder, output: str) -> RunFolder:
    """Return the run under its shorter name, for showing, unless the working folder has changed."""
    return RunFolder(output) if os.path.abspath(output) == str(run.path) else run
