"""A run's evaluations: made, logged, and kept on one scale so that they can be compared."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from groupwise.errors import UsageError
from groupwise.eval.attempts import GradedGroups
from groupwise.rewards.metrics import sample_rows
from groupwise.rewards.protocol import Context
from groupwise.runs.display import Display
from groupwise.runs.evaluation import EvaluationRecord
from groupwise.runs.folder import held_out_samples, to_json
from groupwise.runs.identity import agent_digest, code_digest
from groupwise.runs.interrupts import Interrupts
from groupwise.runs.samples import logged_columns
from groupwise.runs.writer import RunWriter
from groupwise.training.engine import Engine
from groupwise.training.held_out import HeldOutSet
from groupwise.training.job import Job
from groupwise.training.metrics import Timer

log = logging.getLogger(__name__)


class Evaluation(NamedTuple):
    record: EvaluationRecord
    rows: Sequence[dict[str, Any]] = ()
    """Its replies as lines of eval_samples.jsonl, unless that log already has them."""


class Monitor:
    def __init__(
        self, job: Job, engine: Engine, writer: RunWriter, display: Display, interrupts: Interrupts
    ) -> None:
        self._job, self._engine, self._writer = job, engine, writer
        self._display, self._interrupts = display, interrupts
        self._sets = job.held_out_by_log_name
        self._reward_code = list(map(code_digest, (*job.config.rewards, job.config.environment)))
        """Unlike a grader's fingerprint, these digests cover objects that were given in Python."""
        self._reward_code += filter(None, [agent_digest(job.config)])
        self.records = writer.run.evaluation_records
        # A finished run's last evaluation came after its last checkpoint.
        scores = {record.step: record.choosing_score for record in self.records}
        engine.record_scores(scores)
        writer.rescore_best(scores)

    def evaluate_policy(self, *, is_last: bool = False) -> Evaluation | None:
        """Evaluate on every held-out set, unless the run has already done so at this step.

        The ends of a stage get all the problems, and any other step those of the curve.
        """
        engine, job, timer = self._engine, self._job, Timer()
        step = engine.state.step
        is_whole = is_last or step in (0, job.warm_up_steps)
        if not self._sets or self._has_evaluated(step, is_whole):
            return None
        expected, context = job.metric, self._context()
        results = [
            held_out.attempt(
                step, context, self._display, None if is_whole else held_out.curve_size
            )
            for held_out in job.held_out
        ]
        for graded in results:
            _refuse_broken_episodes(graded)
        if job.metric != expected:
            self._display.facts(Metric=f"{job.metric}, since these replies are not right or wrong")

        record, rows = evaluation = self._evaluation(step, results, timer.total)
        with self._interrupts.deferred():
            if step and job.config.keep_best:
                chosen_on = len(record.choosing_ids)
                self._writer.keep_if_best(step, record.choosing_score, chosen_on, engine.save)
            self._writer.append("eval_samples", rows)
            self._writer.append("evaluations", [record.to_line()])
            self.records = [*(old for old in self.records if old.step != step), record]
            engine.record_scores({step: record.choosing_score})
            self._writer.rescore_best(dict(engine.state.held_out))
        return evaluation

    def _has_evaluated(self, step: int, is_whole: bool) -> bool:
        if not (record := next((r for r in self.records if r.step == step), None)):
            return False
        is_partial = any(part.is_partial for _, _, part in self._parts_of(record))
        return record.is_comparable and not (is_whole and is_partial)

    def _context(self) -> Context:
        """Return what the rewards may read of the run as they grade an evaluation.

        Episodes cannot be graded again, so a reward that reads the step has to be shown the same
        one every time: the last step, as it was when the run began.
        """
        job = self._job
        if not job.config.has_episodes:
            return job.context(self._engine.state)
        if not self.records:
            epochs = job.config.steps * job.config.groups_per_step / job.curriculum.size
            return Context(job.last_step, job.last_step, epochs / job.config.updates_per_batch)
        return Context(*self.records[0].totals.get("graded_as_at", (0, job.last_step, 0.0)))

    def regrade(self) -> None:
        """Bring the evaluations so far onto the scale of the grader as it now is.

        The first and the latest saved replies are graded again, with any that another grader
        scored. The rest follow only if those come out otherwise than before. An evaluation whose
        scale cannot be known is marked incomparable.
        """
        if not self.records:
            return
        self._display.phase("Grading the saved replies again")
        regraded, first = self._regrader(), self.records[0]
        has_baseline = regraded(0) is not None
        if not has_baseline:
            for name, held_out, part in self._parts_of(first):
                held_out.adopt_baseline(part, held_out_samples(self._writer.run, name).get(0, []))

        today = self._sets[None].fingerprint
        stale = (index for index, record in enumerate(self.records) if record.grader != today)
        ends = {index: regraded(index) for index in (0, *stale, len(self.records) - 1)}
        if any(new and not _agree(self.records[index], new.record) for index, new in ends.items()):
            log.warning(
                "The rewards or the metric now score the saved held-out replies differently, so "
                "every evaluation is graded again."
            )
            updated = [
                regraded(index) or Evaluation(old.as_incomparable())
                for index, old in enumerate(self.records)
            ]
        elif has_baseline:
            updated = [Evaluation(self._with_current_grader(old)) for old in self.records]
        else:
            # Before the first step, it is as easy to evaluate again.
            is_in_doubt = first.is_comparable and (
                self._engine.state.step == 0 or self._may_have_changed_unseen(first)
            )
            updated = [
                Evaluation(old.as_incomparable() if is_in_doubt or self._is_stale(old) else old)
                for old in self.records
            ]
        pairs = zip(self.records, updated, strict=True)
        self._supersede(
            updated, is_new_scale=any(old.score != new.record.score for old, new in pairs)
        )

    def allow_for_looks(self, looks: int) -> None:
        """Widen the verdict's interval, for a run that could have stopped at `looks` scores."""
        if self.records[1:]:
            *earlier, last = self.records
            marked = replace(last, totals={**last.totals, "looks": looks})
            self._supersede(list(map(Evaluation, (*earlier, marked))), is_new_scale=False)

    def _regrader(self) -> Callable[[int], Evaluation | None]:
        """Return a function that grades the replies of `records[index]` again, at most once."""
        saved = {name: held_out_samples(self._writer.run, name) for name in self._sets}
        context = self._context()

        @cache
        def regraded(index: int) -> Evaluation | None:
            old, results = self.records[index], []
            for name, held_out, part in self._parts_of(old):
                if not (graded := held_out.regrade(part, saved[name].get(old.step, []), context)):
                    return None
                results.append(graded)
            return self._evaluation(old.step, results, old.totals["seconds"])

        return regraded

    def _with_current_grader(self, record: EvaluationRecord) -> EvaluationRecord:
        """Return the record under today's fingerprints, which have been seen to score alike."""
        sets = {
            name: replace(part, grader=self._sets[name].fingerprint)
            for name, part in record.sets.items()
        }
        return replace(record, grader=self._sets[None].fingerprint, sets=sets)

    def _is_stale(self, record: EvaluationRecord) -> bool:
        """Whether its problems, its metric or that metric's grader are no longer the run's."""
        main, metric = self._sets[None], record.metric
        return (
            not main.has_problems_of(record)
            or metric != main.metric.name
            or record.grader.of(metric) != main.fingerprint.of(metric)
        )

    def _may_have_changed_unseen(self, first: EvaluationRecord) -> bool:
        """Whether scores could have moved in a way that no fingerprint shows."""
        if self._job.config.has_episodes:  # An edited tool counts among the rewards' code.
            is_edited = first.totals.get("reward_code", self._reward_code) != self._reward_code
            return is_edited or bool(self._writer.changes.keys() & {"rewards", "reward_weights"})
        main = self._sets[None]
        return main.grader.runs_users_code and main.metric.name != "accuracy"

    def _supersede(self, updated: Sequence[Evaluation], *, is_new_scale: bool) -> None:
        """Log those that differ. The logs only grow: of two lines for a step, the later counts."""
        changed = [new for old, new in zip(self.records, updated, strict=True) if new.record != old]
        if not changed:
            return
        scores = {record.step: record.choosing_score for record, _ in updated}
        with self._interrupts.deferred():
            self._writer.rescore_best(scores, is_new_scale=is_new_scale)
            self._writer.append("eval_samples", [row for _, rows in changed for row in rows])
            self._writer.append("evaluations", [record.to_line() for record, _ in changed])
            self.records = [record for record, _ in updated]
            self._engine.record_scores(scores)

    def _parts_of(
        self, record: EvaluationRecord
    ) -> Iterator[tuple[str | None, HeldOutSet, EvaluationRecord]]:
        """Yield each held-out set, with its name in the logs and its part of the record."""
        for name, held_out in self._sets.items():
            yield name, held_out, record.sets[name] if name else record

    def _evaluation(self, step: int, results: Sequence[GradedGroups], seconds: float) -> Evaluation:
        """Join the results on every set into one record, and one list of samples."""
        sets, rows = {}, []
        for (name, held_out), graded in zip(self._sets.items(), results, strict=True):
            sets[name] = held_out.record(graded)
            rows += _sample_rows(step, graded, name)
        main = sets[None]
        totals = {"step": step, **main.totals, "seconds": seconds}
        if 0 < step == self._job.warm_up_steps:
            totals["after_sft"] = True
        if step == 0 and self._job.config.has_episodes:
            context = self._context()
            totals["graded_as_at"] = [context.step, context.steps, context.epoch]
            totals["reward_code"] = self._reward_code
        further = {name: record for name, record in sets.items() if name}
        record = replace(main, totals=totals, sets=further)
        has_chosen = any("chose" in old.left_out.values() for old in self.records)
        return Evaluation(
            record.as_chosen() if self._job.config.patience or has_chosen else record, rows
        )


