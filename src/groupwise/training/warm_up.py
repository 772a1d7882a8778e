"""The supervised stage: which demonstrations each step learns from, and at what rate."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from groupwise.algorithm.schedule import learning_rate
from groupwise.config import ModelSpec, OptimizerOptions, WarmUpOptions
from groupwise.data.demonstrations import is_conversation, with_golds_for_unsolved
from groupwise.data.layouts import row_template_kwargs
from groupwise.data.messages import weight_of
from groupwise.data.order import draw
from groupwise.data.problems import wording
from groupwise.data.store import select
from groupwise.errors import UsageError
from groupwise.rollout.constraints import Constraints
from groupwise.rollout.prompting import conversation
from groupwise.rollout.response_formats import fault_finder
from groupwise.rollout.supervision import Supervision, Target
from groupwise.training import replay
from groupwise.training.metrics import Timer
from groupwise.training.parts import Parts
from groupwise.training.stage import Update
from groupwise.training.state import TrainState
from groupwise.types import (
    Message,
    ModelInput,
    Problem,
    Progress,
    ResponseFormat,
    Sample,
    SampleGroup,
    Schema,
    no_progress,
)

log = logging.getLogger(__name__)

ADAPTER_RATE, FULL_RATE = 1e-3, 2e-5
RISING_SHARE = 0.05
"""The share of the steps over which the learning rate rises to its peak."""
TURN_BYTES, TOOL_INSTRUCTION_BYTES = 256, 2048
"""More than a chat template puts around a message, and than it says of how to call tools."""


class WarmUpStage:
    """It has no state: a step's number alone decides its batch."""

    name, activity = "sft", "Warming up"
    is_guarded = False

    def __init__(
        self,
        parts: Parts,
        problems: Sequence[Problem],
        options: WarmUpOptions,
        spec: ModelSpec,
        *,
        tunes_all: bool = False,
        eval_every: int = 0,
        progress: Progress = no_progress,
    ) -> None:
        """`spec` has the prompt and the seed. Full tuning (`tunes_all`) has a lower usual rate."""
        self._batch_size, self._seed = options.sft_batch_size, spec.seed
        self._demonstrate = parts.grader.demonstrate
        self._supervision = Supervision(spec, parts.renderer, parts.collector.stop.ids)
        self._spec, self._renderer, self._collector = spec, parts.renderer, parts.collector
        self._context_length = parts.backend.info.context_length or math.inf
        self._longest_prompt = spec.max_prompt_length or math.inf
        problems = with_golds_for_unsolved(problems, wording)
        self.problems = select(problems, [bool(self._demonstrate(row)) for row in problems])
        """Those that show a good reply, and are not too long."""
        if not self.problems:
            raise UsageError(
                "No row has anything to warm up on. Give the rows a completion, a solution or an "
                "answer, or give sft_data such rows or an evaluation with right attempts."
            )
        if missing := len(problems) - len(self.problems):
            log.warning("%d of %d rows show no good reply to warm up on.", missing, len(problems))
        if spec.response_format:
            self._refuse_disallowed(spec.response_format, parts.collector.constraints)
        self.problems = self._without_long(self.problems)

        batches = (options.sft_epochs or 1) * len(self.problems) / self._batch_size
        self.steps = range(options.sft_steps or math.ceil(batches))
        self.eval_every = eval_every
        self._replayed_per_step = replayed = replay.per_step(options)
        wanted = replayed * len(self.steps)
        self.own_replies = replay.own_replies(parts, spec, wanted, progress) if wanted else []
        usual_rate = FULL_RATE if tunes_all else ADAPTER_RATE
        self._schedule = OptimizerOptions(
            steps=len(self.steps),
            learning_rate=options.sft_learning_rate or usual_rate,
            schedule="linear",
            warmup_steps=int(RISING_SHARE * len(self.steps)),
        )

    def learning_rate(self, step: int) -> float:
        return learning_rate(step, self._schedule)

    def next_batch(self, state: TrainState, timer: Timer) -> "SupervisedBatch":
        count = self._replayed_per_step if self.own_replies else 0
        replayed = draw(self.own_replies, state.step * count, count, self._seed)
        return SupervisedBatch(self.targets(state.step), replayed, bool(self.problems[0].task))

    def targets(self, step: int) -> list[Target]:
        """Return the step's demonstrations as tokens."""
        drawn = draw(self.problems, step * self._batch_size, self._batch_size, self._seed)
        return [target for problem in drawn for target in self._targets_of(problem)]

    def _targets_of(self, problem: Problem) -> list[Target]:
        turns = self._demonstrate(problem) or ()
        return self._supervision.targets(problem, turns, whole=is_conversation(problem))

    def _refuse_disallowed(self, response_format: ResponseFormat, constraints: Constraints) -> None:
        """The warm-up has no mask, so only this keeps it from teaching what RL can never write."""
        renderer, fault_in = self._renderer, fault_finder(response_format)
        for problem in self.problems:
            for turn in filter(weight_of, self._demonstrate(problem) or ()):
                reply = whole = renderer.with_thought_in_text(turn)["content"]
                _, closing, answer = whole.rpartition(renderer.thoughts.tags[1])
                for prompt in renderer.encode([problem]) if closing else ():
                    if constraints.allows_thought(prompt.ids, prompt.prefill):
                        reply = answer
                if fault := fault_in(reply):
                    raise UsageError(
                        f"{problem.where}: response_format does not allow the demonstration "
                        f"{whole!r:.80}: {fault}. Mend the row or the format."
                    )

    def _without_long(self, problems: Sequence[Problem]) -> Sequence[Problem]:
        """Leave out and count the demonstrations that are too long. None is ever cut.

        A text has no more tokens than bytes, so a small one is known to fit without tokenising it.
        The first of each kind is tokenised too, so that one that the template cannot write is
        refused before any step.
        """
        renderer, fits, tried = self._renderer, [], set[str]()
        framing = len(renderer.write(conversation(Problem("a"), self._spec)).encode())
        for problem in problems:
            prompt, turns = conversation(problem, self._spec), self._demonstrate(problem) or ()
            tools = renderer.offered(problem)
            prompt_size = framing + _bytes_at_most(prompt, tools)
            prompt_size += self._collector.image_bytes(problem)
            kwargs = row_template_kwargs(problem.columns)
            prompt_size += len(ascii(kwargs)) if kwargs else 0
            shapes = {(message["role"], *message) for message in (*prompt, *turns)}
            kind = repr((sorted(shapes), bool(tools), kwargs, bool(problem.images)))
            is_small = prompt_size + _bytes_at_most(turns) <= self._context_length
            is_sure = is_small and prompt_size <= self._longest_prompt
            fits.append((is_sure and kind in tried) or self._fits(problem))
            tried.add(kind)
        if too_long := fits.count(False):
            self._report_long(too_long, len(problems))
        return select(problems, fits)

    def _fits(self, problem: Problem) -> bool:
        longest = max((len(target.tokens) for target in self._targets_of(problem)), default=0)
        prompt = self._renderer.input(self._renderer.render(problem), problem.images, starts=True)
        return longest <= self._context_length and len(prompt) <= self._longest_prompt

    def _report_long(self, count: int, total: int) -> None:
        limits = {
            "the model's context": self._context_length,
            "max_prompt_length": self._longest_prompt,
        }
        named = (f"{name} ({limit} tokens)" for name, limit in limits.items() if limit < math.inf)
        fact = f"{count} of {total} demonstrations are too long for {' or '.join(named)}"
        if count == total:
            raise UsageError(f"{fact}. Shorten them, or raise the limit if the model allows.")
        log.warning("%s, and are left out.", fact)


