"""Runs many episodes on one thread, so that some sample while others wait for their tools.

An episode is a coroutine that awaits `until(...)`. This is not asyncio: its order of events would
depend on timing, and a user's tool could not start a loop of its own.
"""

import time
import types
from collections import deque
from collections.abc import Coroutine, Generator, Sequence
from itertools import count
from typing import Any, Protocol, TypeVar

from groupwise.backends.sampler import Request, Sampler
from groupwise.types import Progress

GRACE_SECONDS = 0.25
"""Sampling waits this long for a tool. So a quick one cannot change the batches' rounding."""
STEPS_BETWEEN_RESULTS = 8
"""Tools' results are taken several at once, since a prefill reads every weight."""
IDLE_SECONDS = 0.005


class Outside(Protocol):
    """Work that is not the sampler's: a tool's call, or what an agent does between its calls."""

    started: float

    def wait(self, seconds: float) -> bool:
        """Wait for at most `seconds`. Return whether it has ended or has passed its limit."""


Awaited = TypeVar("Awaited", bound=Request | Outside)
Playing = Coroutine[Any, None, None]


@types.coroutine
def until(
    work: Awaited, grace: float = GRACE_SECONDS
) -> Generator[tuple[Awaited, float], None, Awaited]:
    """Let the other episodes go on until this request or call is over, and then return it."""
    yield work, grace
    return work


def play_together(
    episodes: Sequence[Playing], sampler: Sampler, progress: Progress, at_once: int | None = None
) -> None:
    """Run the episodes to their ends: `at_once` at a time, or as many as the sampler caches."""
    _Driver(episodes, progress).run(sampler, at_once or sampler.episode_limit or len(episodes))


class _Driver:
    def __init__(self, episodes: Sequence[Playing], progress: Progress) -> None:
        self._episodes, self._progress = episodes, progress
        self._not_begun = deque(episodes)
        self._sampling: dict[Playing, Request] = {}
        self._calling: dict[Playing, tuple[Outside, float]] = {}
        """With the time until which sampling waits for it."""
        self._tokens = 0
        """In the turns that have ended."""

    def run(self, sampler: Sampler, at_once: int) -> None:
        try:
            with sampler.running() as step:
                for steps in count(1):
                    self._begin_episodes(at_once)
                    if self._sampling:
                        step(self._report)
                        self._take_turns()
                    is_due = 4 * len(self._calling) >= len(self._sampling)
                    if is_due or steps % STEPS_BETWEEN_RESULTS == 0:
                        self._take_results(wait_for_all=not sampler.is_continuous)
                    self._report(0, 0.0)
                    if not (self._sampling or self._calling or self._not_begun):
                        return
        finally:
            for request in self._sampling.values():
                request.cancel()
            for episode in self._episodes:
                episode.close()

    def _begin_episodes(self, limit: int) -> None:
        while self._not_begun and len(self._sampling) + len(self._calling) < limit:
            self._resume(self._not_begun.popleft())

    def _take_turns(self) -> None:
        for episode, request in list(self._sampling.items()):
            if request.done():
                self._tokens += len(self._sampling.pop(episode).ids)
                self._resume(episode)

    def _take_results(self, *, wait_for_all: bool) -> None:
        for episode in list(self._calling):
            while episode in self._calling:
                call, awaited_until = self._calling[episode]
                grace = awaited_until - time.monotonic()
                is_idle = wait_for_all or not self._sampling
                if call.wait(max(grace, IDLE_SECONDS * is_idle)):
                    del self._calling[episode]
                    self._resume(episode)
                elif wait_for_all:
                    self._report(0, 0.0)
                else:
                    break

    def _resume(self, episode: Playing) -> None:
        try:
            work, grace = episode.send(None)
        except StopIteration:
            return
        if isinstance(work, Request):
            self._sampling[episode] = work
        else:
            self._calling[episode] = work, work.started + grace

    def _report(self, tokens: int, fraction: float) -> None:
        tokens += self._tokens + sum(len(request.ids) for request in self._sampling.values())
        left = len(self._sampling) + len(self._calling) + len(self._not_begun)
        self._progress(tokens, 1 - left / max(1, len(self._episodes)))
