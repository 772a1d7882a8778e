"""What a run's logs record of scored groups. docs/run-folder.md gives the fields."""

import statistics
from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict, get_args

from groupwise.algorithm.advantages import is_flat, judged, mean
from groupwise.algorithm.samples import per_token
from groupwise.rewards.protocol import Context
from groupwise.rewards.scores import Score, Scores, has_zero_variance
from groupwise.rollout.episodes.results import for_log
from groupwise.runs.thumbnails import logged_images
from groupwise.types import FORCED, Advantage, Completion, Ending, Group, Transcript


class GradingMetrics(TypedDict):
    grader_failures: int
    grader_timeouts: int
    tasks: NotRequired[dict[str, dict[str, Any]]]
    episodes: NotRequired[dict[str, Any]]


class RewardMetrics(GradingMetrics):
    reward: float | None
    accuracy: float | None
    answered: float | None
    flat_groups: float
    rewards: dict[str, float | None]
    reward_weights: dict[str, float]
    varied: dict[str, float | None]
    custom: dict[str, float | None]


def reward_metrics(groups: Sequence[Group], scores: Scores, context: Context) -> RewardMetrics:
    every = [score for group in scores for score in group]
    names = every[0].values

    def varies(group: Sequence[Score], name: str) -> bool | None:
        steps = [value for score in group for _, value in score.steps.get(name, ())]
        values = judged(steps or [score.rewards[name] for score in group])
        return not is_flat(values) if values else None

    return {
        "reward": mean(score.reward for score in every),
        "accuracy": mean(score.correct for score in every),
        "answered": mean(score.answer is not None for score in every if score.correct is not None),
        "flat_groups": statistics.fmean(map(has_zero_variance, scores)),
        "rewards": {name: mean(score.rewards[name] for score in every) for name in names},
        "reward_weights": dict(every[0].weights),
        "varied": {name: mean(varies(group, name) for group in scores) for name in names},
        "custom": {name: mean(values) for name, values in context.metrics.items()},
        **grading_metrics(groups, scores),
    }


def grading_metrics(groups: Sequence[Group], scores: Scores) -> GradingMetrics:
    by_task: dict[str, list[Score]] = {}
    for group, members in zip(groups, scores, strict=True):
        if group.problem.task:
            by_task.setdefault(group.problem.task, []).extend(members)
    metrics = GradingMetrics(
        grader_failures=sum(score.failure is not None for group in scores for score in group),
        grader_timeouts=sum(score.timed_out for group in scores for score in group),
    )
    if by_task:
        metrics["tasks"] = {task: _task_metrics(members) for task, members in by_task.items()}
    if transcripts := [c.transcript for g in groups for c in g.completions if c.transcript]:
        metrics["episodes"] = _episode_metrics(transcripts)
    return metrics


def _episode_metrics(transcripts: Sequence[Transcript]) -> dict[str, Any]:
    """Means over the episodes."""
    names = dict.fromkeys(name for episode in transcripts for name in episode.calls)
    return {
        "turns": mean(episode.turns for episode in transcripts),
        "errors": mean(episode.errors for episode in transcripts),
        "calls": {name: mean(episode.calls.get(name) for episode in transcripts) for name in names},
        "endings": {
            e: mean(episode.ending == e for episode in transcripts) for e in get_args(Ending)
        },
    }


def own_tokens(completion: Completion) -> int:
    """Return how many tokens the model wrote, without those of tools' results."""
    return len(completion.ids) - completion.loss_mask.count(False) + completion.masks.count(FORCED)


def episode_columns(completion: Completion) -> dict[str, Any]:
    if (episode := completion.transcript) is None:
        return {}
    messages = list(map(for_log, episode.messages))
    columns = {"messages": messages, "turns": episode.turns, "ending": episode.ending}
    return columns | ({"error": episode.agent.error} if episode.agent else {})


def _task_metrics(scores: Sequence[Score]) -> dict[str, Any]:
    names = dict.fromkeys(name for score in scores for name in score.components)
    return {
        "completions": len(scores),
        "reward": mean(score.reward for score in scores),
        "accuracy": mean(score.correct for score in scores),
        "components": {name: mean(s.components.get(name) for s in scores) for name in names},
    }


def sample_rows(
    step: int,
    groups: Sequence[Group],
    scores: Scores,
    advantages: Sequence[Sequence[Advantage]] | None = None,
) -> list[dict[str, Any]]:
    """Return a row of samples.jsonl for each completion."""
    rows = []
    for number, (group, group_scores) in enumerate(zip(groups, scores, strict=True)):
        flat = has_zero_variance(group_scores)
        for index, (completion, score) in enumerate(
            zip(group.completions, group_scores, strict=True)
        ):
            row: dict[str, Any] = {
                "step": step,
                "group": number,
                "prompt": group.problem.prompt,
                "completion": completion.text,
                "prefill": group.prefill,
                "extracted": score.answer,
                "gold": group.problem.answer,
                "correct": score.correct,
                "reward": score.reward,
                "rewards": score.rewards,
                "tokens": own_tokens(completion),
                "finish_reason": completion.finish_reason,
                "custom": score.extra,
                **episode_columns(completion),
            }
            if group.problem.task:
                row |= {"task": group.problem.task, "components": score.components}
            if images := logged_images(group.problem, completion):
                row["images"] = images
            if score.failure:
                row["failure"] = score.failure
            if advantages:
                # An episode whose environment failed at once has no token.
                credit = per_token(completion, advantages[number][index]) or (0.0,)
                row["advantage"] = statistics.fmean(credit)
                row["flat"] = flat
            rows.append(row | ({"steps": score.steps} if score.steps else {}))
    return rows
