"""From a batch's scores to its advantages, with the penalties and the credit for single steps."""

from collections.abc import Mapping, Sequence
from itertools import compress

from groupwise.algorithm.advantages import group_advantages, mean
from groupwise.algorithm.samples import per_token
from groupwise.algorithm.shaping import credit_to_go, overlong_penalty, step_advantages
from groupwise.backends.protocols import Model
from groupwise.config import Config
from groupwise.errors import UsageError
from groupwise.rewards.scores import Scores
from groupwise.rollout.rendering import Renderer
from groupwise.training.metrics import PenaltyMetrics
from groupwise.types import Advantage, Group, Index, TokenGroup

LogRatios = list[list[list[float]]]
"""The old policy's log-probability less the reference's, for each token that trains."""


def log_ratios(
    groups: Mapping[int, Group],
    old_logprobs: Mapping[Index, tuple[float, ...]],
    policy: Model,
    reference: Model,
) -> LogRatios:
    """Both sides come from the same kind of pass.

    The sampler's values round differently, and in a group of equal rewards that rounding would be
    scaled up into the whole advantage.
    """
    tokens = [
        TokenGroup(g.prompt_ids, tuple(c.ids for c in g.completions)) for g in groups.values()
    ]
    ratios: LogRatios = []
    for number, own, other in zip(
        groups, policy.logprobs(tokens), reference.logprobs(tokens), strict=True
    ):
        ratios.append([])
        for index, each in enumerate(groups[number].completions):
            old = old_logprobs.get((number, index), own[index])
            terms = zip(old, other[index], each.loss_mask, strict=True)
            ratios[-1].append([a - b for a, b, trains in terms if trains])
    return ratios


def compute_advantages(
    groups: Sequence[Group],
    scores: Scores,
    ratios: LogRatios | None,
    renderer: Renderer,
    config: Config,
) -> tuple[list[list[Advantage]], PenaltyMetrics]:
    """`ratios` are given where the KL is taken from the reward."""
    limit, buffer, metrics = config.max_completion_length, config.overlong_buffer, PenaltyMetrics()
    penalties = [
        [overlong_penalty(len(c.ids), limit, buffer) for c in g.completions] for g in groups
    ]
    if buffer:
        metrics["overlong_penalty"] = mean(value for group in penalties for value in group)
    if ratios is not None:
        metrics["kl"] = mean(ratio for group in ratios for each in group for ratio in each)
        penalties = [
            [penalty + config.beta * sum(each) for penalty, each in zip(*pair, strict=True)]
            for pair in zip(penalties, ratios, strict=True)
        ]
    rewards = [
        [None if s.reward is None else (s.outcome or 0.0) - p for s, p in zip(*pair, strict=True)]
        for pair in zip(scores, penalties, strict=True)
    ]
    whole = group_advantages(rewards, config.advantage_scaling, config.advantage_baseline)
    advantages: list[list[Advantage]] = [list(group) for group in whole]

    weights = {name: s.weights[name] for group in scores for s in group for name in s.steps}
    for name, weight in weights.items():
        if config.has_episodes:
            raise UsageError(f"{name} scores steps, but an episode takes one number. Return that.")
        steps = step_advantages(
            [[s.steps.get(name, ()) for s in group] for group in scores], config
        )
        for group, values, credits in zip(groups, advantages, steps, strict=True):
            for index, (each, own) in enumerate(zip(group.completions, credits, strict=True)):
                placed = tuple(
                    (renderer.tokens_up_to(each.ids, end, group.prompt_ids), a) for end, a in own
                )
                parts = per_token(each, values[index]), credit_to_go(placed, len(each.ids))
                values[index] = tuple(a + weight * b for a, b in zip(*parts, strict=True))
    return advantages, metrics


def with_teacher(
    groups: Sequence[Group],
    advantages: Sequence[Sequence[Advantage]],
    teacher: Model,
    config: Config,
) -> tuple[list[list[Advantage]], float | None]:
    """On-policy distillation: a token gains by how much likelier the teacher finds it.

    Also returns the mean of the opposite, which estimates the KL from the policy to the teacher.
    """
    tokens = [TokenGroup(g.prompt_ids, tuple(c.ids for c in g.completions)) for g in groups]
    taught: list[list[Advantage]] = []
    gaps: list[float] = []
    for group, values, scored in zip(groups, advantages, teacher.logprobs(tokens), strict=True):
        taught.append([])
        for each, value, theirs in zip(group.completions, values, scored, strict=True):
            terms = zip(theirs, each.logprobs, each.loss_mask, strict=True)
            gains = [a - b if trains else 0.0 for a, b, trains in terms]
            pairs = zip(per_token(each, value), gains, strict=True)
            taught[-1].append(tuple(own + config.teacher_weight * gain for own, gain in pairs))
            gaps += (-gain for gain in compress(gains, each.loss_mask))
    return taught, mean(gaps)
