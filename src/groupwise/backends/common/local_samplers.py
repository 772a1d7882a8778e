"""The samplers of a model in this process. They plan its memory, and retry if that runs out."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Protocol

from groupwise.backends.common.packing import shape_of
from groupwise.backends.common.planner import Planner, SamplingPlan, warn_of_retry
from groupwise.backends.common.scheduler import Runner, Scheduler
from groupwise.backends.sampler import BatchSampler, Request, Sampler
from groupwise.errors import UsageError
from groupwise.types import EpisodeId, Progress, Shape

SamplingMode = Callable[[], AbstractContextManager[None]]
"""Makes the model ready to generate for a while."""


class PagedSampler(Sampler):
    """Continuous batching over a KV cache that lasts from one call to the next."""

    def __init__(self, runner: Runner, planner: Planner, mode: SamplingMode) -> None:
        super().__init__()
        self.scheduler, self._planner, self._mode = Scheduler(runner), planner, mode
        self._planned = ExitStack()
        """Keeps the scheduler running under the current plan."""
        self._shape: Shape | None = None
        """What the current plan is for. None until there is one."""
        self.episode_limit = planner.episode_limit

    def end_episode(self, episode: EpisodeId) -> None:
        with self._lock:
            self.scheduler.end_episode(episode)

    def release(self) -> None:
        with self._lock:
            self._planned.close()
            self.scheduler.clear()
            self._shape = None

    @contextmanager
    def _session(self) -> Iterator[None]:
        with self._mode(), self._planned:
            try:
                yield
            finally:
                shape, self._shape = self._shape, None
        is_over = not (self.scheduler.requests or (shape and shape.has_turns))
        if is_over and not self._planner.may_hold(self.scheduler.blocks.capacity):
            self.release()

    def _step(self, arrivals: list[Request], progress: Progress) -> None:
        self.scheduler.add(arrivals)
        if not self._shape and not self.scheduler.requests:
            return
        has_new_plan = not self._shape or not self._still_serves(self._shape, arrivals)
        if has_new_plan and not self._choose_plan():
            return
        while True:
            try:
                if has_new_plan:
                    self._adopt_plan()
                self._planner.watch()
                self.scheduler.step()
                return
            except BaseException as error:
                self.release()  # A step that was cut short leaves pages that nothing has written.
                if not (self._planner.ran_out(error) and self.scheduler.requests):
                    raise
            # Out here the traceback is gone, and with it the failed step's tensors.
            self._planner.lower_limit(self._plan)
            if not self._choose_plan():
                return
            warn_of_retry(self._plan)
            has_new_plan = True

    def _still_serves(self, shape: Shape, arrivals: Sequence[Request]) -> bool:
        """Whether the plan for that shape has room for the requests that have just come."""
        if arrivals and len(self.scheduler.requests) > shape.prompts * shape.group_size:
            return False
        return all(
            len(request.prompt) <= shape.prompt_length
            and request.params.offset + request.params.max_tokens <= shape.completion_length
            and (shape.has_turns or not _is_episode(request))
            for request in arrivals
        )

    def _choose_plan(self) -> bool:
        """Plan for the requests that can fit. Return whether there are any."""
        return _plan_or_fail(self.scheduler.requests, self._plan_for)

    def _plan_for(self, requests: Sequence[Request]) -> None:
        shape = _shape_of(requests, by_prompt=True)
        shape = replace(shape, has_turns=any(map(_is_episode, requests)))
        if self._shape:  # Requests are trickling in. Each new plan copies the cache, so make few.
            shape = replace(shape, prompts=max(2 * shape.prompts, self._shape.prompts))
        have_begun = any(r.has_sampled or r.params.is_later_turn for r in requests)
        to_learn = not have_begun and all(request.params.to_learn for request in requests)
        self._plan, self._shape = self._planner.sampling(shape, to_learn), shape

    def _adopt_plan(self) -> None:
        plan, held = self._plan, self.scheduler.blocks.capacity
        self._planned.close()
        # A cache that grows is there twice while it is copied. A larger one stays as it is.
        beside_the_plan = held if plan.pages > held else held - plan.pages
        if not self._planner.fits(plan, extra_pages=beside_the_plan):
            self.scheduler.clear()
        self._planner.make_room(plan, extra_pages=held if plan.pages > held else 0)
        self._planned.enter_context(self.scheduler.running(plan))


class Generator(Protocol):
    def generate(self, requests: Sequence[Request], plan: SamplingPlan, progress: Progress) -> None:
        """Append tokens to the requests until all are done."""


class GeneratorSampler(BatchSampler):
    """For a model whose cache is its framework's own, and lasts only as long as a batch."""

    def __init__(self, generator: Generator, planner: Planner, mode: SamplingMode) -> None:
        super().__init__()
        self.generator, self._planner, self._mode = generator, planner, mode

    def _write(self, requests: Sequence[Request], progress: Progress) -> None:
        def generate(plan: SamplingPlan) -> None:
            with self._mode():  # A second attempt goes on from the tokens that the first wrote.
                self.generator.generate([r for r in requests if not r.done()], plan, progress)

        _plan_or_fail(requests, lambda r: self._planner.sampling(_shape_of(r, by_prompt=False)))
        if fitting := [request for request in requests if not request.done()]:
            shape = _shape_of(fitting, by_prompt=False)
            self._planner.attempt(self._planner.sampling, shape, generate)


def _plan_or_fail(requests: Sequence[Request], plan: Callable[[Sequence[Request]], object]) -> bool:
    """Call `plan`, and fail the longest requests until it finds room for the rest.

    The error belongs to those requests, and not to the thread that happens to run the sampler.
    Returns whether any request is left.
    """
    while requests := [request for request in requests if not request.done()]:
        try:
            plan(requests)
        except UsageError as error:
            sizes = [(not r.ids, len(r.input) + r.params.max_tokens) for r in requests]
            largest = max(sizes)  # One that has begun goes last.
            for request, size in zip(requests, sizes, strict=True):
                if size == largest:
                    request.fail(error)
        else:
            return True
    return False


def _shape_of(requests: Sequence[Request], *, by_prompt: bool) -> Shape:
    """`by_prompt` counts an episode's earlier turns with its completion, and not its input."""
    groups = Counter((r.prompt if by_prompt else r.input, r.params.seed) for r in requests)
    longest = max(r.params.max_tokens + r.params.offset * by_prompt for r in requests)
    return shape_of([prompt.keys for prompt, _ in groups], max(groups.values()), longest)


def _is_episode(request: Request) -> bool:
    return request.params.may_continue or request.params.is_later_turn
