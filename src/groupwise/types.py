"""The plain values that pass between the loop, the rewards and the back ends."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

TokenIds = tuple[int, ...]
Message = dict[str, Any]
FinishReason = Literal["stop", "length"]
Steps = tuple[tuple[int, float], ...]
"""A completion's steps: where each ends, and its score."""
Logprobs = Mapping[tuple[TokenIds, TokenIds], tuple[float, ...]]
"""Completions' log-probabilities, by the prompt's ids and their own."""
Advantage = float | tuple[float, ...]
"""One for a whole completion, or one for each token."""


@dataclass(frozen=True, slots=True)
class Problem:
    """One row of data."""

    prompt: str | list[Message]
    answer: str | None = None
    """The final answer alone, without the working that led to it."""
    system: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's columns as they were read, for reward functions."""
    task: str | None = None
    """The task that wrote `prompt` from the row, and will grade the reply."""
    asked: str | None = None
    """The row's own question, where a task has written the prompt around it."""

    @property
    def messages(self) -> list[Message]:
        """The prompt as a conversation, in a new list."""
        prompt = self.prompt
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


@dataclass(frozen=True, slots=True)
class Completion:
    """One sampled continuation of a prompt. Its tuples have an entry per token."""

    ids: TokenIds
    """Exactly as sampled, with the stop token."""
    logprobs: tuple[float, ...]
    """After temperature, and before any top-k or top-p cut."""
    loss_mask: tuple[bool, ...]
    """False for a token that the policy reads but is not trained on."""
    finish_reason: FinishReason
    policy_version: int
    """How many updates the policy had had when it wrote this."""
    text: str = ""
    sampler_logprobs: tuple[float, ...] | None = None
    """A server's, whose model is only a copy of the learner's. `logprobs` start out as these."""

    def is_on_policy(self, version: int) -> bool:
        """Whether the ratio starts from the policy of that version.

        A server's completion starts from the first policy that learns from it, however old it is.
        Importance sampling makes up the rest.
        """
        return self.policy_version == version or self.logprobs == self.sampler_logprobs

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"


@dataclass(frozen=True, slots=True)
class Group:
    """A problem and the completions that compete on it."""

    problem: Problem
    prompt_ids: TokenIds
    completions: tuple[Completion, ...]
    prefill: str = ""
    """The end of the prompt that already belongs to the reply, such as an opened `<think>`."""


@dataclass(frozen=True, slots=True)
class Batch:
    """Scored groups, ready for one update or several."""

    groups: list[Group]
    advantages: list[list[Advantage]]
    dropped: list[int]
    """The groups that take no part in the loss, nor in its denominators."""
    figures: dict[str, Any]
    """The metrics that hold for every update on it."""


@dataclass(frozen=True, slots=True)
class Request:
    """A prompt to sample. `seed` and a completion's index alone decide its random numbers."""

    prompt_ids: TokenIds
    max_tokens: int
    seed: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to draw `count` completions for each request. Temperature 0 is greedy."""

    count: int
    temperature: float
    is_finished: Callable[[Sequence[int]], bool]
    """Whether a completion ends with the last of these ids."""
    top_k: int = 0
    top_p: float = 1.0
    to_learn: bool = False
    """A step on these completions is expected next, so a sampler may keep work for it."""
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    """With `stop_ids`, what `is_finished` looks for: a server cannot call it."""


@dataclass(frozen=True, slots=True)
class Target:
    """A completion as a learner sees it. Its tuples have an entry per token."""

    ids: TokenIds
    advantages: tuple[float, ...]
    weights: tuple[float, ...]
    """Each token's share of the step's loss, mask included. A learner only sums."""
    old_logprobs: tuple[float, ...] | None = None
    """None if the policy has not changed since it wrote the completion."""
    reference_logprobs: tuple[float, ...] | None = None
    """A separate reference model's."""
    exact_logprobs: tuple[float, ...] | None = None
    """The policy's own, where the pass that takes the gradient has dropout."""
    sampler_logprobs: tuple[float, ...] | None = None
    """A server's, whose difference from the old policy's is to be corrected."""


@dataclass(frozen=True, slots=True)
class TargetGroup:
    prompt_ids: TokenIds
    targets: tuple[Target, ...]


@dataclass(frozen=True, slots=True)
class Update:
    """What a learner measured in one optimiser step."""

    loss: float
    policy_loss: float
    kl: float | None
    """The mean over the tokens learned from; None if there were none, or no KL term in the loss."""
    clipped: float
    grad_norm: float
    skipped: bool
    """The gradient was not finite, so the weights were left alone."""
    reference_seconds: float
    logprobs: Logprobs
    """The policy's before the step, for as many as it computed."""


@dataclass(frozen=True, slots=True)
class Shape:
    """The size of a step's work, in tokens where it is a length."""

    prompts: int
    group_size: int
    prompt_length: int
    completion_length: int
    shared_length: int = 0
    """How much of `prompt_length` every prompt starts with."""
