"""What a run's logs record of scored groups. docs/runs.md gives the fields."""

import statistics
from collections.abc import Sequence
from typing import Any

from groupwise.algorithm.advantages import is_flat
from groupwise.algorithm.targets import per_token
from groupwise.records import Advantage, Group
from groupwise.rewards.custom import Context
from groupwise.rewards.rubric import Score, mean, teaches_nothing


def score_figures(scores: Sequence[Sequence[Score]], context: Context) -> dict[str, Any]:
    every = [score for group in scores for score in group]
    names = every[0].verdicts

    def varies(group: Sequence[Score], name: str) -> bool:
        steps = [value for score in group for _, value in score.steps.get(name, ())]
        return not is_flat(steps or [score.rewards[name] for score in group])

    return {
        "accuracy": mean(score.correct for score in every),
        "answered": mean(score.answer is not None for score in every if score.correct is not None),
        "rewards": {name: mean(score.rewards[name] for score in every) for name in names},
        "reward_weights": dict(every[0].weights),
        "varied": {name: mean(varies(group, name) for group in scores) for name in names},
        "custom": {name: mean(values) for name, values in context.metrics.items()},
    }


def sample_rows(
    step: int,
    groups: Sequence[Group],
    scores: Sequence[Sequence[Score]],
    advantages: Sequence[Sequence[Advantage]] | None = None,
) -> list[dict[str, Any]]:
    rows = []
    for number, (group, judged) in enumerate(zip(groups, scores, strict=True)):
        flat = teaches_nothing(judged)
        for index, (completion, score) in enumerate(zip(group.completions, judged, strict=True)):
            row = {
                "step": step,
                "group": number,
                "prompt": group.problem.prompt,
                "completion": completion.text,
                "prefill": group.prefill,
                "extracted": score.answer,
                "gold": group.problem.answer,
                "reward": score.reward,
                "rewards": score.rewards,
                "tokens": len(completion.ids),
                "finish_reason": completion.finish_reason,
                "custom": score.extra,
            }
            if advantages:
                row["advantage"] = statistics.fmean(
                    per_token(completion, advantages[number][index])
                )
                row["flat"] = flat
            rows.append(row | ({"steps": score.steps} if score.steps else {}))
    return rows
