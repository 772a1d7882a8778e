"""The plain values that pass between the loop, the rewards and the back ends."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

TokenIds = tuple[int, ...]
Message = dict[str, Any]
Schema = dict[str, Any]
"""A tool, as a chat template takes it."""
FinishReason = Literal["stop", "length"]
Ending = Literal[
    "answer", "environment", "max_turns", "length", "malformed_call", "error", "failure"
]
Steps = tuple[tuple[int, float], ...]
"""A completion's steps: where each ends, and its score."""
Index = tuple[int, int]
"""A completion's place: the number of its group, and its number within that."""
EpisodeId = tuple[tuple[int, ...], int]
"""The seed and the index that all of an episode's requests have."""
Logprobs = Sequence[Sequence[tuple[float, ...]]]
"""For each group and each of its completions, the log-probability of each token."""
Advantage = float | tuple[float, ...]
"""One for a whole completion, or one for each token."""
Progress = Callable[[int, float], None]
"""Told the tokens processed so far and the fraction of the work done."""
ResponseFormat = dict[str, Any] | list[str]
"""A JSON Schema, or the allowed replies."""
TokenMask = bytes
"""The tokens that were allowed at one place. Token `t` is bit `t % 8` of byte `t // 8`."""
FORCED: TokenMask = b""
"""The mask of a token that had no alternative. Its log-probability is 0 under any model."""
Masks = tuple[TokenMask | None, ...]
"""One for each token, with None where any was allowed. Empty if nothing was constrained."""


def no_progress(tokens: int, fraction: float) -> None:
    """The `Progress` of a caller who is not watching."""


DIGEST_CHARACTERS = 24
IMAGE_TAG = re.compile(f"(<image:[0-9a-f]{{{DIGEST_CHARACTERS}}}>)")
"""Matches any `Image.tag`."""


@dataclass(frozen=True, slots=True)
class Image:
    """An image that has been checked. Its pixels are read again when they are needed."""

    digest: str
    """Of its content."""
    width: int
    height: int
    """Both as a viewer shows it."""
    source: str = field(compare=False, repr=False)
    """An absolute path or a data URL."""

    @property
    def tag(self) -> str:
        """What stands for it in a message, whose content is always text.

        So whatever compares or digests prompts goes by their images' content too.
        """
        return f"<image:{self.digest}>"


@dataclass(frozen=True, slots=True)
class Media:
    """The span of an input's tokens from an image's first placeholder to its last."""

    start: int
    length: int
    image: Image
    grid: tuple[int, int] | None = None
    """Its rows and columns of tokens, if the model gives each token a position in both."""

    @property
    def end(self) -> int:
        return self.start + self.length


TokenKey = int | tuple[int, str, int]
"""A token's id or, within media, its id, the image's digest and its place in the span."""


