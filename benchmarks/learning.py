"""Time to the same held-out accuracy on the quickstart's task: `python -m benchmarks.learning`.

Both trainers get the quickstart recipe's settings and the same problems in the same order. Only
training is timed. Each one's checkpoints are scored by the same evaluation, and it stops at
the first that reaches the goal.
"""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

import groupwise
from benchmarks.job import isolated
from groupwise.config.recipe import read_recipe
from groupwise.data.splits import training_problems
from groupwise.eval.collectors import load_collector
from groupwise.rewards.protocol import Context
from groupwise.rollout import GroupParams
from groupwise.tasks.registry import load_grader
from groupwise.types import no_progress

Curve = list[tuple[int, float, float]]
"""Step, seconds of training, and held-out accuracy."""


def accuracy_of(adapter: str | None) -> dict[str, float]:
    config = groupwise.Config(**read_recipe("quickstart"), adapter=adapter)
    client, problems = load_collector(config), training_problems(config)[1]
    pending = client.start(client.prompts(problems), GroupParams(config.answer_budget))
    scores = load_grader(config).score(pending(no_progress), Context())
    return {"accuracy": sum(score.correct for (score,) in scores) / len(scores)}


def seconds_to(curve: Curve, goal: float) -> float | None:
    """When the curve first crosses `goal`, interpolating between evaluations."""
    for (_, earlier, low), (_, later, high) in itertools.pairwise(curve):
        if low < goal <= high:
            return earlier + (later - earlier) * (goal - low) / (high - low)
    return None


def plot(curves: dict[str, Curve], goal: float, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 3.4), layout="constrained")
    for name, curve in curves.items():
        _, seconds, accuracy = zip(*curve, strict=True)
        axes.plot([s / 60 for s in seconds], [100 * a for a in accuracy], "o-", label=name)
    axes.axhline(100 * goal, color="grey", linestyle=":", label="goal")
    axes.set(xlabel="minutes of training", ylabel="held-out accuracy (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=4, help="Steps between evaluations.")
    parser.add_argument("--gain", type=float, default=0.3, help="The goal, above the baseline.")
    parser.add_argument("--trl-micro-batch", type=int, default=16)
    parser.add_argument("--plot", type=Path, default=Path("learning.png"))
    arguments = parser.parse_args()

    start = accuracy_of(None)["accuracy"]
    goal = round(start + arguments.gain, 6)

    def curve(side: str, **extra: Any) -> Curve:
        job = {"seed": arguments.seed, "every": arguments.every, "goal": goal, **extra}
        points = [(0, 0.0, start), *isolated(f"benchmarks.{side}:learn", **job)["curve"]]
        print(side, json.dumps(points), flush=True)
        return points

    ours = curve("with_groupwise")
    theirs = curve("with_trl", micro_batch=arguments.trl_micro_batch)
    plot({"Groupwise": ours, "TRL": theirs}, goal, arguments.plot)

    times = [seconds_to(curve, goal) for curve in (ours, theirs)]
    for name, seconds in zip(("Groupwise", "TRL"), times, strict=True):
        print(
            name,
            f"reached {goal:.1%} after {seconds:.0f} s" if seconds else "did not reach the goal",
        )
    if times[0] and times[1]:
        print(f"Groupwise was {times[1] / times[0]:.2f} times as fast.")


if __name__ == "__main__":
    main()
