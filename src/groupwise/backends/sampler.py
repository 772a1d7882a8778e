"""The `Sampler`, behind which every back end stands, and the `Request` that it returns."""

import math
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import takewhile

import numpy as np
import numpy.typing as npt

from groupwise.errors import UsageError
from groupwise.types import (
    FORCED,
    EpisodeId,
    FinishReason,
    Matcher,
    ModelInput,
    ModelOutput,
    Progress,
    SamplingParams,
    TokenMask,
    no_progress,
)

OnToken = Callable[[int, float], None]
"""Given each token and its log-probability, on whichever thread has sampled it."""
Step = Callable[[Progress], None]
"""Does some of a sampler's work. A long step reports as it goes: the tokens that no request shows
yet, and the share of the remaining work that they make up."""

DRAW_BLOCK = 128
"""A token's first random number picks a block of this many by their total, and its second a token
in that block: one pass over the vocabulary, and no long running sum."""
POLL_SECONDS = 0.05


class Request(futures.Future[ModelOutput]):
    """One completion in progress, and the future of its output. It can be cancelled until then.

    Its `context` is its `input` and then the `ids` sampled so far. In an episode, the `input` is in
    turn the `prompt` and then the earlier turns.
    """

    def __init__(
        self,
        input: ModelInput,
        params: SamplingParams,
        on_token: OnToken | None = None,
        sampler: "Sampler | None" = None,
    ) -> None:
        super().__init__()
        self.input, self.params = input, params
        self._on_token, self._sampler = on_token, sampler
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.finish_reason: FinishReason | None = None
        self.mask: TokenMask | None = None
        """What the constraint allows as the next token. None if there is no constraint."""
        self._masks: list[TokenMask | None] = []
        self._matcher: Matcher | None = None

    def result(self, timeout: float | None = None) -> ModelOutput:
        """The output. With no timeout, this runs the sampler unless another thread does."""
        if self._sampler and timeout is None and not self.done():
            self._sampler.wait([self])
        return super().result(timeout)

    @cached_property
    def prompt(self) -> ModelInput:
        """The input without an episode's earlier turns. A group's requests have the same one."""
        return self.input.prefix(len(self.input) - self.params.offset)

    @property
    def context(self) -> ModelInput:
        """All that the next token follows."""
        return self.input.extended(self.ids)

    @property
    def room(self) -> int:
        """How many more tokens it may have."""
        return self.params.max_tokens - len(self.ids)

    @property
    def fraction_done(self) -> float:
        return 1.0 if self.finish_reason else len(self.ids) / self.params.max_tokens

    @property
    def just_forced(self) -> int:
        """How many tokens the constraint has forced since the last one that was sampled."""
        return len(list(takewhile(lambda mask: mask == FORCED, reversed(self._masks))))

    @property
    def has_sampled(self) -> bool:
        return len(self.ids) > self.just_forced

    @property
    def keeps_mask(self) -> bool:
        """Whether the last token left the mask as it was, as within a string or a thought."""
        return self.mask is None or self._masks[-1:] == [self.mask]

    def uniforms(self, steps: int) -> npt.NDArray[np.float32]:
        """[steps, 2] random numbers for the next tokens, whatever else is being sampled."""
        return self._uniforms.take(range(len(self.ids), len(self.ids) + steps), 0, mode="clip")

    @cached_property
    def _uniforms(self) -> npt.NDArray[np.float32]:
        params = self.params
        generator = np.random.default_rng((*params.seed, params.index))
        return generator.random((params.offset + params.max_tokens, 2), np.float32)[params.offset :]

    def begin(self) -> None:
        """Start the constraint, if there is one, and take the tokens that it forces first."""
        if constraint := self.params.constraint:
            assert constraint.start
            try:
                self._matcher = constraint.start()
                self._take_forced(self._matcher)
            except Exception as error:
                self.fail(error)

    def append(self, token: int, logprob: float, *, is_served: bool = False) -> None:
        """Take the next token, and any that the constraint then forces. A late one is dropped."""
        if self.done():
            return
        try:
            self._take(token, logprob, is_served)
            if self._matcher:
                self._take_forced(self._matcher)
        except Exception as error:  # It is this request's own, so the others go on.
            self.fail(error)

    def extend(self, ids: Sequence[int], logprobs: Sequence[float]) -> None:
        """Take a burst that was sampled under the present mask, for as long as that mask holds."""
        for token, logprob in zip(ids, logprobs, strict=True):
            self.append(token, logprob)
            if not self.keeps_mask:
                return

    def _take_forced(self, matcher: Matcher) -> None:
        while not self.done():
            if not isinstance(allowed := matcher.allowed(), int):
                self.mask = allowed
                return
            self.mask = FORCED
            self._take(allowed, 0.0)

    def _take(self, token: int, logprob: float, is_served: bool = False) -> None:
        """Add one token, and end if it is the last."""
        _check_number(logprob)
        self.ids.append(token)
        self.logprobs.append(logprob)
        if self._matcher:
            self._masks.append(self.mask)
            self._matcher.consume(token)
        if self._on_token:
            self._on_token(token, logprob)
        if (has_stopped := self.params.stop(self.ids)) or not self.room:
            self.finish_reason = "stop" if has_stopped else "length"
            ids, logprobs, masks = tuple(self.ids), tuple(self.logprobs), tuple(self._masks)
            with suppress(futures.InvalidStateError):  # Another thread has just cancelled it.
                self.set_result(ModelOutput(ids, logprobs, self.finish_reason, is_served, masks))

    def deliver(self, output: ModelOutput) -> None:
        """Take a whole output that was written elsewhere."""
        for place, (token, logprob) in enumerate(zip(output.ids, output.logprobs, strict=True)):
            if place == len(self.ids):  # Forced tokens are there already.
                self.append(token, logprob, is_served=output.is_served)

    def fail(self, error: BaseException) -> None:
        with suppress(futures.InvalidStateError):
            self.set_exception(error)


