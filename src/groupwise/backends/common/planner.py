"""Choose how wide to sample and how much to learn at once, so that a step fits in memory.

Each phase lists its plans from the fastest to the leanest, and takes the first that fits. No plan
changes the mathematics.

A run first says which shapes it has, and is told its peak. The planner then keeps to that figure:
it prefers plans within it, and has the allocator give back freed memory before that would pass it.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from groupwise.backends.common.block_manager import PAGE, pages_for
from groupwise.backends.common.memory_model import FLOAT32, MemoryModel
from groupwise.config import MemoryOptions
from groupwise.errors import UsageError
from groupwise.types import Shape

log = logging.getLogger(__name__)

MAX_HEAD_COLUMNS = 8192
IDLE_CACHE_SHARE = 0.05
"""Of the limit. A judge or a reward model runs between two batches, and no plan counts it."""
IMAGE_CACHE_BYTES = 128 * 10**6
"""Of images' features, for evaluations and later epochs. A step's own are kept in any case."""
RESULT_TOKENS = 512
"""Of tools' results, in one prefill."""
REUSED_PREFIX_TOKENS = 256
"""A shorter prefix costs the learner less in a pass with the prompts than in one of its own."""
RUNTIME_BYTES = 40 * 10**6
"""Of main memory, for code that is first used after the plan: backward kernels, the report."""
BYTES_PER_COMPLETION, BYTES_PER_TOKEN = 8192, 256
"""Python's objects for a completion: its request, its ids and log-probabilities, and its weights
or the baseline that it is compared with."""


@dataclass(frozen=True)
class DeviceLimits:
    """The sizes past which a device gets no faster."""

    decode_width: int
    micro_batch_tokens: int
    head_chunk: int
    """Logits that exist at once."""


class Memory(Protocol):
    """A device's memory, in bytes."""

    @property
    def is_host(self) -> bool:
        """Whether it is the process's main memory, which also holds Python's objects."""

    def held(self) -> int: ...

    def free(self) -> int: ...

    def peak(self) -> int: ...

    def release(self) -> None:
        """Give back what the allocator holds but does not use."""

    def ran_out(self, error: Exception) -> bool: ...


@dataclass(frozen=True)
class SamplingPlan:
    width: int
    """Rows that decode together."""
    pages: int
    """Of the KV cache."""
    longest: int
    """Tokens in one row, with its prompt."""
    prefill_tokens: int
    merged: bool = False
    prompt_pages: int = 0
    """How many pages of prompts stay cached while nothing uses them."""
    episodes: int = 0
    """How many episodes stay cached between their turns."""
    states: int = 0
    """How many of a hybrid's recurrent states stay cached."""
    memory: int = 0
    burst: int = 0
    """The part of `memory` that can be allocated between two calls to `Planner.watch`."""
    reuses_prefix: bool = False
    """Whether the prefix is computed with its graph, so that the learner need not repeat it."""

    def __str__(self) -> str:
        return f"sampling {self.width} rows at a time" + " on merged weights" * self.merged


@dataclass(frozen=True)
class LearningPlan:
    micro_batch_tokens: int
    head_chunk: int
    checkpointing: bool
    memory: int = 0
    burst: int = 0
    """The part of `memory` that can be allocated between two calls to `Planner.watch`."""

    def __str__(self) -> str:
        return (
            f"learning {self.micro_batch_tokens} tokens at a time with the head in chunks of "
            f"{self.head_chunk * FLOAT32 / 1e6:.0f} MB, "
            f"{'with' if self.checkpointing else 'no'} activation checkpointing"
        )


Plan = TypeVar("Plan", SamplingPlan, LearningPlan)
Result = TypeVar("Result")


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def warn_of_retry(plan: SamplingPlan | LearningPlan) -> None:
    log.warning("Memory ran out. Trying the step again, %s.", plan)


def usable(memory: Memory) -> int:
    """A tenth of what is free is left to other programs, and to the prediction's error."""
    return memory.held() + int(0.9 * memory.free())


