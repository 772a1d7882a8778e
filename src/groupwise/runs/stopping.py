"""When a run should end before its last step. Its logs alone decide, so a resume agrees."""

from collections.abc import Sequence
from itertools import pairwise

from groupwise.config import Config
from groupwise.runs.evidence import Record, held_out_score, mean_of

DEFAULT_MAX_KL = 10.0
RUNAWAY_STEPS = 3
"""One token that the reference finds very unlikely can lift a single step's estimate."""


def reason(metrics: Sequence[Record], evaluations: Sequence[Record], config: Config) -> str | None:
    return runaway(metrics, config) or _out_of_patience(evaluations, config.patience)


def runaway(metrics: Sequence[Record], config: Config) -> str | None:
    if not config.uses_reference:
        return None
    # The KL is null in a step with no token to learn from, and in one skipped as not finite.
    metrics = [step for step in metrics if step["kl"] is not None or step["skipped"]]
    limit, last = config.max_kl or DEFAULT_MAX_KL, metrics[-RUNAWAY_STEPS:]
    if sum(step["kl"] is None or not step["kl"] <= limit for step in last) < RUNAWAY_STEPS:
        return None
    return (
        f"Stopped after step {last[-1]['step']}: the KL to the reference has been above max_kl "
        f"({limit:g}) for {RUNAWAY_STEPS} steps. {_cause(metrics, config, limit)} If you mean it "
        "to move this far, resume with a higher max_kl."
    )


def _cause(metrics: Sequence[Record], config: Config, limit: float) -> str:
    values = [step["kl"] or 0.0 for step in metrics]
    if config.reference_model is not None and values[0] > limit / 2:
        return (
            f"It was {values[0]:.3g} before any update, so reference_model is far from the model. "
            "Give a closer one, or leave it unset."
        )
    if (
        clipped := mean_of(metrics[-RUNAWAY_STEPS:], "clipped") or 0
    ) > 0.3 and config.epsilon > 0.01:
        return (
            f"{clipped:.0%} of tokens were clipped, so the policy is outrunning its samples. Lower "
            "updates_per_batch or learning_rate."
        )
    jump, step = max(
        (new - old, each["step"])
        for (old, new), each in zip(pairwise(values), metrics, strict=False)
    )
    if jump > limit / 2:
        return (
            f"It rose by {jump:.3g} with step {step}'s update alone, so the updates are too large. "
            f"Lower learning_rate from {config.learning_rate:g}, or add warmup_steps."
        )
    return (
        f"It grew step by step, so the rewards pull harder than beta ({config.beta:g}) holds. Read "
        "the latest samples for a way to game them, and raise beta."
    )


def _out_of_patience(evaluations: Sequence[Record], patience: int | None) -> str | None:
    scored = [each for each in evaluations if held_out_score(each) is not None]
    if patience is None or not scored:
        return None
    best = max(scored, key=lambda each: held_out_score(each) or 0.0)
    if (since := len(scored) - 1 - scored.index(best)) < patience:
        return None
    return (
        f"Stopped early after step {scored[-1]['step']}: the held-out score was highest at step "
        f"{best['step']}, {since} evaluation{'s' * (since > 1)} before."
    )
