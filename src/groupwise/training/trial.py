"""A first sample from the untrained model, graded and timed. Nothing is learned from it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from groupwise.backends.common.packing import shared_length
from groupwise.config import Config
from groupwise.data.order import draw
from groupwise.rewards.protocol import Context
from groupwise.rewards.scores import Scores
from groupwise.rollout import GroupParams
from groupwise.runs.display import Display
from groupwise.training.grpo import GrpoBatch
from groupwise.training.metrics import Timer
from groupwise.training.parts import Parts
from groupwise.training.rollouts import Rollouts
from groupwise.training.state import Experience
from groupwise.types import Advantage, Completion, Group, Problem

PROMPTS, GROUP_SIZE = 8, 4
SAMPLING_SECONDS, LEARNING_SECONDS = 12.0, 1.5
"""About the most that it spends on each."""
LIMITS = (64, 128, 256, 512, 1024, 2048, 4096)
"""The token limits that it may sample with. Coarse steps keep the choice steady from run to run."""
TIMED_TOKENS = 6
FORWARD_SHARE = 0.4
"""The time of a forward pass, as a share of a forward and a backward pass together."""


@dataclass(frozen=True)
class Speed:
    """Seconds for each unit of work."""

    learned_token: float
    """The forward and the backward pass."""
    compared_token: float
    """The passes of a reference and a teacher, which flat groups need too."""
    decoding_step: float
    """What a batch pays for each position, however many rows it has."""
    scored_completion: float
    encoded_prompt: float = 0.0
    """The vision encoder's pass over one prompt's images."""

    def sampling(self, tokens: float, longest: float, completions: int) -> float:
        """Return the seconds to sample and score a batch. `tokens` includes its prompts'."""
        return (
            tokens * FORWARD_SHARE * self.learned_token
            + longest * self.decoding_step
            + completions * self.scored_completion
        )


@dataclass(frozen=True)
class Trial:
    experience: Experience
    scores: Scores
    limit: int
    """The most tokens that a reply was allowed."""
    speed: Speed

    @property
    def groups(self) -> Sequence[Group]:
        return self.experience.groups

    @property
    def completions(self) -> list[Completion]:
        return [completion for group in self.groups for completion in group.completions]

    @property
    def finished_lengths(self) -> list[int]:
        return sorted(len(c.ids) for c in self.completions if not c.truncated)

    def thinks(self, reasoning_tag: str) -> bool:
        """Return whether the model reasons apart from its answer, in that tag or in a channel."""
        replies = [(group.prefill + c.text, c) for group in self.groups for c in group.completions]
        return any(f"<{reasoning_tag}>" in text or c.has_channels for text, c in replies)

    def rewards_within(self, limit: int) -> tuple[list[float], list[float]]:
        """Return the rewards of the replies that ended within a limit, and those of the others."""
        within, beyond = list[float](), list[float]()
        for reply, score in zip(self.completions, chain(*self.scores), strict=True):
            is_within = not reply.truncated and len(reply.ids) <= limit
            (within if is_within else beyond).append(score.reward or 0.0)
        return within, beyond

    def mean_length(self, limit: int) -> float:
        """Estimate the replies' mean length under another limit.

        Past the trial's own, a reply is taken to end at each token as often as those before it did.
        """
        completions = self.completions
        seen = statistics.fmean(min(len(c.ids), limit) for c in completions)
        if limit <= self.limit:
            return seen
        hazard = (len(self.finished_lengths) + 0.5) / max(1, sum(len(c.ids) for c in completions))
        further = (1 - (1 - min(1, hazard)) ** (limit - self.limit)) / hazard
        return seen + further * statistics.fmean(c.truncated for c in completions)

    def prompt_tokens(self, count: int) -> float:
        """Estimate the tokens that so many prompts compute: their shared prefix only once."""
        prompts = [group.prompt.keys for group in self.groups]
        shared = shared_length(prompts)
        return shared + count * (statistics.fmean(map(len, prompts)) - shared)