class Planner:
    def __init__(
        self,
        memory_model: MemoryModel,
        limits: DeviceLimits,
        limit: int,
        options: MemoryOptions,
        memory: Memory,
    ) -> None:
        self.memory_model, self.limit = memory_model, limit
        self._limits, self._options = limits, options
        self._memory = memory
        self.episode_limit = 2 * limits.decode_width
        """As many as the widest plan keeps cached: half decode while half wait for tools."""
        self._steps: tuple[tuple[Shape, bool], ...] = ()
        """The shapes that `describe` has been given, and whether each is sampled here."""
        self._evaluations: tuple[Shape, ...] = ()
        self._overhead = 0
        """The main memory that those take beside tensors. It is counted as resident."""
        self._promised: float = math.inf
        """The most that a phase may take beside what is resident, for the printed peak to hold."""
        self._burst = 0
        self.teacher: Planner | None = None
        """The planner of a second model in the same memory, which scores each step's tokens."""

    @property
    def resident(self) -> int:
        has_images = any(shape.image_tokens for shape in self._shapes)
        return self.memory_model.resident + self._overhead + self.image_cache * has_images

    @property
    def image_cache(self) -> int:
        """The bytes of images' features to keep, which hold all those of the largest step."""
        tokens = max((shape.prompts * shape.image_tokens for shape, _ in self._steps), default=0)
        usual = min(IMAGE_CACHE_BYTES, int(IDLE_CACHE_SHARE * self.limit))
        return max(usual, tokens * self.memory_model.images.features_per_token)

    @property
    def _shapes(self) -> list[Shape]:
        return [*(shape for shape, _ in self._steps), *self._evaluations]

    def sampling(self, shape: Shape, to_learn: bool = False) -> SamplingPlan:
        cost = self.memory_model
        plan = self._first_that_fits(list(self._sampling_plans(shape)), shape)
        reuses_prefix = to_learn and cost.shares_prompts and not cost.rows_copy_prompts
        if not reuses_prefix or shape.shared_length < REUSED_PREFIX_TOKENS:
            return plan
        graph = cost.with_slack(shape.shared_length * cost.trained_blocks * cost.block_per_token)
        longer = replace(plan, reuses_prefix=True, memory=plan.memory + graph)
        usable = any(self.fits(p) and not p.checkpointing for p in self._learning_plans(shape))
        return longer if usable and self.fits(longer) else plan

    def learning(self, shape: Shape) -> LearningPlan:
        plans = list(self._learning_plans(shape))
        return next(filter(self.fits, plans), None) or self._first_that_fits(plans, shape)

    def describe(self, training: Shape, evaluation: Shape | None, samples: bool) -> str:
        """See `MemoryPlanner`."""
        self._steps += ((training, samples),)
        self._evaluations += (evaluation,) if evaluation else ()
        self._count_resident()
        self._promised = math.inf
        self._share_with_teacher()
        self._promised = self._most_needed()
        self._share_with_teacher()
        phases = [self.sampling(training, to_learn=True)] if samples else []
        step = "; ".join(map(str, [*phases, self.learning(training)]))
        loading = self._memory.peak() if self._memory.is_host else 0
        peak = math.ceil(max(self._ceiling(), loading) / 1e7) * 1e7
        return f"up to {gigabytes(min(peak, self.limit))} of {gigabytes(self.limit)}; {step}"

    def peak_memory(self) -> int:
        return self._memory.peak()

    def _count_resident(self) -> None:
        """Add what the process has taken since the model was loaded, such as its data."""
        if not self._memory.is_host:
            return
        self._memory.release()
        cost = self.memory_model
        grown = max(0, self._memory.held() + cost.unallocated - cost.resident)
        sampled = {shape for shape, samples in self._steps if samples} | {*self._evaluations}
        # Every set's replies stay, to be compared. A step's go when it ends.
        records = sum(map(_record_bytes, self._evaluations))
        records += max(_record_bytes(shape) for shape, _ in self._steps)
        self._overhead = grown + RUNTIME_BYTES + records + cost.compiled(sampled)

    def _share_with_teacher(self) -> None:
        """It was loaded first, so it has not counted the policy. It keeps no activations."""
        if teacher := self.teacher:
            cost = replace(teacher.memory_model, resident=self.resident, trained_blocks=0)
            teacher.memory_model, teacher.limit, teacher._promised = (
                cost,
                self.limit,
                self._promised,
            )

    def _most_needed(self) -> float:
        """Return the most that any step or evaluation takes. Raise if one cannot fit.

        If the largest has to give up speed, a smaller one will be faster and may take more. Then
        only the limit bounds it.
        """
        needs: list[float] = []
        for shape, samples in self._steps:
            cache = 0
            if samples:
                needs.append(self._sampling_need(shape, to_learn=True))
                # The cache is mapped beside the heap, which keeps what learning freed. Returning
                # that at every step would cost more time than this costs memory.
                slots = self.sampling(shape).pages * PAGE * self._memory.is_host
                cache = slots * self.memory_model.cache_per_token
            needs += [p._learning_need(shape) + cache for p in (self, self.teacher) if p]
        return max([*needs, *map(self._sampling_need, self._evaluations)])

    def _learning_need(self, shape: Shape) -> float:
        plan = self.learning(shape)
        return plan.memory if plan == next(self._learning_plans(shape)) else math.inf

    def _sampling_need(self, shape: Shape, to_learn: bool = False) -> float:
        is_fastest = self.sampling(shape) == next(self._sampling_plans(shape))
        return self.sampling(shape, to_learn).memory if is_fastest else math.inf

    def _ceiling(self) -> float:
        return min(self.limit, self.resident + self._promised)

    def attempt(
        self, choose: Callable[[Shape], Plan], shape: Shape, work: Callable[[Plan], Result]
    ) -> Result:
        """Do `work`, and if memory runs out, lower the limit for good and do it again."""
        plan = choose(shape)
        while True:
            self.make_room(plan)
            try:
                return work(plan)
            except Exception as error:
                if not self.ran_out(error):
                    raise
            # Out here the traceback is gone, and with it the failed attempt's tensors.
            self.lower_limit(plan)
            warn_of_retry(plan := choose(shape))

    def make_room(self, plan: SamplingPlan | LearningPlan, extra_pages: int = 0) -> None:
        """Begin a phase. What the last one freed may not suit it, but releasing that takes time."""
        cost, self._burst = self.memory_model, plan.burst
        is_merged = isinstance(plan, SamplingPlan) and plan.merged
        self.watch(cost.sampling_copy * is_merged + extra_pages * PAGE * cost.cache_per_token)
        if not self._memory.is_host and self._memory.held() + plan.memory > self.limit:
            self._memory.release()

    def watch(self, extra: int = 0) -> None:
        """Return freed main memory to the system, if the next allocations might pass the peak.

        Those are the phase's burst, and `extra` bytes. How much freed memory malloc keeps depends
        on the order of all allocations so far. That cannot be predicted, so it is capped. A GPU's
        allocator does the same by itself when it is full.
        """
        if self._memory.is_host and not self._has_room(self._burst + extra):
            self._memory.release()

    def _has_room(self, size: int) -> bool:
        return self._memory.held() + size <= self._ceiling()

    def ran_out(self, error: BaseException) -> bool:
        return isinstance(error, Exception) and self._memory.ran_out(error)

    def lower_limit(self, failed: SamplingPlan | LearningPlan) -> None:
        self.limit = self.resident + int(failed.memory * 0.75)

    def fits(self, plan: SamplingPlan | LearningPlan, extra_pages: int = 0) -> bool:
        """Whether it is within the limit, and within any peak that has been printed."""
        extra = extra_pages * PAGE * self.memory_model.cache_per_token
        return plan.memory + extra <= min(self._promised, self.limit - self.resident)

    def may_hold(self, pages: int) -> bool:
        """Whether a KV cache is small enough to stay while it is idle."""
        return pages * PAGE * self.memory_model.cache_per_token <= IDLE_CACHE_SHARE * self.limit

    def _first_that_fits(self, plans: list[Plan], shape: Shape) -> Plan:
        for plan in plans:
            if self.resident + plan.memory <= self.limit:
                return plan
        least = self.resident + min(plan.memory for plan in plans)
        remedies = ["raise memory_limit", "lower max_completion_length or max_prompt_length"]
        if shape.image_tokens:
            remedies.append("lower max_image_size")
        if sum(map(_record_bytes, self._evaluations)) > least - self.limit:
            remedies.append("lower eval_samples, eval_size or eval_max_completion_length")
        if self._options.micro_batch_tokens or self._options.gradient_checkpointing is False:
            remedies.append("leave micro_batch_tokens and gradient_checkpointing unset")
        raise UsageError(
            f"Prompts of {shape.prompt_length} tokens with completions of "
            f"{shape.completion_length} need at least {gigabytes(least)}, of which the model, its "
            f"optimiser and the data hold {gigabytes(self.resident)}, but the limit is "
            f"{gigabytes(self.limit)}. To fit, {', '.join(remedies)}, or use a smaller model."
        )

    def _sampling_plans(self, shape: Shape) -> Iterator[SamplingPlan]:
        rows = min(shape.prompts * shape.group_size, self._limits.decode_width)
        for plan in (self._sampling_plan(shape, width) for width in _halvings(rows)):
            if copy := self.memory_model.sampling_copy:
                yield replace(plan, merged=True, memory=plan.memory + copy)
            yield plan

    def _sampling_plan(self, shape: Shape, width: int) -> SamplingPlan:
        cost, shared = self.memory_model, shape.shared_length
        rest, longest = shape.prompt_length - shared, shape.prompt_length + shape.completion_length
        # Twice the groups that fill the rows: the others hold stragglers.
        prompts = min(shape.prompts, 2 * math.ceil(width / shape.group_size))
        prompts = prompts if shape.has_turns else min(prompts, width)
        episodes = prompts * shape.group_size * shape.has_turns
        prefill = max(rest, min(shared + prompts * rest, self._limits.micro_batch_tokens))
        in_flight = max(prefill, shared)
        if shape.has_turns:
            prefill = max(prefill, RESULT_TOKENS)
            in_flight = max(in_flight, prefill, shape.completion_length)

        prompt_pages = pages_for(shared) + prompts * pages_for(rest)
        # A page more for each episode, which may part from another in the middle of one.
        pages = prompt_pages + episodes * (pages_for(shape.completion_length) + 1)
        least = pages_for(longest) + 1  # For a request that is taken up again with its tokens.
        if not cost.shares_prompts:
            cached, in_flight = width * longest, width * shape.prompt_length
        elif cost.rows_copy_prompts:
            pages = max(pages, least)
            cached = width * longest + max(pages * PAGE, prompts * shape.prompt_length)
            in_flight = max(shape.prompt_length, in_flight * shape.has_turns)
        else:
            pages = max(pages + width * pages_for(shape.completion_length), least)
            cached = pages * PAGE + max(prefill, shared)
        states = 2 * prompts + 1 + episodes  # At each prompt's end, and where prompts part.
        memory = cost.sampling(
            shape, width, cached, in_flight, width + states + max(prompts, episodes)
        )
        return SamplingPlan(
            width, pages, longest, prefill, False, prompt_pages, episodes, states, *memory
        )

    def _learning_plans(self, shape: Shape) -> Iterator[LearningPlan]:
        chosen, tokens = self._options.gradient_checkpointing, self._options.micro_batch_tokens
        sizes = [tokens] if tokens else _halvings(self._limits.micro_batch_tokens, least=64)
        for checkpointing in (False, True) if chosen is None else (chosen,):
            for size in sizes:
                chunk = min(self._limits.head_chunk, size * MAX_HEAD_COLUMNS)
                memory = self.memory_model.learning(shape, size, chunk, checkpointing)
                yield LearningPlan(size, chunk, checkpointing, *memory)


def _record_bytes(shape: Shape) -> int:
    completion = BYTES_PER_COMPLETION + shape.completion_length * BYTES_PER_TOKEN
    # A prompt's token has an id alone, and no log-probability or weights.
    prompt = shape.prompt_length * BYTES_PER_TOKEN // 4
    return shape.prompts * (prompt + shape.group_size * completion)


def _halvings(start: int, least: int = 1) -> list[int]:
    sizes = [start]
    while sizes[-1] > least:
        sizes.append(math.ceil(sizes[-1] / 2))
    return sizes
