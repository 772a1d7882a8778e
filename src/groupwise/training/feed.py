"""Where the loop's batches come from: draw problems, sample, score and weigh."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from groupwise.rewards.metrics import sample_rows, score_metrics
from groupwise.rewards.scores import Score, has_zero_variance
from groupwise.rollout.collector import PendingGroups
from groupwise.runs.display import Display
from groupwise.training.preflight import Job
from groupwise.types import Batch, Group


class Fed(NamedTuple):
    batch: Batch
    rows: Sequence[dict[str, Any]]
    """For samples.jsonl."""
    seconds: defaultdict[str, float]
    """Spent to `sample`, `score` and `weigh`."""


def feed(job: Job, metrics: Sequence[dict[str, Any]], display: Display) -> Iterator[Fed]:
    """A batch whenever the loop wants one. `metrics` is its log, which grows in between.

    With `overlap_sampling`, the next batch is asked for before this one is handed over. So the
    policy that writes it lacks this batch's updates, and no others.
    """
    config, stepper, curriculum = job.config, job.stepper, job.curriculum

    def ask() -> PendingGroups:
        if change := curriculum.advance(metrics):
            display.say(change, "cyan")
        return stepper.start(curriculum.draw(config.groups_per_step))

    ahead = None
    while True:
        seconds, context = defaultdict[str, float](float), job.context()
        groups: list[Group] = []
        scores: list[list[Score]] = []
        missing = 0
        for _ in range(1 + config.dynamic_sampling * config.dynamic_sampling_rounds):
            progress = display.phase("Sampling")
            with _timed(seconds, "sample"):
                pending = stepper.start(curriculum.draw(missing)) if missing else ahead or ask()
                more = pending(progress)
            display.phase("Scoring")
            with _timed(seconds, "score"):
                judged = stepper.rubric.score(more, replace(context, columns={}))
            groups, scores = groups + more, scores + judged
            if not (missing := sum(map(has_zero_variance, judged))):
                break
        with _timed(seconds, "weigh"):
            batch = stepper.weigh(groups, scores)
        batch.figures.update(score_metrics(groups, scores, context) | curriculum.figures())

        step = stepper.learner.version
        with _timed(seconds, "sample"):
            more_follow = step + config.updates_per_batch < config.steps
            ahead = ask() if config.overlap_sampling and more_follow else None
        yield Fed(batch, sample_rows(step + 1, groups, scores, batch.advantages), seconds)


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    seconds[phase] += time.perf_counter() - started
