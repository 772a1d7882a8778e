"""The process that forks an agent's workers, and the code that those workers run.

A client that is made at import holds its key, so each worker has to import the agent for itself.
The host imports the agent's SDKs first, and the workers then share that time and memory. When the
trainer goes, however it goes, the host stops them all.
"""

import asyncio
import importlib
import inspect
import os
import pickle
import random
import select
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NamedTuple

import psutil
from pydantic_core import to_json, to_jsonable_python

from groupwise.errors import UsageError, describe_error
from groupwise.system.user_code import load_function

KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
MOST_RESULT_BYTES = 2**20
STDERR_BYTES = 400
"""How much of the end of a failed command's standard error is quoted."""
_SHARED = ("openai", "anthropic", "agents", "pydantic", "langchain", "langgraph", "http", "anyio")
"""How the names of the packages start that are known to read no key until a client is made."""

Program = str | bytes | list[str]
"""A function as file.py:name, a pickled function, or a command's words."""


class Outcome(NamedTuple):
    """How an episode's program ended. The result is plain JSON data."""

    result: Any = None
    error: str | None = None
    is_external: bool = False
    """Whether the error is one that no reply could have caused, such as a lost connection."""
    is_still_working: bool = False
    """Whether it has left a thread at work, whose calls would pass for the next episode's."""


class Report(NamedTuple):
    """What a worker sends once it has imported the agent, and then after each episode."""

    outcome: Outcome
    modules: Sequence[str] = ()
    """The modules of SDKs that it has imported since its last report."""


def main(control: Connection) -> None:
    """Fork and stop workers as the trainer asks, until it closes the connection."""
    program, workers = control.recv(), set[int]()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        while True:
            match control.recv():
                case "fork", key, modules:
                    for name in modules:
                        with suppress(ImportError):  # Some are made by others, and have no file.
                            importlib.import_module(name)
                    channel = Connection(recv_handle(control))
                    if not (pid := os.fork()):
                        control.close()
                        _become_worker(program, key, channel)
                    channel.close()
                    workers.add(pid)
                    control.send(pid)
                case "stop", pid:
                    workers.remove(pid)
                    control.send(_stop([pid])[0])
    except (EOFError, ConnectionError):
        pass
    finally:
        _stop(list(workers))


def families(workers: Iterable[int]) -> dict[int, set[int]]:
    """Return the processes that each worker has started: all in its session, and below those."""
    owners = {pid: pid for pid in workers}
    found: dict[int, set[int]] = {pid: set() for pid in owners}
    processes = psutil.process_iter(["ppid", "create_time"], ad_value=0)
    for process in sorted(processes, key=lambda process: process.info["create_time"]):
        with suppress(OSError):
            owner = owners.get(process.info["ppid"]) or owners.get(os.getsid(process.pid))
            if owner and process.pid not in found:
                owners[process.pid] = owner
                found[owner].add(process.pid)
    return found


def _stop(workers: Sequence[int]) -> list[int]:
    """Kill the workers with all that they started, and return their exit statuses."""
    for worker, family in families(workers).items():
        for pid in (worker, -worker, *family):  # Its group may have grown since it was listed.
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in workers]


def _become_worker(program: Program, key: str, channel: Connection) -> None:
    try:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.set_inheritable(channel.fileno(), False)
        os.environ.update(dict.fromkeys(KEY_VARIABLES, key))
        _work(program, channel)
    finally:
        os._exit(0)


def _work(program: Program, channel: Connection) -> None:
    """Import the agent, report the columns that it needs, and then play one row at a time."""
    known = set(sys.modules)

    def report(outcome: Outcome) -> None:
        new = [name for name in list(sys.modules) if name not in known]
        known.update(new)
        channel.send(Report(outcome, list(filter(_is_shared, new))))

    try:
        play, needed = _load(program)
    except (Exception, SystemExit) as error:
        fault = str(error) if isinstance(error, UsageError) else describe_error(error)
        return report(Outcome(error=fault))
    report(Outcome(needed))
    from_import = set(sys._current_frames())
    while True:
        row, seed = channel.recv()
        random.seed(seed)  # So that a group's episodes draw one problem, as environments do.
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed)
        try:
            outcome = play(row, seed)
        except BaseException as error:
            outcome = Outcome(error=describe_error(error)[:2000], is_external=_is_external(error))
        report(outcome._replace(is_still_working=_has_busy_thread(from_import)))