def _bytes_at_most(messages: Sequence[Message], tools: Sequence[Schema] = ()) -> int:
    """Return more bytes than a chat template writes for these messages and tools."""
    size = len(ascii(messages)) + TURN_BYTES * len(messages)
    return size + (TOOL_INSTRUCTION_BYTES + 2 * len(ascii(tools))) * bool(tools)


@dataclass(frozen=True)
class SupervisedBatch:
    """Demonstrations, whose loss is the weighted cross-entropy per learned token."""

    targets: Sequence[Target]
    replayed: Sequence[Target] = ()
    """The model's own replies. Their cross-entropy is added to the loss, but is not logged."""
    has_tasks: bool = False
    """A run's first line of metrics has `tasks` if the run has any, whatever its stage."""
    rows: Sequence[dict[str, Any]] = ()

    @property
    def tokens(self) -> int:
        return sum(sum(target.mask) for target in self.targets)

    @property
    def samples(self) -> list[SampleGroup]:
        return [*_weighted(self.targets), *self._replay_samples]

    @property
    def _replay_samples(self) -> list[SampleGroup]:
        weight = replay.WEIGHT * len(self.replayed) / max(1, len(self.targets))
        return [group._replace(source=1) for group in _weighted(self.replayed, weight)]

    def after(self, update: Update, state: TrainState) -> tuple[dict[str, Any], TrainState]:
        metrics = {
            "step": state.step + 1,
            "sft": True,
            "loss": update.backward.sums.loss - self._replay_loss(update),
            "kl": None,
            "grad_norm": update.grad_norm,
            "learning_rate": update.learning_rate,
            "skipped": update.skipped,
            "completion_tokens": self.tokens,
        }
        return metrics | ({"tasks": {}} if self.has_tasks else {}), state.after_update()

    def _replay_loss(self, update: Update) -> float:
        if not (groups := self._replay_samples):
            return 0.0
        assert update.backward.logprobs
        return -math.fsum(
            weight * logprob
            for group, by_sample in zip(
                groups, update.backward.logprobs[-len(groups) :], strict=True
            )
            for sample, logprobs in zip(group.samples, by_sample, strict=True)
            for weight, logprob in zip(sample.cross_entropy_weights, logprobs, strict=True)
        )


def _weighted(targets: Sequence[Target], scale: float = 1.0) -> list[SampleGroup]:
    """Weight the targets' tokens for `scale` times their mean cross-entropy.

    Targets with one prompt form a group, so that the prompt is computed once.
    """
    groups = dict[ModelInput, list[Sample]]()
    tokens = sum(sum(target.mask) for target in targets)
    for target in targets:
        zeros = (0.0,) * len(target.ids)
        weights = tuple(scale * weight / tokens for weight in target.weights)
        sample = Sample(target.ids, zeros, zeros, zeros, cross_entropy_weights=weights)
        groups.setdefault(target.prompt, []).append(sample)
    return [SampleGroup(prompt, tuple(s), is_supervised=True) for prompt, s in groups.items()]
