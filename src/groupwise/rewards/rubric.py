"""A run's rewards and weights, applied to groups of completions."""

import os
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from groupwise.algorithm.advantages import is_flat, judged
from groupwise.backends import load_classifier
from groupwise.config import Config, ModelOptions
from groupwise.errors import UsageError, suggestion
from groupwise.protocols import Classifier
from groupwise.records import Group, Steps
from groupwise.rewards.builtin import BUILT_IN, Attempt, accuracy
from groupwise.rewards.custom import Context, call_reward, load_function
from groupwise.rewards.verdicts import Verdict, check_verdicts

Judge = Callable[[Sequence[Attempt], Context], Sequence[Verdict]]


@dataclass(frozen=True)
class Score:
    verdicts: Mapping[str, Verdict]
    weights: Mapping[str, float]
    answer: str | None = None
    correct: float | None = None
    """Measured whenever the row has an answer, whether or not `accuracy` is a reward."""
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def rewards(self) -> dict[str, float | None]:
        """Each reward as a number. Scored steps stand as their mean."""
        return {
            name: mean(score for _, score in verdict) if isinstance(verdict, tuple) else verdict
            for name, verdict in self.verdicts.items()
        }

    @property
    def steps(self) -> dict[str, Steps]:
        return {name: steps for name, steps in self.verdicts.items() if isinstance(steps, tuple)}

    @property
    def reward(self) -> float | None:
        """The weighted sum of the rewards that gave a verdict; None if none did."""
        return self._weighted(self.rewards)

    @property
    def outcome(self) -> float | None:
        """The same without scored steps, which are credited token by token."""
        return self._weighted({n: v for n, v in self.verdicts.items() if not isinstance(v, tuple)})

    def _weighted(self, values: Mapping[str, float | None]) -> float | None:
        terms = [self.weights[name] * value for name, value in values.items() if value is not None]
        return sum(terms) if terms else None


def teaches_nothing(group: Sequence[Score]) -> bool:
    """Whether the group is flat: no completion, and no step, beat another."""
    names = {name for score in group for name in score.steps if score.weights[name]}
    return is_flat([score.outcome for score in group]) and all(
        is_flat([value for score in group for _, value in score.steps.get(name, ())])
        for name in names
    )


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are there."""
    present = judged(values)
    return statistics.fmean(present) if present else None


class Rubric:
    def __init__(self, options: Config) -> None:
        self._tags = options
        self._judges: dict[str, Judge] = {}
        for reward in options.rewards:
            name, judge = _resolve(reward, options)
            unique, copies = name, 1
            while unique in self._judges:
                copies += 1
                unique = f"{name}_{copies}"
            self._judges[unique] = judge
        weights = options.reward_weights or [1.0] * len(options.rewards)
        self._weights = dict(zip(self._judges, weights, strict=True))
        self.only_accuracy = options.rewards == ["accuracy"]
        self.has_accuracy = "accuracy" in options.rewards

    def score(self, groups: Sequence[Group], context: Context | None = None) -> list[list[Score]]:
        context = context or Context()
        attempts = [Attempt(g, each, self._tags) for g in groups for each in g.completions]
        verdicts = {name: judge(attempts, context) for name, judge in self._judges.items()}
        for name, column in context.columns.items():
            if len(column) != len(attempts):
                raise UsageError(
                    f"log_extra({name!r}) got {len(column)} values for {len(attempts)} "
                    "completions. Give one each."
                )

        def score(index: int, attempt: Attempt) -> Score:
            said = {name: values[index] for name, values in verdicts.items()}
            extra = {name: values[index] for name, values in context.columns.items()}
            return Score(said, self._weights, attempt.answer, accuracy(attempt), extra)

        scores = (score(index, attempt) for index, attempt in enumerate(attempts))
        return [[next(scores) for _ in group.completions] for group in groups]


def _resolve(reward: str | Callable[..., Any], options: ModelOptions) -> tuple[str, Judge]:
    if callable(reward):
        name = getattr(getattr(reward, "func", reward), "__name__", type(reward).__name__)
        return name, partial(call_reward, name, reward)
    if reward in BUILT_IN:
        return reward, lambda attempts, _: [BUILT_IN[reward](attempt) for attempt in attempts]
    source, _, member = reward.rpartition(":") if ":" in reward else (reward, "", "")
    path = Path(source).expanduser()
    is_code = path.suffix == ".py" or path.is_file()
    if (path / "config.json").is_file() or ("/" in source and not is_code):
        classifier = load_classifier(os.path.expanduser(source), member or None, options)
        return path.name, partial(_classify, classifier)
    if not member:
        raise UsageError(
            f"There is no reward {reward!r}.{suggestion(reward, BUILT_IN)} Choose from "
            f"{', '.join(BUILT_IN)}, name your own as path/to/file.py:function, or name a reward "
            "model as OWNER/NAME."
        )
    return member, partial(call_reward, member, load_function(reward))


def _classify(classifier: Classifier, attempts: Sequence[Attempt], _: Context) -> list[Verdict]:
    conversations = [
        [*attempt.group.problem.messages, {"role": "assistant", "content": attempt.reply}]
        for attempt in attempts
    ]
    texts = [attempt.completion.text for attempt in attempts]
    return check_verdicts(classifier(conversations), texts, "A reward model returned")
