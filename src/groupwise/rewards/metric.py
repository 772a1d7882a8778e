"""Choose the one figure that says whether the model improved, and what decides "right"."""

from collections.abc import Mapping
from dataclasses import dataclass

from groupwise.errors import UsageError, suggestion
from groupwise.rewards.protocol import Reward


@dataclass(frozen=True)
class Metric:
    name: str
    """accuracy, reward, or a reward's name."""
    meaning: str
    decider: str | None = None
    """The reward whose full marks count as right. Else that is up to the checker, or the task."""

    def __str__(self) -> str:
        return f"{self.name}: {self.meaning}"


def choose_metric(
    wanted: str | None, rewards: Mapping[str, Reward], weights: Mapping[str, float], *, tasks: bool
) -> Metric:
    is_checked = tasks or any(reward.checks_answer for reward in rewards.values())
    deciders = [name for name, reward in rewards.items() if reward.decides and weights[name] >= 0]
    if wanted == "accuracy" and "accuracy" in rewards:  # A function of the user's own.
        deciders.insert(0, "accuracy")
    decider = None if is_checked else next(iter(deciders), None)

    name = wanted or ("accuracy" if is_checked or decider else "reward")
    if name == "accuracy":
        how = "that their task finds right" if tasks else "whose final answer is the gold one"
        how = f"with full marks from {decider}" if decider else how
        return Metric(name, f"the share of replies {how}", decider)
    if name == "reward":
        return by_reward(weights, decider)
    if name not in rewards:
        known = list(dict.fromkeys(["accuracy", "reward", *rewards]))
        hint = suggestion(name, known) or f" Choose from {', '.join(known)}."
        raise UsageError(f"metric is {name!r}, which is not among the rewards.{hint}")
    if weights[name] < 0:
        raise UsageError(
            f"metric is {name}, whose weight is below 0, but a metric must rise as the model "
            "improves. Turn its sign in the function, and give it a positive weight."
        )
    return Metric(name, "that reward alone, before its weight", decider)


def by_reward(weights: Mapping[str, float], decider: str | None = None) -> Metric:
    terms = [name if w == 1 else f"{w:g} x {name}" for name, w in weights.items() if w]
    return Metric("reward", " + ".join(terms), decider)