def take_trial(
    parts: Parts, problems: Sequence[Problem], config: Config, least_limit: int, display: Display
) -> Trial:
    """Sample small groups for a few problems, and time each part of a step on them.

    Unless the user has set the replies' length, they get as many tokens as there is time for, and
    at least `least_limit`.
    """
    timer, collector = Timer(), parts.collector
    # Only a step's worth of episodes can be under way at once.
    size = min(PROMPTS, config.groups_per_step) if config.has_episodes else PROMPTS
    drawn = draw(problems, 0, size, config.seed)
    prompts, count = collector.prompts(drawn), min(GROUP_SIZE, config.group_size)

    def sample(limit: int, phase: str) -> list[Group]:
        params = GroupParams(limit, count, config.temperature)
        with timer.phase(phase):
            return collector.start(prompts, params)(display.phase("Taking a first sample"))

    if has_images := any(prompt.media for prompt in prompts):
        sample(1, "encode")  # Their features are cached from here on, but not the prompts.
        parts.backend.sampler.release()
    limit = config.max_completion_length
    if config.leaves("max_completion_length") and not config.has_episodes:
        sample(1, "sample")  # The prompts are cached from here on.
        sample(TIMED_TOKENS, "position")
        affordable = SAMPLING_SECONDS * TIMED_TOKENS / timer.seconds["position"]
        limit = max(LIMITS[0], least_limit, *(size for size in LIMITS if size <= affordable))
    groups = sample(limit, "sample")
    context = Context(0, config.steps, 0.0)
    with timer.phase("score"):
        scores = parts.score(groups, context)
    experience = parts.estimator.estimate(Rollouts(groups, scores, context), 0, timer)

    tokens, rows = computed_tokens(groups), len(groups) * count
    learned, referred = _time_learning(parts, experience, config, timer.seconds["sample"], display)
    longest = max(len(c.ids) for group in groups for c in group.completions)
    waiting = max(0.0, timer.seconds["sample"] - tokens * FORWARD_SHARE * learned)
    speed = Speed(
        learned_token=learned,
        compared_token=referred + timer.seconds["reference"] / tokens,
        decoding_step=waiting / max(1, longest),
        scored_completion=timer.seconds["score"] / rows,
    )
    trial = Trial(experience, scores, limit, speed)
    if not has_images:
        return trial
    encoding = timer.seconds["encode"] - speed.sampling(trial.prompt_tokens(len(groups)), 1, 0)
    return replace(trial, speed=replace(speed, encoded_prompt=max(0.0, encoding) / len(groups)))


def _time_learning(
    parts: Parts, experience: Experience, config: Config, sampling_seconds: float, display: Display
) -> tuple[float, float]:
    """Return a token's seconds for the gradient and for the reference. The weights stay as is."""

    def time(groups: list[Group]) -> tuple[float, float]:
        ones: list[list[Advantage]] = [[1.0] * len(group.completions) for group in groups]
        dense = replace(experience, groups=groups, advantages=ones, dropped=[])
        objective = config.model_copy(update={"mask_truncated": False})
        samples = GrpoBatch(dense, 0, objective, config.max_completion_length).samples
        progress, timer = display.phase("Timing an update"), Timer()
        referred = parts.backend.learner.forward_backward(samples, 0, progress).reference_seconds
        tokens = computed_tokens(groups)
        return (timer.total - referred) / tokens, referred / tokens

    # Learning from a token takes about twice as long as sampling it, or less.
    wanted = computed_tokens(experience.groups) * LEARNING_SECONDS / (2 * sampling_seconds)
    time(_first_tokens(experience.groups, 1))  # A first pass is slow, since it allocates.
    return time(_first_tokens(experience.groups, wanted))


def _first_tokens(groups: Sequence[Group], tokens: float) -> list[Group]:
    """Return the groups' first completions, until they come to so many tokens."""
    kept: list[Group] = []
    for number, group in enumerate(groups):
        for size in range(1, len(group.completions) + 1):
            kept[number:] = [replace(group, completions=group.completions[:size])]
            if computed_tokens(kept) >= tokens:
                return kept
    return kept


def computed_tokens(groups: Sequence[Group]) -> int:
    """Count the tokens that these groups compute: a shared prefix only once."""
    shared = shared_length([group.prompt.keys for group in groups])
    own = (len(g.prompt_ids) - shared + sum(len(c.ids) for c in g.completions) for g in groups)
    return shared + sum(own)