@dataclass(frozen=True, slots=True)
class ModelInput:
    """All that a model reads. Two inputs share work only as far as their `keys` agree."""

    ids: TokenIds
    media: tuple[Media, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def keys(self) -> tuple[TokenKey, ...]:
        """One for each token. Different images have the same ids, but never the same keys."""
        if not self.media:
            return self.ids
        keys: list[TokenKey] = list(self.ids)
        for media in self.media:
            for place, token in enumerate(self.ids[media.start : media.end]):
                keys[media.start + place] = token, media.image.digest, place
        return tuple(keys)

    def extended(self, ids: Sequence[int]) -> "ModelInput":
        return ModelInput((*self.ids, *ids), self.media) if ids else self

    def followed_by(self, other: "ModelInput") -> "ModelInput":
        moved = (replace(media, start=len(self) + media.start) for media in other.media)
        return ModelInput(self.ids + other.ids, (*self.media, *moved))

    def prefix(self, length: int) -> "ModelInput":
        """The first `length` tokens, and the media that begin among them."""
        return ModelInput(self.ids[:length], tuple(m for m in self.media if m.start < length))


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
    also: tuple[str, ...] = ()
    """Other ways to give the answer, such as the text of the choice that a letter stands for."""
    around: tuple[str, ...] | None = None
    """A `prompt_template` that names columns: filled from the row, and split at {prompt}."""
    marker: str | None = None
    """The chat template's marker that `prompt` starts with, if it comes already rendered."""
    accepted: tuple[str, ...] = ()
    """The row's acceptable answers, if it lists them. Any is right, and `answer` is the first."""
    where: str = field(default="A row", compare=False, repr=False)
    """The row's place, for messages, such as "data.jsonl, line 3"."""
    images: tuple[Image, ...] = ()
    """Those whose tags stand in `prompt`, or in the turns that follow it in the row."""

    @property
    def messages(self) -> list[Message]:
        """The prompt as a conversation, in a new list."""
        prompt = self.prompt
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


@dataclass(frozen=True, slots=True)
class AgentRun:
    """What a user's own agent made of an episode."""

    result: Any
    """What it returned or printed, as JSON data."""
    error: str | None
    """What it raised instead, if that counts against the model."""
    tools: Sequence[Sequence[Schema]]
    """Those that each branch offered."""


@dataclass(frozen=True, slots=True)
class Transcript:
    """What happened in an episode."""

    messages: Sequence[Message]
    """All that follow the prompt. An agent's are its branches' whole conversations, end to end."""
    ending: Ending
    calls: Mapping[str, int] = field(default_factory=dict)
    """How often each of the tools on offer was called."""
    errors: int = 0
    """Calls whose result was an error."""
    reward: float | None = None
    """The environment's own."""
    failure: str | None = None
    """How the environment broke, through no fault of the model's."""
    environment: Any = None
    """The instance, which is the episode's until the next batch begins."""
    agent: AgentRun | None = None
    images: tuple[Image, ...] = ()
    """Those whose tags stand in `messages`."""
    tokens: int = 0
    """How much of `max_completion_length` it used. A completion's `ids` do not tell: what leads up
    to a new image is in the prompt of the branch that follows."""

    @property
    def turns(self) -> int:
        """How many replies were sampled. One that a branch only repeats has weight 0."""
        return sum(m["role"] == "assistant" and m.get("weight") != 0 for m in self.messages)


class Branch(NamedTuple):
    """A run of a completion's tokens, and what they follow."""

    prompt: ModelInput
    length: int


@dataclass(frozen=True, slots=True)
class Completion:
    """One reply or episode, as rewards and the learner see it. A tuple has an entry per token."""

    ids: TokenIds
    """Exactly as sampled, with the stop token."""
    logprobs: tuple[float, ...]
    """After temperature, and before any top-k or top-p cut."""
    loss_mask: tuple[bool, ...]
    """False for a token that the policy reads but is not trained on."""
    finish_reason: FinishReason
    """`"stop"` if the reply ended by itself, and `"length"` if it was cut off."""
    policy_version: int | None
    """How many updates the policy had had when it wrote this. None if it was not sampled here."""
    text: str = ""
    """The decoded reply. For an episode, its last turn."""
    sampler_logprobs: tuple[float, ...] | None = None
    """The log-probabilities from a vLLM server, if one sampled. `logprobs` then equal them."""
    transcript: Transcript | None = field(default=None, compare=False)
    """An episode's. Its `ids` span all the turns, and its `text` is the last turn's alone."""
    has_channels: bool = False
    """Whether a reasoning tag in `text` stands for a channel that special tokens marked."""
    branches: tuple[Branch, ...] = ()
    """Empty if all its tokens follow the group's prompt as one sequence. Otherwise its tuples hold
    these branches, end to end."""
    masks: Masks = field(default=(), repr=False)
    """What a response format allowed. `logprobs` are among those tokens alone."""

    @classmethod
    def from_text(cls, text: str, finish_reason: FinishReason = "stop") -> "Completion":
        """Return a reply of which only the text is known, such as one from a file or a server.

        It can be graded but not learned from: it has no tokens and no policy version.
        """
        return cls(
            ids=(),
            logprobs=(),
            loss_mask=(),
            finish_reason=finish_reason,
            policy_version=None,
            text=text,
        )

    def is_on_policy(self, version: int) -> bool:
        """Whether the ratio starts from the policy of that version.

        A server's completion starts from the first policy that learns from it, however old it is.
        Importance sampling makes up the rest.
        """
        return self.policy_version == version or self.sampler_logprobs is not None

    @property
    def truncated(self) -> bool:
        """Whether the reply was cut off at the length limit."""
        return self.finish_reason == "length"

    @property
    def agent(self) -> AgentRun | None:
        return self.transcript.agent if self.transcript else None


@dataclass(frozen=True, slots=True)
class Group:
    """A problem and the completions that compete on it."""

    problem: Problem
    """The row, with its `prompt`, `answer` and `columns`."""
    prompt_ids: TokenIds
    """The prompt's tokens, as the model read them."""
    completions: tuple[Completion, ...]
    """The replies that were sampled for the prompt."""
    prefill: str = ""
    """The end of the prompt that already belongs to the reply, such as an opened `<think>`."""
    media: tuple[Media, ...] = ()

    @property
    def prompt(self) -> ModelInput:
        return ModelInput(self.prompt_ids, self.media)


@dataclass(frozen=True, slots=True)
class StopRule:
    """Where a completion ends: at any of these tokens, or once its text holds any such string."""

    ids: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()
    decode: Callable[[Sequence[int]], str] | None = field(default=None, compare=False)
    """Turns ids into text. Only `strings` need it."""

    def __call__(self, written: Sequence[int]) -> bool:
        """Whether a completion ends with the last of these ids."""
        if written[-1] in self.ids or not self.strings:
            return written[-1] in self.ids
        assert self.decode
        # A token holds at least a byte, and one more keeps a leading space from being dropped.
        tail = max(len(string.encode()) for string in self.strings) + 1
        text = self.decode(written[-tail:])
        return any(string in text for string in self.strings)


class Matcher(Protocol):
    """Follows one reply through a grammar."""

    def allowed(self) -> TokenMask | int:
        """Return the mask for the next token or, if only one token can come next, that token."""

    def consume(self, token: int) -> None: ...


@dataclass(frozen=True, slots=True)
class Constraint:
    """A response format, compiled for one tokenizer."""

    grammar: str = field(repr=False)
    start: Callable[[], Matcher] | None = field(default=None, compare=False)
    """Makes a matcher for a new reply. None only on the way to another process."""


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How to sample one request."""

    max_tokens: int
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    stop: StopRule = StopRule()
    seed: tuple[int, ...] = (0,)
    index: int = 0
    """The completion's number in its group. With `seed` and `offset`, it alone decides the
    random numbers."""
    offset: int = 0
    """How many of the input's last tokens are an episode's earlier turns and tool results."""
    may_continue: bool = False
    """Whether the episode may have another turn, which then has the same `seed` and `index`. The
    output stays cached until that comes, or until `Sampler.end_episode`."""
    to_learn: bool = False
    """Whether a step on the output is expected next, so that a sampler may keep work for it."""
    policy_version: int = 0
    """How many updates the policy has had. A server is sent the weights when this changes."""
    constraint: Constraint | None = None
    """Masks the logits, before temperature, top-k and top-p."""

    @property
    def episode(self) -> EpisodeId:
        return self.seed, self.index

    @property
    def is_later_turn(self) -> bool:
        return self.offset > 0


@dataclass(frozen=True, slots=True)
class ModelOutput:
    """What a model sampled for one request."""

    ids: TokenIds
    """With the stop token."""
    logprobs: tuple[float, ...]
    """After temperature, and before any top-k or top-p cut."""
    finish_reason: FinishReason
    is_served: bool = False
    """Whether a server wrote it, whose model is only a copy of the learner's."""
    masks: Masks = field(default=(), repr=False)


class TokenGroup(NamedTuple):
    """What a model scores: completions of one prompt, which is computed once for them all."""

    prompt: ModelInput
    completions: tuple[TokenIds, ...]
    masks: tuple[Masks, ...] = ()
    """Empty, or each completion's."""
    source: int = 0
    """A prefix is shared among the groups of one source, so unlike prompts need not spoil it."""

    def masks_of(self, index: int) -> Masks:
        """Return a mask, or None, for every token of that completion."""
        return (self.masks and self.masks[index]) or (None,) * len(self.completions[index])


@dataclass(frozen=True, slots=True)
class Sample:
    """A completion to learn from. Its tuples have an entry per token.

    A weight is the token's share of one term of the step's loss, so a learner only sums. A token
    whose weights are all zero is read, but not trained on.
    """

    ids: TokenIds
    advantages: tuple[float, ...]
    policy_weights: tuple[float, ...]
    """For the policy gradient and the entropy bonus."""
    kl_weights: tuple[float, ...]
    cross_entropy_weights: tuple[float, ...]
    old_logprobs: tuple[float, ...] | None = None
    """None if the ratio starts from the policy as it now stands."""
    sampler_logprobs: tuple[float, ...] | None = None
    """A server's, whose difference from the old policy's is to be corrected."""
    masks: Masks = field(default=(), repr=False)


class SampleGroup(NamedTuple):
    prompt: ModelInput
    samples: tuple[Sample, ...]
    is_supervised: bool = False
    """Its loss is cross-entropy alone, so it is scored at temperature 1 and with no reference."""
    source: int = 0

    @property
    def tokens(self) -> TokenGroup:
        ids, masks = zip(*((sample.ids, sample.masks) for sample in self.samples), strict=True)
        return TokenGroup(self.prompt, ids, masks if any(masks) else (), self.source)


class LossSums(NamedTuple):
    """A step's loss and its parts, each a sum over tokens."""

    loss: float = 0.0
    policy: float = 0.0
    kl: float = 0.0
    clipped: float = 0.0


class Backward(NamedTuple):
    """What a learner measured while it took the gradient."""

    sums: LossSums
    reference_seconds: float
    logprobs: Logprobs | None
    """The policy's. In RL, None if they were computed only under dropout."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    description: str
    """The framework, device, number type and path in use, in a line."""
    dtype: str
    """What its matrix products are computed in, which the run records."""
    vocabulary: int
    context_length: int | None
    stop_ids: frozenset[int]
    """Every end-of-sequence id that the model's configuration names."""
    caches_turns: bool = False
    """Whether its sampler keeps an episode's keys and values between turns."""
    trains: str = ""
    """What trains and what is quantised, in a line."""
    width: int = 1
    """The size of its hidden states."""
    refuses_images: str | None = None
    """Why it cannot be given images, with the remedy. None if it can."""
    image_tokens_kept: int = 0
    """For how many of its images' tokens it keeps the vision encoder's output."""


@dataclass(frozen=True, slots=True)
class Shape:
    """The size of a step's work, in tokens where it is a length."""

    prompts: int
    group_size: int
    prompt_length: int
    completion_length: int
    shared_length: int = 0
    """How much of `prompt_length` every prompt starts with."""
    has_turns: bool = False
    """Whether completions are episodes, whose turns stay cached while their tools run."""
    image_tokens: int = 0
    """The most that stand for images in one prompt."""
