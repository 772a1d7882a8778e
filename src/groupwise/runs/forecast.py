"""How long the rest of a run will take, from the steps and the evaluation that it has made."""

import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from groupwise.config import Config
from groupwise.runs.logs import Record

RECENT_STEPS = 5


def learned_share(flat: float, config: Config) -> float:
    """Return the share of groups that a run's steps will learn from, given one batch's flat share.

    A flat group costs no time in the update. A model that learns goes from groups that are all
    wrong to groups that are all right, so one batch's share is moved halfway to a half. A batch
    with no flat group suggests rewards that seldom tie.
    """
    return (1 - flat + 0.5) / 2 if flat and skips_flat_groups(config) else 1.0


def skips_flat_groups(config: Config) -> bool:
    """Return whether a flat group makes a step's update smaller."""
    is_regularized = config.uses_reference or config.entropy_bonus or config.teacher is not None
    return not (is_regularized or config.dynamic_sampling)


class Savings(NamedTuple):
    """The seconds that are expected to be saved on images that have been encoded already."""

    steps: Sequence[float] = ()
    """In each step, against one that encodes all its images."""
    evaluation: float = 0.0
    """In a later evaluation, against the first."""


class Forecast:
    """It looks to the end of a warm-up, unless it is told what an RL step should take."""

    def __init__(
        self,
        config: Config,
        warm_up_steps: int,
        curve_share: float,
        rl_step: float | None = None,
        savings: Savings | None = None,
    ) -> None:
        """`curve_share` is the share of the held-out problems in an evaluation within a stage."""
        self._rl_step, self._savings = rl_step, savings or Savings()
        self._config, self._warm_up_steps, self._curve_share = config, warm_up_steps, curve_share
        self._recent: deque[float] = deque(maxlen=RECENT_STEPS)
        self._step, self._evaluation_seconds = 0, 0.0

    @property
    def step_seconds(self) -> float:
        return statistics.fmean(tuple(self._recent) or (0,))

    def add_step(self, metrics: Record) -> None:
        self._step, seconds = metrics["step"], metrics["step_seconds"]
        seconds += sum(self._savings.steps[self._step - 1 : self._step])
        if self._recent and self._step != self._warm_up_steps + 1:
            self._recent.append(seconds)
            return
        flat = metrics.get("flat_groups", 0)
        if flat < 1 and (share := learned_share(flat, self._config)) < 1:
            seconds += metrics["update_seconds"] * (share / (1 - flat) - 1)
        self._recent.extend([seconds] * RECENT_STEPS)  # A typical step stands for those to come.

    def add_evaluation(self, metrics: Record) -> None:
        share = self._curve_share if metrics.get("partial") else 1
        self._evaluation_seconds = metrics["seconds"] / share
        if self._savings.evaluation and not metrics["step"]:
            self._evaluation_seconds = max(0, self._evaluation_seconds - self._savings.evaluation)

    def seconds_left(self) -> float:
        """Return the time from the latest step to the end of the last evaluation in sight."""
        config, done, steps = self._config, self._step, self._warm_up_steps
        every = 0 if config.steps else config.eval_every  # Before RL, only at the warm-up's ends.
        if done > steps:
            done, steps, every = done - steps, config.steps, config.eval_every
        during = (steps - 1) // every - (done - 1) // every if every else 0
        evaluations = 1 + during * self._curve_share
        seconds = (steps - done) * self.step_seconds + evaluations * self._evaluation_seconds
        is_before_rl = self._step <= self._warm_up_steps
        seconds += is_before_rl * config.steps * (self._rl_step or 0)
        return max(0, seconds - sum(self._savings.steps[self._step :]))