def _has_busy_thread(besides: Collection[int]) -> bool:
    """Return whether a thread is in the user's own code. An idle one of a pool's is not."""
    libraries = ("<", sys.base_prefix, sys.prefix)
    stacks = (top for thread, top in sys._current_frames().items() if thread not in besides)
    files = (frame.f_code.co_filename for top in stacks for frame, _ in traceback.walk_stack(top))
    return any(not file.startswith(libraries) and "-packages" not in file for file in files)


def _is_shared(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) if name.startswith(_SHARED) else None
    return "-packages" in (file or "")  # The user's own code may have such a name too.


def _load(program: Program) -> tuple[Callable[[Mapping[str, Any], int], Outcome], list[str]]:
    """Return what plays an episode, and the names of the columns without which it cannot."""
    if isinstance(program, list):
        return partial(_run_command, program), []
    # One loop serves all episodes, since async clients bind to it. SDKs' `run_sync` finds it too.
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    function = load_function(program) if isinstance(program, str) else pickle.loads(program)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError("It is a generator. Give a function that returns the answer.")
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    needed = [p.name for p in named if p.default is p.empty]
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    from_import = asyncio.all_tasks(loop)

    def play(row: Mapping[str, Any], seed: int) -> Outcome:
        offered = {**dict.fromkeys(needed), "seed": seed, **row}
        arguments = {p.name: offered[p.name] for p in named if p.name in offered}
        try:
            result = function(**{**row, **arguments} if takes_all else arguments)
            if inspect.isawaitable(result):
                result = loop.run_until_complete(result)
        finally:  # As `asyncio.run` does. They would otherwise wake in the next episode.
            if left := asyncio.all_tasks(loop) - from_import:
                for task in left:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(left))
        result = to_jsonable_python(result, fallback=str)
        if len(to_json(result)) > MOST_RESULT_BYTES:
            return Outcome(error=f"a result of over {MOST_RESULT_BYTES:,} bytes.")
        return Outcome(result)

    return play, [name for name in needed if name != "seed"]


def _is_external(error: BaseException | None) -> bool:
    """Return whether an error, or one behind it, is a lost connection or a refused call."""
    seen = []
    while error is not None and error not in seen:
        kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).mro()}
        if kinds & {("openai", "APIError"), ("anthropic", "APIError")}:
            return True
        if isinstance(error, ConnectionError):
            return True
        seen.append(error)
        error = error.__cause__ or error.__context__
    return False


def _run_command(words: Sequence[str], row: Mapping[str, Any], _: int) -> Outcome:
    with tempfile.TemporaryFile() as stdin:
        stdin.write(to_json(row, fallback=str, inf_nan_mode="null") + b"\n")
        stdin.seek(0)
        pipe = subprocess.PIPE
        with subprocess.Popen(words, stdin=stdin, stdout=pipe, stderr=pipe, process_group=0) as run:
            printed, complaint = _read_output(run)
            with suppress(OSError):
                os.killpg(run.pid, signal.SIGKILL)
    if len(printed) > MOST_RESULT_BYTES:
        return Outcome(error=f"an output of over {MOST_RESULT_BYTES:,} bytes.")
    if status := run.returncode:
        last_lines = " ".join(complaint.decode(errors="replace").strip().splitlines()[-2:])
        return Outcome(error=f"{describe_status(status)}. {last_lines}", is_external=status < 0)
    return Outcome(printed.decode(errors="replace").strip())


def _read_output(run: subprocess.Popen[bytes]) -> tuple[bytes, bytes]:
    """Return a command's output, and the end of its errors, once it exits or prints too much.

    The pipes' ends are no sign of that, since a process that it has leaked may hold them open.
    """
    assert run.stdout
    assert run.stderr
    out, err = run.stdout.fileno(), run.stderr.fileno()
    read, pipes = {out: b"", err: b""}, [out, err]
    while pipes and len(read[out]) <= MOST_RESULT_BYTES:
        has_exited = run.poll() is not None
        for pipe in select.select(pipes, [], [], 0 if has_exited else 0.05)[0]:
            read[pipe] += (chunk := os.read(pipe, MOST_RESULT_BYTES))
            if not chunk:
                pipes.remove(pipe)
        read[err] = read[err][-STDERR_BYTES:]
        if has_exited:
            break
    if not pipes:
        run.wait()
    return read[out], read[err]


def describe_status(status: int) -> str:
    return f"exit status {status}" if status >= 0 else f"signal {-status}"
