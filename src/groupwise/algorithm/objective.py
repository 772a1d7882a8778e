"""The clipped objective with its KL term, written once for any array framework."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from groupwise.config import ObjectiveOptions

Array = Any

MAX_EXPONENT = 20.0
"""exp(20) is 5e8: beyond any honest ratio, and its square still fits in float32."""


@dataclass(frozen=True)
class Tokens:
    """The objective's inputs, each of shape [tokens]."""

    logprobs: Array
    old_logprobs: Array
    on_policy: Array
    """True where the old policy is the current one, and `old_logprobs` is not to be read."""
    reference_logprobs: Array | None
    advantages: Array
    weights: Array


@dataclass(frozen=True)
class Loss:
    """Scalars. Each is a weighted sum, so the values of micro-batches add up."""

    total: Array
    policy: Array
    kl: Array
    clipped: Array


def grpo_loss(
    tokens: Tokens, options: ObjectiveOptions, xp: Any, stop_gradient: Callable[[Array], Array]
) -> Loss:
    """The loss of some tokens. `xp` is the array namespace, such as `torch`.

    Clipping uses `where` because frameworks split the gradient of a tie differently.
    """
    weights, advantages = tokens.weights, tokens.advantages
    live = weights != 0
    old = xp.where(tokens.on_policy, stop_gradient(tokens.logprobs), tokens.old_logprobs)
    # Mask before exponentiating: an overflow times a zero weight would be NaN.
    log_ratio = xp.where(live, tokens.logprobs - old, 0.0)
    ratio = _capped_exp(log_ratio, xp)

    low = 1 - options.epsilon
    high = 1 + (options.epsilon if options.epsilon_high is None else options.epsilon_high)
    too_low, too_high = (ratio < low) & (advantages < 0), (ratio > high) & (advantages > 0)
    surrogate = xp.where(too_low, low, xp.where(too_high, high, ratio))
    policy = -xp.sum(weights * advantages * surrogate)

    kl = xp.zeros_like(policy)
    if tokens.reference_logprobs is not None:
        gap = xp.where(live, tokens.reference_logprobs - tokens.logprobs, 0.0)
        # ratio * (exp(gap) - gap - 1), multiplied out. The term that can overflow is then
        # reference / old, which has no gradient, so capping it leaves the gradient exact.
        constant = _capped_exp(stop_gradient(gap + log_ratio), xp)
        kl = xp.sum(weights * (constant - ratio * (gap + 1)))

    clipped = xp.sum(xp.where(too_low | too_high, weights, 0.0))
    return Loss(policy + options.beta * kl, policy, kl, clipped)


def _capped_exp(x: Array, xp: Any) -> Array:
    return xp.exp(xp.where(x > MAX_EXPONENT, MAX_EXPONENT, x))
