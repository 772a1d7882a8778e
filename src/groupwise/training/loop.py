"""The one loop: evaluate, then sample, score, update and log, then give a verdict."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from groupwise.config import Config
from groupwise.config.recipe import configure
from groupwise.data.problems import fingerprint, training_problems
from groupwise.distributed.launching import launch, split_for
from groupwise.distributed.leader import Leader
from groupwise.errors import JobFailure, UsageError
from groupwise.eval.evaluate import answer_budget, evaluate
from groupwise.rewards.metrics import sample_rows
from groupwise.runs import stopping
from groupwise.runs.diagnoses import Diagnosis, diagnose, leak
from groupwise.runs.display import Display
from groupwise.runs.evidence import held_out_score
from groupwise.runs.folder import Run, resume_command
from groupwise.runs.interrupts import Interrupts
from groupwise.runs.report import write_report
from groupwise.runs.summary import summarize
from groupwise.runs.trackers import Trackers
from groupwise.runs.writer import RunWriter, with_recorded_dtype
from groupwise.system import launched
from groupwise.training.feed import Fed, feed
from groupwise.training.joining import check_shared, on_all_ranks
from groupwise.training.preflight import Job

log = logging.getLogger(__name__)


def train(recipe: str | os.PathLike[str] | Config | None = None, /, **options: Any) -> Run:
    """Train a model and return its run.

    `recipe` is a YAML file, the name of a shipped recipe, or a `Config`. Keywords override it.
    """
    config = with_recorded_dtype(configure(recipe, options))
    if split := split_for(config):
        return launch("train", config, split)
    return Run(on_all_ranks(config, partial(_lead, config)))


def _lead(config: Config, workers: Leader | None) -> Path:
    with Display() as display:
        problems, held_out = training_problems(config)
        writer = RunWriter(config, fingerprint(problems, held_out))
        display.phase("Loading the model")
        job = Job(config, problems, held_out, workers)
        display.facts(**job.facts, Output=str(writer.run.path))
        backend = job.stepper.collector.backend
        with writer.open(job.config, backend.dtype) as run, closing(backend.sampler):
            if workers and config.sharding == "fsdp":
                check_shared(workers, run.path / "run.json")
            try:
                Loop(job, writer, display).run()
            except (KeyboardInterrupt, UsageError, JobFailure):
                display.facts(
                    Resume=resume_command(
                        run, under_torchrun=bool(workers) and not launched.folder()
                    )
                )
                raise
        display.conclude(run)
    if run.summary["stopped"] and (runaway := stopping.runaway(run.metrics, job.config)):
        raise UsageError(runaway)
    return run.path


class Loop:
    """Takes up a run from its newest checkpoint, or from the start."""

    def __init__(self, job: Job, writer: RunWriter, display: Display) -> None:
        self._job, self._writer, self._display = job, writer, display
        self._config, self._stepper, self._learner = job.config, job.stepper, job.stepper.learner
        self._interrupts = Interrupts()
        self._batch = writer.restore(self._learner)
        self._metrics, self._evaluations = writer.run.metrics, writer.run.evaluations
        job.curriculum.restore(self._metrics)
        self._feed = feed(job, self._metrics, display)
        self._trackers = Trackers(job.config, writer.run.path, self._learner.version)
        self._said: set[str] = set()

    def run(self) -> None:
        config, writer = self._config, self._writer
        self._display.begin(self._learner.version, config.steps)
        self._warn(leak(self._job.leaked, len(self._job.held_out)))
        with self._trackers, self._interrupts.taken():
            try:
                stopped = self._train()
            except (KeyboardInterrupt, UsageError, JobFailure):  # Such as a reward that failed.
                with self._interrupts.deferred():  # So that no signal hides why it is ending.
                    step = self._learner.version
                    if self._interrupts.whole and step == len(self._metrics):
                        writer.checkpoint(self._learner, self._batch)
                        self._display.facts(Saved=f"a checkpoint after step {step}")
                    raise
            writer.save_result(self._stepper.save)
            self._evaluate()
            summary = summarize(self._metrics, self._evaluations)
            summary |= {"stopped": stopped, "best": writer.best()}
            writer.save_summary(summary)
            write_report([writer.run], writer.run.path / "report.html")
            self._trackers.conclude(summary)

    def _train(self) -> str | None:
        """Returns why it stopped short of the last step, if it did."""
        config, stopped = self._config, None
        while (step := self._learner.version) < config.steps:
            if step == 0 or _due(step, config.eval_every):
                self._evaluate()
            self._warn(diagnose(self._metrics, self._evaluations))
            if stopped := stopping.reason(self._metrics, self._evaluations, config):
                break
            if step and _due(step, config.save_every):
                self._checkpoint()
            self._step()
        self._checkpoint()
        return stopped

    def _step(self) -> None:
        display, started = self._display, time.perf_counter()
        reused = self._batch and Fed(self._batch, [], defaultdict(float))
        batch, rows, seconds = reused or next(self._feed)

        progress = self._interrupts.yielding(display.phase("Learning"))
        with self._interrupts.deferred():  # The weights and the logs move on together.
            metrics, batch = self._stepper.learn(batch, progress)
            self._batch = batch if metrics["step"] % self._config.updates_per_batch else None
            total = time.perf_counter() - started
            metrics["reference_seconds"] += seconds["weigh"] * ("kl" in batch.figures)
            others = seconds["sample"] + seconds["score"] + metrics["reference_seconds"]
            metrics |= {
                "reused": not rows,
                "sample_seconds": seconds["sample"],
                "score_seconds": seconds["score"],
                "update_seconds": total - others,
                "step_seconds": total,
                "tokens_per_second": metrics["completion_tokens"] / total,
                "peak_memory": self._stepper.collector.backend.peak_memory(),
            }
            self._writer.append("samples", rows)
            self._writer.append("metrics", [metrics])
            self._metrics.append(metrics)
        self._trackers.log("train", metrics, rows)
        display.step(metrics)

    def _evaluate(self) -> None:
        """Unless this step has been evaluated already, as a resumed one may have."""
        job, step, started = self._job, self._learner.version, time.perf_counter()
        if not job.held_out or any(past["step"] == step for past in self._evaluations):
            return
        result = evaluate(
            self._stepper.collector,
            self._stepper.rubric,
            job.held_out,
            answer_budget(self._config),
            context=job.context(),
            progress=self._display.phase("Evaluating"),
        )
        figures = {"step": step, **result.figures(), "leaked": job.leaked}
        figures["seconds"] = time.perf_counter() - started
        rows = sample_rows(step, result.groups, result.scores)
        with self._interrupts.deferred():
            if step and self._config.keep_best:
                self._writer.keep_if_best(step, held_out_score(figures), self._stepper.save)
            self._writer.append("eval_samples", rows)
            self._evaluations.append(figures | result.per_problem())
            self._writer.append("evaluations", self._evaluations[-1:])
        self._trackers.log("eval", figures, rows)
        self._display.evaluation(figures)

    def _warn(self, diagnoses: Iterable[Diagnosis]) -> None:
        for diagnosis in diagnoses:
            if diagnosis.name not in self._said:
                self._said.add(diagnosis.name)
                log.warning("%s", diagnosis)

    def _checkpoint(self) -> None:
        with self._interrupts.deferred():
            self._writer.checkpoint(self._learner, self._batch)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
