"""The `Agent`: a server on loopback, and the worker processes whose calls it answers."""

import logging
import os
import queue
import secrets
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

import psutil

from groupwise.agent.host import Outcome, Report, describe_status, families
from groupwise.agent.program import agent_environment, program_of, withheld_variables
from groupwise.config import EpisodeOptions
from groupwise.config.keys import key_variables
from groupwise.data.store import batched
from groupwise.errors import JobFailure, UsageError
from groupwise.rollout.episodes.driver import GRACE_SECONDS, until
from groupwise.serve import require_extra
from groupwise.serve.responder import Responder
from groupwise.system.signals import signals_held

log = logging.getLogger(__name__)

IMPORT_SECONDS = 300.0
COLD_GRACE_SECONDS = 5.0
"""A worker's first episode is slow. Sampling waits for it, so that a resumed run, whose workers are
new, makes the same batches."""
_START_HOST = (
    "import sys; sys.path[:] = sys.argv[2:]; from groupwise.agent import host; "
    "host.main(host.Connection(int(sys.argv[1])))"
)


class _NextEvent:
    """The next item of a queue, as the episodes' driver waits for it."""

    def __init__(self, events: "queue.SimpleQueue[Any]", limit: float | None) -> None:
        self._events, self.started = events, time.monotonic()
        self._deadline = self.started + (limit or threading.TIMEOUT_MAX / 2)
        self.event: Any = None
        """It stays None if the limit passes first."""

    def wait(self, seconds: float) -> bool:
        left = max(0.0, self._deadline - time.monotonic())
        with suppress(queue.Empty):
            self.event = self._events.get(timeout=min(left, seconds))
        return self.event is not None or left <= seconds


class WorkerProcess:
    """It plays one episode at a time, and its key says whose a call is."""

    def __init__(self, pid: int, key: str, channel: Connection, modules: list[str]) -> None:
        self.pid, self.key, self._channel = pid, key, channel
        self.events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        """Its `Outcome`s, an `EOFError` once it has died, and whatever its responder adds."""
        self.family: set[int] = set()
        """The processes that importing the agent started."""
        self._episodes = 0
        threading.Thread(target=self._read, args=[modules], daemon=True).start()

    def play(self, row: Mapping[str, Any], seed: int) -> None:
        self._episodes += 1
        with suppress(OSError):  # If it has died, its events say so.
            self._channel.send((row, seed))

    async def next_event(self, limit: float | None) -> Any:
        """Return the next of its `events`, or None if that takes over `limit` seconds."""
        grace = GRACE_SECONDS if self._episodes > 1 else COLD_GRACE_SECONDS
        return (await until(_NextEvent(self.events, limit), grace)).event

    def _read(self, modules: list[str]) -> None:
        with suppress(EOFError, OSError), self._channel:
            while True:
                report: Report = self._channel.recv()
                modules += report.modules
                self.events.put(report.outcome)
        self.events.put(EOFError())


class Agent:
    """The user's program, ready to play. Workers start when they are first needed, and stay."""

    def __init__(self, options: EpisodeOptions) -> None:
        require_extra("agent")
        from groupwise.serve.server import Server  # It needs that extra.

        withheld = withheld_variables(key_variables(options))
        program = program_of(options.agent, withheld)
        self.most_workers = options.agent_processes
        self._responders: dict[str | None, Responder] = {}
        self._idle: list[WorkerProcess] = []
        self._modules: list[str] = []
        """What workers have imported, and the host is to import before it forks the next."""
        self.needed_columns: list[str] = []
        self.has_called = False
        self._warned: set[str] = set()
        stack = ExitStack()
        self.close: Callable[[], Any] = weakref.finalize(self, stack.close)
        url = stack.enter_context(Server(self._responders.get, name="agent")).url
        self._control, theirs = Pipe()
        with theirs:
            self._host = subprocess.Popen(
                [sys.executable, "-c", _START_HOST, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=agent_environment(url, withheld),
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the trainer, which then stops the rest.
            )
        for undo in (self._control.close, self._host.wait, self._host.terminate):  # Last first.
            stack.callback(undo)
        try:
            self._control.send(program)
            self.start_workers(1)
        except BaseException:
            self.close()
            raise

    def warn_once(self, message: str, detail: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, detail)

    def start_workers(self, count: int) -> None:
        """See that this many are idle. As many import the agent at once as there are cores."""
        missing = range(min(count, self.most_workers) - len(self._idle))
        for wave in batched(missing, os.cpu_count() or 1):
            workers = [self._fork() for _ in wave]
            for worker in workers:
                self._await_import(worker)
            started = families(worker.pid for worker in workers)
            for worker in workers:
                worker.family = started[worker.pid]
            self._idle += workers

    def take(self) -> WorkerProcess:
        self.start_workers(1)
        return self._idle.pop()

    def route(self, worker: WorkerProcess, responder: Responder) -> None:
        """Have `responder` answer the worker's calls, until it is given back or stopped."""
        self._responders[worker.key] = responder

    def give_back(self, worker: WorkerProcess) -> None:
        del self._responders[worker.key]
        self._idle.append(worker)

    def stop(self, worker: WorkerProcess) -> str:
        """Kill a worker and all that it has started. Return how it ended, in words."""
        self._responders.pop(worker.key, None)
        return describe_status(self._ask_host(("stop", worker.pid)))

    def stop_leaks(self) -> None:
        """Stop the idle workers whose episodes have left processes behind, and those processes."""
        started = families(worker.pid for worker in self._idle)
        for worker in [w for w in self._idle if started[w.pid] - w.family]:
            self._idle.remove(worker)
            self.stop(worker)

    def worker_memory(self) -> int:
        """Return the bytes that the newest idle worker shares with no other process."""
        with suppress(psutil.Error, IndexError):
            return int(psutil.Process(self._idle[-1].pid).memory_full_info().uss)
        return 0

    def _fork(self) -> WorkerProcess:
        key, (ours, theirs) = f"groupwise-{secrets.token_hex(16)}", Pipe()
        modules = [self._modules.pop(0) for _ in range(len(self._modules))]
        with theirs:
            pid = self._ask_host(("fork", key, modules), theirs)
        return WorkerProcess(pid, key, ours, self._modules)

    def _await_import(self, worker: WorkerProcess) -> None:
        (ready := _NextEvent(worker.events, IMPORT_SECONDS)).wait(IMPORT_SECONDS)
        if isinstance(outcome := ready.event, Outcome) and not outcome.error:
            self.needed_columns = outcome.result
            return
        status = self.stop(worker)
        if isinstance(outcome, Outcome):
            is_call = "Error code: 401" in (outcome.error or "")
            guard = ' Put any call that it makes at import under `if __name__ == "__main__":`.'
            raise UsageError(f"The agent cannot be loaded. {outcome.error}{guard * is_call}")
        fault = f"ended with {status}" if outcome else f"took over {IMPORT_SECONDS:g} seconds"
        raise UsageError(f"Importing the agent {fault}. Check that it imports by itself.")

    def _ask_host(self, request: tuple[Any, ...], channel: Connection | None = None) -> int:
        try:
            # An answer that an interrupt left unread would be taken for the next request's.
            with signals_held():
                self._control.send(request)
                if channel:
                    send_handle(self._control, channel.fileno(), self._host.pid)
                return int(self._control.recv())
        except (EOFError, OSError):
            status = describe_status(self._host.wait())
            raise JobFailure(f"The process that starts the agent ended with {status}.") from None