def _sample_rows(step: int, graded: GradedGroups, name: str | None) -> list[dict[str, Any]]:
    rows = sample_rows(step, graded.groups, graded.scores)
    further = (
        {"ids": completion.ids, "columns": logged_columns(group.problem)}
        for group in graded.groups
        for completion in group.completions
    )
    return [
        row | fields | ({"set": name} if name else {})
        for row, fields in zip(rows, further, strict=True)
    ]


def _refuse_broken_episodes(graded: GradedGroups) -> None:
    """Episodes cannot be graded again, so an evaluation that a server spoiled is not kept."""
    episodes = [c.transcript for group in graded.groups for c in group.completions if c.transcript]
    failures = [episode.failure for episode in episodes if episode.failure]
    if 2 * len(failures) > len(episodes):
        raise UsageError(
            f"{len(failures)} of {len(episodes)} held-out episodes failed. {failures[0]} Mend "
            "that, and resume."
        )


def _agree(old: EvaluationRecord, new: EvaluationRecord) -> bool:
    """Whether grading again gave, as the log would hold it, every value that `old` has."""
    logged, again = (json.loads(to_json(record.to_line())) for record in (old, new))
    slips = zip(logged["slips"], again["slips"], strict=True)
    return (
        old.is_comparable
        and all(logged[key] == again[key] for key in ("metric", "correct", "rewards"))
        and all(before in (None, now) for before, now in slips)
        and logged["by_reward"].items() <= again["by_reward"].items()
        and all(_agree(part, new.sets[name]) for name, part in old.sets.items())
    )
