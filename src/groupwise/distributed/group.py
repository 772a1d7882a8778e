"""The `WorkerGroup`, through which rank 0 calls every rank and hears of any failure at once."""

import logging
import pickle
import threading
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any, TypeVar

from groupwise.distributed.links import Link, abandon, pack
from groupwise.distributed.worker import Worker
from groupwise.errors import JobFailure, UsageError
from groupwise.system.placement import Placement, partition
from groupwise.system.signals import ignore_sigterm
from groupwise.types import Progress

log = logging.getLogger(__name__)

GRACE_SECONDS = 15.0
"""Seconds that a rank has to stop its work after another has failed."""

T = TypeVar("T")


def in_item_order(shares: Sequence[Sequence[int]], results: Sequence[Sequence[T]]) -> list[T]:
    """Undo `partition`: given each rank's item indices and results, return the results by index.

    The result of an idle rank's spare has no index, and is dropped.
    """
    by_index = {
        index: result
        for share, rank_results in zip(shares, results, strict=True)
        for index, result in zip(share, rank_results, strict=False)
    }
    return [by_index[index] for index in range(sum(map(len, shares)))]


class WorkerGroup:
    worker: Worker
    """Rank 0's worker, which is set once its model has loaded."""

    def __init__(self, place: Placement, links: Sequence[Link]) -> None:
        self.place = place
        self._links = dict(enumerate(links, 1))
        self._changed = threading.Condition()
        self._busy: set[int] = set()
        self._results: dict[int, bytes] = {}
        self._progress: dict[int, tuple[int, float]] = {}
        self._failure: Exception | None = None
        self._broken: JobFailure | None = None
        """Why no further call can succeed."""
        self._watchdog: threading.Timer | None = None
        self._stopping = False
        threading.Thread(target=self._listen, daemon=True).start()

    def call(
        self,
        method: str,
        arguments: Sequence[tuple[Any, ...]] | None = None,
        progress: Progress | None = None,
        *,
        interruptible: bool = False,
    ) -> list[Any]:
        """Call `method` on each rank's worker, and return the results in rank order.

        `arguments` has a tuple for each rank. With `progress`, each worker also gets a last
        argument to report to. If any rank raises, the others are stopped at their next report, or
        at once if the call is `interruptible`, and the error is raised here.
        """
        local, *others = arguments or [()] * self.place.size
        calls = ((method, args, progress is not None, interruptible) for args in others)
        messages = [
            pack(call, leaves_host=rank >= self.place.local_size)
            for rank, call in enumerate(calls, 1)
        ]

        def report(tokens: int, fraction: float) -> None:
            self._raise_if_failed()
            self._progress[0] = tokens, fraction
            counts, fractions = zip(*self._progress.copy().values(), strict=True)
            if progress:
                progress(sum(counts), sum(fractions) / self.place.size)

        self._results, self._progress = {}, {0: (0, 0.0)}
        try:
            self._raise_if_failed()
            for (rank, link), message in zip(self._links.items(), messages, strict=True):
                self._busy.add(rank)
                link.send("call", message)
            work = getattr(self.worker, method)
            result = work(*local, report) if progress else work(*local)
            while not self._all_idle(0.2):
                report(*self._progress[0])
            self._raise_if_failed()
        except BaseException as error:
            self._stop_others(error)
            raise
        return [result, *(pickle.loads(self._results[rank]) for rank in self._links)]

    def broadcast(self, method: str, *arguments: Any) -> list[Any]:
        """Call `method` with the same arguments on every rank, and return the results."""
        return self.call(method, [arguments] * self.place.size)

    def map(
        self,
        method: str,
        items: Sequence[T],
        costs: Sequence[int],
        *more: Any,
        spare: T | None = None,
        progress: Progress | None = None,
        interruptible: bool = False,
    ) -> list[Any]:
        """Call `method(share, *more)` on each rank, and return a result for each item, in order.

        Items are shared out to balance their `costs`. A rank that would have none is given `spare`,
        whose result is dropped.
        """
        shares, idle = partition(costs, self.place.size), [] if spare is None else [spare]
        arguments = [([items[index] for index in share] or idle, *more) for share in shares]
        parts = self.call(method, arguments, progress, interruptible=interruptible)
        return in_item_order(shares, parts)

    def dismiss(self, outcome: Any) -> None:
        """End the other ranks' service after a success. Each of them returns `outcome`."""
        self._cancel_watchdog()
        self._tell_all("end", outcome)

    def abort(self, error: BaseException) -> None:
        """End the other ranks after an error on rank 0.

        If `error` is only the launcher's signal that a rank was lost, this raises that loss
        instead.
        """
        self._cancel_watchdog()
        ignore_sigterm()  # The launcher sends it once they end, and rank 0 has yet to say why.
        lost = self._broken if isinstance(error, KeyboardInterrupt) else None
        self._tell_all("failed", str(lost or error) or "It was interrupted.")
        if lost:
            raise lost from error

    def _tell_all(self, kind: str, content: Any = None) -> None:
        for link in self._links.values():
            link.send(kind, content)

    def _all_idle(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._busy, seconds)

    def _raise_if_failed(self) -> None:
        if failure := self._broken or self._failure:
            raise failure

    def _stop_others(self, error: BaseException) -> None:
        """Cancel the other ranks' work after `error`, and wait for them to stop.

        If a rank has gone, this raises that instead, since it is the cause of `error`.
        """
        self._cancel_watchdog()
        self._tell_all("cancel")
        if not (self._broken or self._all_idle(GRACE_SECONDS)):
            self._broken = JobFailure(f"The other ranks are stuck, after this on rank 0: {error!r}")
        elif self._broken:
            ignore_sigterm()  # The launcher's is on its way, and would cut the checkpoint short.
            if self._broken is not error:
                raise self._broken from error
        self._failure, self._stopping = None, False

    def _listen(self) -> None:
        ranks = {link.connection: rank for rank, link in self._links.items()}
        while ranks:
            for connection in wait(list(ranks)):
                rank = ranks[connection]  # type: ignore[index]
                kind, content = self._links[rank].receive()
                if kind == "gone":
                    del ranks[connection]  # type: ignore[arg-type]
                self._handle_message(rank, kind, content)

    def _handle_message(self, rank: int, kind: str, content: Any) -> None:
        if kind == "progress":
            self._progress[rank] = content
            return
        if kind == "warning":
            log.warning("Rank %d: %s", rank, content)
            return
        if kind == "done":
            self._results[rank] = content
        elif kind == "refused":
            self._fail(UsageError(f"Rank {rank}: {content}"))
        elif kind == "failed":
            self._fail(JobFailure(f"Rank {rank} failed:\n{content}"))
        elif kind == "gone" and not self._broken:
            cause = self._failure or f"Rank {rank} has gone: it was killed, or its host is lost."
            self._broken = JobFailure(str(cause))
            self._fail(self._broken)
        with self._changed:
            self._busy.discard(rank)
            self._changed.notify_all()

    def _fail(self, failure: Exception) -> None:
        """Record a failure, and start a watchdog that ends the job if the main thread is stuck."""
        with self._changed:
            self._failure = self._failure or failure
            if not (self._stopping or self._watchdog):
                cause = f"{failure} Run the same command with --resume to continue."
                self._watchdog = threading.Timer(GRACE_SECONDS, abandon, [cause])
                self._watchdog.daemon = True
                self._watchdog.start()

    def _cancel_watchdog(self) -> None:
        with self._changed:
            if self._watchdog:
                self._watchdog.cancel()
            self._stopping, self._watchdog = True, None
