"""Choose the options that the user has left unset, from the model, the data and a first sample.

docs/tuning.md states these rules, and docs/benchmarks/learning.md has the evidence for them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from groupwise.config import Config, defaults
from groupwise.training.costs import Costs
from groupwise.training.golds import GoldLengths
from groupwise.training.trial import Trial

MINUTES = 8
"""How long a run is planned to take, if the user gives it no length."""
SELDOM = 0.25
"""A model that matches the golds less often than this is warmed up on them."""
FEW_CUT_OFF = 0.1
ROOM = 1.5
"""A reply may be this many times as long as the longest that was seen."""
ROOM_TO_GROW = 64
"""With no warm-up to show the form, the rewards may want longer replies than the first."""
TIGHT_LIMITS = (48, 64, 96, 128, 192, 256)
ENOUGH_WITHIN = 0.2

FIRST_EVALUATION_SECONDS = 90
EVAL_SIZES = (128, 192, 256, 384, 512, 768)
WARM_UP_SHARE, WARM_UP_EPOCHS = 0.7, 2
RL_EPOCHS = 2
FEWEST_STEPS, FEWEST_AFTER_WARM_UP, MOST_STEPS = 20, 8, 1000
MANY_STEPS = 200

RATE, AT_WIDTH, AT_STEPS = 4e-4, 576, 28
"""The peak rate that suits an adapter on a model of this width, in a run of this many steps."""
ALREADY_TRAINED, FULL_TUNING = 0.25, 0.05
"""Factors on that rate."""


class Choice(NamedTuple):
    option: str
    value: Any
    reason: str


@dataclass(frozen=True)
class Evidence:
    """What the choices rest on."""

    width: int
    """The model's hidden size."""
    problems: int
    held_out: Sequence[int]
    """The size of each held-out set."""
    golds: GoldLengths | None
    trial: Trial | None
    matching: float | None
    """The share of the trial's replies that are as good as the golds, if those can be learned."""
    context_length: int | None = None
    ranks: int = 1
    image_tokens_kept: int = 0

    def costs(self, config: Config) -> Costs:
        assert self.trial
        held_out = sum(min(size, config.eval_size or size) for size in self.held_out)
        image_tokens = fmean(
            sum(media.length for media in group.prompt.media) for group in self.trial.groups
        )
        fits = (self.problems + held_out) * image_tokens <= self.image_tokens_kept
        # A problem's later turns may go to another rank, which has not seen its images.
        return Costs(config, self.trial, self.golds, keeps_images=fits and self.ranks == 1)


def needs_trial(config: Config) -> bool:
    if not config.steps:
        return False
    needs_length = config.leaves("max_completion_length") and not config.has_episodes
    return config.leaves_length or (needs_length and not config.has_warm_up)


def choose(config: Config, evidence: Evidence) -> tuple[Config, list[Choice]]:
    """Return the config with every choice made, and those choices. Each rule sees the earlier."""
    rules = [_completion_length]
    if config.leaves_length:
        rules = [_warm_up, _completion_length, _eval_size, _batch, _warm_up_steps, _steps]
    given, made = config, dict[str, Choice]()
    for rule in (*rules, _rate) if config.steps else ():
        for choice in rule(config, evidence, given):
            made[choice.option] = choice
            config = config.replace(**{choice.option: choice.value})
    return config, list(made.values())


def _warm_up(config: Config, evidence: Evidence, given: Config) -> Iterator[Choice]:
    """Decide only whether there is one. Its length waits for the other rules."""
    if given.leaves_warm_up and evidence.matching is not None and evidence.matching < SELDOM:
        yield Choice("sft_steps", 1, "")


def _completion_length(config: Config, evidence: Evidence, given: Config) -> Iterator[Choice]:
    if not given.leaves("max_completion_length") or config.has_episodes:
        return
    golds, trial = evidence.golds, evidence.trial
    longest_gold = golds.longest if golds else 0
    if config.has_warm_up:
        if golds:
            reason = f"the longest reply that the warm-up shows has {longest_gold} tokens"
            yield Choice("max_completion_length", _with_room(longest_gold), reason)
        return
    assert trial
    finished, replies = trial.finished_lengths, len(trial.completions)
    cut_off = replies - len(finished)
    if cut_off <= FEW_CUT_OFF * replies:
        longest = trial.limit if cut_off else finished[-1]
        seen = "gold" if longest_gold > longest else f"of {replies} first replies"
        longest = max(longest, longest_gold)
        value = max(ROOM_TO_GROW, _with_room(longest))
        reason = f"the longest {seen} has {longest} tokens"
    else:
        (usual,) = defaults("max_completion_length").values()
        value = max(usual, 2 * trial.limit, _with_room(longest_gold))
        value = min(value, max(usual, evidence.context_length or value))
        reason = f"{cut_off} of {replies} first replies were cut off, at up to {trial.limit} tokens"
    roomy = Choice("max_completion_length", value, reason)
    yield (given.leaves_length and _tight_length(config, evidence, value)) or roomy


