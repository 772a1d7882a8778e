"""The one loop: evaluate, take each stage's steps, and give a verdict."""

import logging
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from groupwise.runs import lineage
from groupwise.runs.diagnoses import Diagnosis, diagnose
from groupwise.runs.display import Display
from groupwise.runs.folder import warm_up_command
from groupwise.runs.interrupts import Interrupts
from groupwise.runs.logs import Record
from groupwise.runs.report.live import LiveReport
from groupwise.runs.rollback import COLLAPSED
from groupwise.runs.summary import best_summary, summarize
from groupwise.runs.trackers import Trackers
from groupwise.runs.wording import describe_changes
from groupwise.runs.writer import RunWriter
from groupwise.training import stopping
from groupwise.training.callbacks import Callbacks
from groupwise.training.engine import Engine
from groupwise.training.job import Job
from groupwise.training.metrics import Timer, with_costs
from groupwise.training.monitor import Monitor
from groupwise.training.saving import Saver
from groupwise.training.stage import Stage

log = logging.getLogger(__name__)


class Loop:
    """Takes a run from the engine's state to its end. It does not know what kind a stage is."""

    def __init__(
        self, job: Job, engine: Engine, writer: RunWriter, display: Display, callbacks: Callbacks
    ) -> None:
        self._job, self._engine, self._writer = job, engine, writer
        self._display, self._callbacks, self._interrupts = display, callbacks, Interrupts()
        self._monitor = Monitor(job, engine, writer, display, self._interrupts)
        self._saver = Saver(writer, job.parts.backend.learner, job.config, self._interrupts)
        self._trackers = Trackers(job.config, writer.run.path, engine.state.step)
        self._report = LiveReport(writer.run, display)
        self._metrics: list[Record] = [*writer.run.metrics]
        """A copy of metrics.jsonl, for the diagnoses and the verdict."""
        self._warm_up_command = warm_up_command(writer.run) if job.could_warm_up else None
        self._diagnosed: set[str] = {"cut_off"} if job.expects_cut_offs else set()
        """What needs no more warnings. The summary still has whatever holds at the end."""

    def run(self) -> bool:
        """Return whether a guard stopped the run because its weights had gone bad."""
        self._display.begin(self._engine.state.step, self._job.last_step)
        if changes := self._writer.changes:
            self._display.facts(Changed=describe_changes(changes))
        with self._trackers, self._report, self._interrupts.taken():
            self._monitor.regrade()
            try:
                stopped = self._train()
                self._saver.checkpoint(self._engine.state)
            except BaseException:
                with self._interrupts.deferred():  # So that no signal hides why it is ending.
                    self._checkpoint_if_sound()
                    raise
            if breakdown := self._breakdown():
                self._go_back(breakdown)
            else:
                self._conclude(stopped)
                self._saver.finish(self._engine.state)
        return bool(breakdown)

    def _train(self) -> str | None:
        """Take every step that is left. Returns why the run stopped short, if it did."""
        engine, saver = self._engine, self._saver
        for stage in self._job.stages:
            with self._interrupts.deferred():
                engine.enter(stage)
            self._display.begin_stage(stage.steps.stop)
            saver.begin_stage(engine.state)
            while (step := engine.state.step) in stage.steps:
                if breakdown := self._breakdown():
                    return breakdown
                if _evaluates_at(stage, step) and self._job.held_out:
                    with saver.timing("evaluation", engine.state):
                        self._evaluate()
                if step % (1 + step // 100) == 0:  # Diagnoses read every step, so they thin out.
                    self._warn(
                        diagnose(self._metrics, self._monitor.records, self._warm_up_command)
                    )
                if stopped := self._reason_to_stop():
                    return stopped
                self._report.refresh()
                saver.before_step(stage, engine.state)
                with saver.timing(stage.name, engine.state):
                    self._step(stage)
        return None

    def _step(self, stage: Stage) -> None:
        """Make a batch, learn from it, and log the result."""
        engine, job, timer = self._engine, self._job, Timer()
        batch = stage.next_batch(engine.state, timer)
        rate = stage.learning_rate(engine.state.step)

        progress = self._interrupts.yielding(self._display.phase(stage.activity))
        with self._interrupts.deferred():  # The weights and the logs move on together.
            update = engine.update(batch, rate, progress)
            metrics = with_costs(update, timer, job.parts.backend.planner.peak_memory())
            metrics |= job.task_metrics()
            self._writer.append("samples", batch.rows)
            self._writer.append("metrics", [metrics])
            self._metrics.append(metrics)

        self._trackers.log(stage.name, metrics, batch.rows)
        self._display.step(metrics)
        self._callbacks.call("on_step", metrics)

    def _evaluate(self, *, is_last: bool = False) -> None:
        if evaluation := self._monitor.evaluate_policy(is_last=is_last):
            metrics, rows = evaluation.record.all_totals(), evaluation.rows
            self._trackers.log("eval", metrics, [row for row in rows if "set" not in row])
            self._display.evaluation(metrics)
            self._callbacks.call("on_evaluation", metrics)

    def _breakdown(self) -> str | None:
        return stopping.breakdown(self._engine.state, self._metrics, self._job.config)

    def _reason_to_stop(self) -> str | None:
        state, config = self._engine.state, self._job.config
        # A run that was stopped and resumed has one more evaluation, which must not end it sooner.
        scheduled = tuple(
            (step, score)
            for step, score in state.held_out
            if any(_evaluates_at(stage, step) for stage in self._job.stages)
        )
        out_of_patience = stopping.out_of_patience(
            replace(state, held_out=scheduled), config.patience
        )
        return out_of_patience or self._callbacks.stopped

    def _go_back(self, breakdown: str) -> None:
        """Return to the last good checkpoint as a resume would, and end the run there."""
        job, writer, last = self._job, self._writer, self._engine.state.step
        state = self._saver.go_back(self._engine.state)
        if state.step == last:
            self._conclude(breakdown)
            return
        self._engine, self._metrics = Engine(job.parts, state), [*writer.run.metrics]
        self._monitor = Monitor(job, self._engine, writer, self._display, self._interrupts)
        self._monitor.regrade()
        kept = f"step {state.step}" if state.step else "the model that it began with"
        self._conclude(
            f"{breakdown} The run as it stood is in {writer.run.path / COLLAPSED}.",
            preface=f"Training broke down by step {last}, so the run went back to {kept}.",
        )

    def _conclude(self, stopped: str | None, preface: str = "") -> None:
        """Save the result, evaluate it, and write the verdict and the report."""
        writer = self._writer
        writer.save_result(self._engine.save)
        if not writer.is_finished:
            if any(held_out.grader.runs_users_code for held_out in self._job.held_out):
                self._monitor.regrade()  # The user's code may depend on the step, or on a file.
            self._evaluate(is_last=True)
            if stopped and stopped == self._callbacks.stopped and self._callbacks.read_scores:
                stages = self._job.stages
                self._monitor.allow_for_looks(sum(_evaluations_in(stage) for stage in stages))
        summary = summarize(self._metrics, self._monitor.records, self._warm_up_command)
        best = best_summary(writer.best(), self._metrics, self._monitor.records)
        summary |= {"stopped": stopped, "best": best}
        if summary.get("change") and (start := lineage.start_of(writer.run)).links:
            summary["verdict"] += f" The comparison is with {start.name}."
        if preface:
            verdict = summary["verdict"] if self._metrics else "No training is kept."
            summary["verdict"] = f"{preface} {verdict}"
        writer.save_summary(summary)
        self._report.conclude()
        self._trackers.conclude(summary)

    def _warn(self, diagnoses: Iterable[Diagnosis]) -> None:
        for diagnosis in diagnoses:
            if diagnosis.name not in self._diagnosed:
                self._diagnosed.add(diagnosis.name)
                log.warning("%s", diagnosis)

    def _checkpoint_if_sound(self) -> None:
        """After an error, save the last step, unless the weights, state and logs disagree."""
        step = self._engine.state.step
        if self._interrupts.whole and self._engine.is_consistent and step == len(self._metrics):
            self._saver.write(self._engine.state)
            with suppress(OSError, SystemExit):
                self._display.facts(Saved=f"a checkpoint after step {step}")


def _evaluates_at(stage: Stage, step: int) -> bool:
    done = step - stage.steps.start
    return step in stage.steps and (done == 0 or _is_due(done, stage.eval_every))


def _evaluations_in(stage: Stage) -> int:
    """Count a stage's evaluations after its start, with the one at its end."""
    return math.ceil(len(stage.steps) / (stage.eval_every or len(stage.steps)))


def _is_due(steps: int, every: int) -> bool:
    return every > 0 and steps % every == 0
