"""Collect a running program's output, and hold it to its limits from outside."""

import os
import selectors
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from groupwise.sandbox.bootstrap import OUT_OF_MEMORY
from groupwise.sandbox.process import Process
from groupwise.sandbox.records import Limits, Outcome, Status
from groupwise.sandbox.scratch import bytes_used

_INTERVAL = 0.02

_EXITS: dict[int, Status] = {
    0: "ok",
    OUT_OF_MEMORY: "memory",
    # The kernel's own limit on CPU time: on macOS, on Linux, and as bubblewrap passes it on.
    -signal.SIGXCPU: "timeout",
    -signal.SIGKILL: "timeout",
    128 + signal.SIGKILL: "timeout",
}


def watch(process: Process, limits: Limits, scratch: Path | None) -> Outcome:
    """Return when the program has ended or broken a limit. The caller stops it."""
    stdout, stderr = bytearray(), bytearray()
    status = _follow(process, limits, scratch, stdout, stderr)
    return Outcome(status, stdout.decode(errors="replace"), stderr.decode(errors="replace"))


def _follow(
    process: Process, limits: Limits, scratch: Path | None, stdout: bytearray, stderr: bytearray
) -> Status:
    start = checked = time.monotonic()
    with selectors.PollSelector() as pipes:
        pipes.register(process.stdout, selectors.EVENT_READ, stdout)
        pipes.register(process.stderr, selectors.EVENT_READ, stderr)
        while True:
            # Asked before reading, so that all an ended program wrote is already in the pipes.
            ended = process.leader.poll()
            ready = pipes.select(_INTERVAL if ended is None and pipes.get_map() else 0)
            for pipe, _ in ready:
                room = limits.output - len(stdout) - len(stderr)
                chunk = os.read(pipe.fd, 65536)
                pipe.data.extend(chunk[:room])
                if len(chunk) > room:
                    return "output"
                if not chunk:
                    pipes.unregister(pipe.fd)

            if ended is not None:
                if not ready:
                    return "scratch" if _is_full(scratch, limits) else _EXITS.get(ended, "error")
            elif (now := time.monotonic()) - checked >= _INTERVAL:
                checked = now
                if _is_full(scratch, limits):
                    return "scratch"
                if status := _broken_limit(process, limits, now - start, stderr):
                    return status
            elif not pipes.get_map():
                with suppress(subprocess.TimeoutExpired):
                    process.leader.wait(_INTERVAL)


def _is_full(scratch: Path | None, limits: Limits) -> bool:
    return scratch is not None and 0 < limits.scratch < bytes_used(scratch)


def _broken_limit(
    process: Process, limits: Limits, elapsed: float, stderr: bytearray
) -> Status | None:
    with suppress(psutil.NoSuchProcess), process.program.oneshot():
        times = process.program.cpu_times()
        if times.user + times.system > limits.seconds:
            return "timeout"
        if process.program.memory_info().rss > limits.memory:
            return "memory"
        if process.program.num_threads() > limits.threads:
            stderr.extend(b"The program started more than %d threads.\n" % limits.threads)
            return "error"
    # If we were suspended, the program may have ended in good time since we last looked.
    return "timeout" if elapsed > limits.backstop and process.leader.poll() is None else None
