"""Read what a run's model wrote, for `groupwise samples` and the report. The run may be going."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

from groupwise.data.columns import portable
from groupwise.data.images.row_image import images_in
from groupwise.runs import migrations
from groupwise.runs.evaluation import EvaluationRecord, Mismatch, Reason, compare
from groupwise.runs.folder import RunFolder, read_log
from groupwise.runs.logs import Record, rl_steps
from groupwise.system.secrets import is_secret_variable, redact
from groupwise.types import Problem

Samples = Sequence[Record]
"""The replies to one prompt: a training group, or the attempts at a held-out problem."""


LONGEST_VALUE = 200


def logged_columns(problem: Problem) -> dict[str, Any]:
    """Return a held-out row's columns for its log, so that results can be broken down by them.

    The prompt and its images are logged apart. A column named like a secret is not logged at all.
    """

    def short(value: Any) -> Any:
        if isinstance(value, int | float | None):
            return value
        text = redact(str(value))  # Before it is cut, since half a secret would go unseen.
        return text if len(text) <= LONGEST_VALUE else text[:LONGEST_VALUE] + "…"

    asked = (problem.prompt, problem.asked)
    columns = {name: value for name, value in problem.columns.items() if not images_in(value)}
    return {
        str(name): short(value)
        for name, value in portable(columns).items()
        if not (isinstance(value, str | list) and value in asked)
        and not is_secret_variable(str(name), "")
    }


def sampled_steps(metrics: Sequence[Record]) -> list[int]:
    """Return the steps that have samples: not the warm-up's, nor those that reuse a batch."""
    return [line["step"] for line in rl_steps(metrics) if not line["reused"]]


def training_groups(run: RunFolder, last_step: int) -> Iterator[Samples]:
    """Yield the groups of samples.jsonl up to `last_step`.

    A step's samples are written before its metrics, so those of any step with metrics are whole.
    """
    for (step, _), samples in groupby(read_log(run, "samples"), itemgetter("step", "group")):
        if step > last_step:
            return
        yield migrations.sample_group(list(samples))


@dataclass(frozen=True)
class Evaluated:
    """One evaluation on one held-out set, with the replies that it graded."""

    run: RunFolder
    step: int
    record: EvaluationRecord
    replies: Mapping[str, Samples]
    """By problem id. It is empty if eval_samples.jsonl has been deleted."""

    @classmethod
    def read(
        cls, run: RunFolder, records: Sequence[EvaluationRecord], name: str | None = None
    ) -> list["Evaluated"]:
        """Read the replies of some of a run's evaluations. `name` is a further held-out set's."""
        attempts, steps = run.config.eval_samples, {record.step for record in records}
        # Replies that were graded again follow in the log, and push the earlier ones out.
        latest = defaultdict[tuple[int, int], deque[Record]](lambda: deque(maxlen=attempts))
        for sample in read_log(run, "eval_samples"):
            if sample["step"] in steps and sample.get("set") == name:
                sample.pop("ids", None)
                latest[sample["step"], sample["group"]].append(sample)

        def evaluated(step: int, record: EvaluationRecord) -> "Evaluated":
            replies = {
                problem_id: migrations.held_out_attempts(latest[step, index], result.correct)
                for index, (problem_id, result) in enumerate(record.problems.items())
                if (step, index) in latest
            }
            return cls(run, step, record, replies)

        return [evaluated(r.step, r.sets[name] if name else r) for r in records]


@dataclass(frozen=True)
class Pair:
    """A held-out problem's replies in two evaluations. A score is of the metric."""

    problem_id: str
    before: Samples
    """It is empty if there is no earlier evaluation, or that has no reply to this problem."""
    after: Samples
    score_before: float | None
    """None unless it is on the scale of `score`, and the verdict counts this problem."""
    score: float | None
    left_out: Reason | None

    @property
    def change(self) -> float | None:
        if self.score is None or self.score_before is None:
            return None
        return self.score - self.score_before


def pair_replies(before: Evaluated | None, after: Evaluated) -> list[Pair]:
    """Return each of `after`'s problems. Their gains and losses are those that `compare` counts."""
    metric = after.record.metric
    replies, left_out = before.replies if before else {}, dict(after.record.left_out)
    scores = {}
    if before and not why_incomparable(before, after):
        left_out = {**before.record.left_out, **left_out}
        scores = {key: result.value(metric) for key, result in before.record.problems.items()}
    return [
        Pair(
            problem_id=key,
            before=replies.get(key, ()),
            after=attempts,
            score_before=None if key in left_out else scores.get(key),
            score=after.record.problems[key].value(metric),
            left_out=left_out.get(key),
        )
        for key, attempts in after.replies.items()
    ]


def why_incomparable(before: Evaluated, after: Evaluated) -> str | None:
    """Return a clause that says why the two evaluations' scores cannot be compared, if so."""
    try:
        compare(before.record, after.record)
    except Mismatch as mismatch:
        return str(mismatch)
    if before.run is not after.run and is_relative(after.record):
        return "each run was judged against its own untrained model"
    return None


def is_relative(record: EvaluationRecord) -> bool:
    """Whether its scores rest on a judge's comparison with its own run's first replies."""
    return "side_by_side" in record.totals and record.metric != "accuracy"