def _check_number(logprob: float) -> None:
    if math.isnan(logprob):
        raise UsageError(
            "The model's output is not a number. If it has been training, it has diverged: "
            "lower learning_rate. Otherwise its weights are damaged, or need dtype=float32."
        )


class Sampler(ABC):
    """It lives as long as its model. Any thread may submit requests, at any time.

    It has no thread of its own: the work is done by whoever waits for it. So the same calls always
    make the same batches, and a resumed run repeats an uninterrupted one to the last bit.
    """

    is_continuous = True
    """Whether a request can join others that are under way. If not, each step ends them all."""
    episode_limit: int | None = None
    """How many episodes may be under way at once, for all their turns to stay cached."""
    applies_masks = False
    """Whether it takes requests that have a constraint."""

    def __init__(self) -> None:
        self._submitted: deque[Request] = deque()
        self._lock = threading.RLock()

    def submit(
        self, input: ModelInput, params: SamplingParams, on_token: OnToken | None = None
    ) -> Request:
        """Ask for one completion. `on_token` streams it."""
        if not input.ids or params.max_tokens < 1:
            raise UsageError("A request needs an input, and room for at least one token.")
        if params.constraint and not self.applies_masks:
            raise UsageError(
                "response_format needs PyTorch to sample: MLX, JAX and vLLM servers cannot apply "
                "its mask. Use backend=pytorch, with no sampler_urls."
            )
        self._submitted.append(request := Request(input, params, on_token, self))
        return request

    def wait(
        self, requests: Sequence[Request], progress: Progress = no_progress
    ) -> list[ModelOutput]:
        """The requests' outputs. If one fails or the wait is cut short, all are cancelled."""

        def report(tokens: int, fraction: float) -> None:
            done = sum(request.fraction_done for request in requests) / len(requests)
            progress(tokens + sum(len(r.ids) for r in requests), done + (1 - done) * fraction)

        try:
            while unfinished := _unfinished(requests):
                if not self._lock.acquire(blocking=False):  # Another thread runs the sampler.
                    futures.wait(unfinished, POLL_SECONDS, futures.FIRST_EXCEPTION)
                    continue
                try:
                    with self.running() as step:
                        while unfinished := _unfinished(unfinished):
                            step(report)
                            report(0, 0.0)
                finally:
                    self._lock.release()
            if requests:
                report(0, 0.0)
            return [request.result() for request in requests]
        finally:
            for request in requests:
                request.cancel()

    @contextmanager
    def running(self) -> Iterator[Step]:
        """Take the model for a while, and give the function that advances all requests."""
        with self._lock, self._session():
            yield lambda progress: self._step(self._arrivals(), progress)

    def flush(self) -> None:  # noqa: B027
        """Let a server start on what has been submitted, before anything waits for it."""

    def end_episode(self, episode: EpisodeId) -> None:  # noqa: B027
        """Say that an episode has no further turn, so that the cache need not keep it."""

    def release(self) -> None:  # noqa: B027
        """Empty the cache, and give its memory back."""

    def close(self) -> None:  # noqa: B027
        """Give back whatever it holds outside this process."""

    def _session(self) -> AbstractContextManager[object]:
        """What has to surround a run of steps."""
        return nullcontext()

    @abstractmethod
    def _step(self, arrivals: list[Request], progress: Progress) -> None:
        """Take on the requests that were submitted since the last step, and do some work."""

    def _arrivals(self) -> list[Request]:
        taken = [self._submitted.popleft() for _ in range(len(self._submitted))]
        for request in taken:
            request.begin()
        return [request for request in taken if not request.done()]


class BatchSampler(Sampler):
    """For a back end that can only write a closed batch. Each step writes all that is waiting."""

    is_continuous = False

    @abstractmethod
    def _write(self, requests: Sequence[Request], progress: Progress) -> None:
        """Append tokens to the requests until all are done."""

    def _step(self, arrivals: list[Request], progress: Progress) -> None:
        try:
            if arrivals:
                self._write(arrivals, progress)
        except BaseException as error:
            for request in arrivals:
                request.fail(error)
            raise


def groups_of(requests: Sequence[Request]) -> list[list[Request]]:
    """The requests that have one seed and have read the same, in the order of their first."""
    groups: dict[object, list[Request]] = {}
    for request in requests:
        groups.setdefault((request.params.seed, request.context), []).append(request)
    return list(groups.values())


def _unfinished(requests: Sequence[Request]) -> list[Request]:
    """Those still in progress. Raises what any other has ended in, if that is no output."""
    unfinished = []
    for request in requests:
        if not request.done():
            unfinished.append(request)
        elif not request.finish_reason:
            request.result()
    return unfinished