def _tight_length(config: Config, evidence: Evidence, roomy: int) -> Choice | None:
    """Where long replies leave time for few steps, return a limit that the shorter ones meet.

    It needs evidence that those are no worse. Evaluations still allow several times as much.
    """
    trial, roomy_config = evidence.trial, config.replace(max_completion_length=roomy)
    assert trial
    steps = _training_seconds(roomy_config, evidence) / evidence.costs(roomy_config).rl_step
    if steps >= 2 * FEWEST_STEPS or trial.thinks(config.reasoning_tag):
        return None
    longest_gold = evidence.golds.longest if evidence.golds else 0
    for limit in (limit for limit in TIGHT_LIMITS if longest_gold <= limit < roomy):
        within, beyond = trial.rewards_within(limit)
        are_enough = len(within) >= ENOUGH_WITHIN * len(trial.completions) and limit <= trial.limit
        if are_enough and fmean(within) >= fmean(beyond or within):
            reason = (
                f"{len(within)} of {len(trial.completions)} first replies ended within it, and did "
                "no worse; with longer ones, too few steps would fit"
            )
            return Choice("max_completion_length", limit, reason)
    return None


def _eval_size(config: Config, evidence: Evidence, given: Config) -> Iterator[Choice]:
    def seconds(size: int) -> float:
        sizes = (min(size, available) for available in evidence.held_out)
        return sum(evidence.costs(config).evaluation(n, is_trained=False) for n in sizes)

    if not given.leaves("eval_size") or seconds(config.eval_size or 0) <= FIRST_EVALUATION_SECONDS:
        return
    size = max([EVAL_SIZES[0], *(n for n in EVAL_SIZES if seconds(n) <= FIRST_EVALUATION_SECONDS)])
    if size < max(evidence.held_out):
        reason = f"the untrained model needs about {seconds(size):.0f}s for so many"
        yield Choice("eval_size", size, reason)


def _batch(config: Config, evidence: Evidence, given: Config) -> Iterator[Choice]:
    if not given.leaves("prompts_per_step") or config.has_warm_up:
        return
    usual, steps = config.prompts_per_step, _training_seconds(config, evidence)
    steps /= evidence.costs(config).rl_step
    if steps < FEWEST_STEPS and usual // 2 >= evidence.ranks:
        yield Choice("prompts_per_step", usual // 2, f"with {usual}, too few steps would fit")
    elif min(steps, RL_EPOCHS * evidence.problems / usual) > MANY_STEPS:
        yield Choice("prompts_per_step", usual * 2, "there are time and data for larger steps")


def _warm_up_steps(config: Config, evidence: Evidence, given: Config) -> Iterator[Choice]:
    if given.has_warm_up or not config.has_warm_up:
        return
    seconds = WARM_UP_SHARE * _training_seconds(config, evidence)
    for_data = WARM_UP_EPOCHS * evidence.problems / config.sft_batch_size
    fewest = min(FEWEST_STEPS, math.ceil(2 * for_data))
    steps = _rounded(min(seconds / evidence.costs(config).warm_up_step, for_data), fewest)
    matching = f"{evidence.matching:.0%} of the first replies scored as well as the golds"
    yield Choice("sft_steps", steps, f"{matching}, so those warm it up")


def _steps(config: Config, evidence: Evidence, given: Config) -> Iterator[Choice]:
    costs, seconds = evidence.costs(config), _training_seconds(config, evidence)
    fewest = FEWEST_STEPS
    if config.has_warm_up:
        shown = (config.sft_epochs or 1) * evidence.problems / config.sft_batch_size
        seconds -= (config.sft_steps or shown) * costs.warm_up_step
        fewest = FEWEST_AFTER_WARM_UP
    fewest = max(fewest, 2 * int(config.warmup_steps))
    epoch = config.updates_per_batch * evidence.problems / config.groups_per_step
    bounds = {
        f"so many fit in a run of about {MINUTES} minutes": seconds / costs.rl_step,
        f"about {RL_EPOCHS} passes over the data": RL_EPOCHS * epoch,
        "the most that a run takes unasked": MOST_STEPS,
    }
    if config.sft_steps and not given.has_warm_up:
        bounds["half as many as the warm-up, which leaves RL less to teach"] = config.sft_steps / 2
    reason = min(bounds, key=bounds.__getitem__)
    steps = _rounded(bounds[reason], fewest)
    yield Choice("steps", steps, reason if bounds[reason] >= fewest else "fewer would teach little")


def _rate(config: Config, evidence: Evidence, given: Config) -> Iterator[Choice]:
    if not given.leaves("learning_rate"):
        return
    rate = RATE * math.sqrt(min(1, AT_WIDTH / evidence.width) * min(1, AT_STEPS / config.steps))
    reason = f"for {config.steps} steps on a model of width {evidence.width}"
    if config.tuning == "full":
        rate, reason = rate * FULL_TUNING, f"{reason}, fully tuned"
    if config.has_warm_up or config.adapter:
        rate, reason = rate * ALREADY_TRAINED, f"{reason}, after earlier training"
    yield Choice("learning_rate", float(f"{rate:.1e}"), reason)
    if given.leaves("schedule"):
        yield Choice("schedule", "linear", "that rate is a peak, and falls to zero")


def _training_seconds(config: Config, evidence: Evidence) -> float:
    """Return the time that is left for steps, beside the evaluations at the stages' ends."""
    costs = evidence.costs(config.replace(eval_every=0, patience=None))
    sizes = [min(size, config.eval_size or size) for size in evidence.held_out]
    first = sum(costs.evaluation(size, is_trained=False) for size in sizes)
    return 60 * MINUTES - first - costs.later_evaluations(sizes)[1]


def _with_room(tokens: int) -> int:
    return 8 * math.ceil(ROOM * tokens / 8)


def _rounded(steps: float, fewest: int) -> int:
    """Round down by up to a tenth or so, so that a small change in speed seldom changes a run."""
    unit = 2 if steps < 40 else 5 if steps < 100 else 10 if steps < 200 else 25
    return max(fewest, min(MOST_STEPS, unit * int(steps / unit)))
