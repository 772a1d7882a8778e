"""Users' reward functions, loaded from a file and called as TRL calls them."""

import asyncio
import copy
import ctypes
import hashlib
import importlib.util
import inspect
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from groupwise.config.recipe import IN_MEMORY
from groupwise.errors import GraderError, UsageError, describe_error, suggestion
from groupwise.rewards.builtin import Attempt
from groupwise.rewards.protocol import Context, Finish
from groupwise.rewards.registering import Function, registrations
from groupwise.rewards.scores import Assessment
from groupwise.rewards.values import RewardValue, check_values

STOP_SECONDS = 0.5
_WANTS_MESSAGES = (
    " A completion is text where its row's prompt is text, as in TRL. To get messages, give each "
    "prompt as a list of messages."
)


def load_function(reference: str) -> Callable[..., Any]:
    """The function that `path/to/file.py:name` refers to."""
    file, _, name = reference.rpartition(":")
    if file == IN_MEMORY:
        raise UsageError(
            f"The reward {name} was passed from Python, so the recipe could not hold it. "
            "Put it in a file, and give rewards as path/to/file.py:function."
        )
    module, registered = _import_file(Path(file).expanduser().resolve())
    if not callable(function := registered.get(name) or getattr(module, name, None)):
        known = [key for key, value in (vars(module) | registered).items() if callable(value)]
        raise UsageError(f"{file} has no function {name!r}.{suggestion(name, known)}")
    loaded: Callable[..., Any] = function
    return loaded


def registered_in(file: str) -> list[str]:
    """The names that a file registers with mlx-lm-lora's decorator."""
    return list(_import_file(Path(file).expanduser().resolve())[1])


def _import_file(path: Path) -> tuple[ModuleType, dict[str, Function]]:
    if not (path.is_file() and path.suffix == ".py"):
        raise UsageError(f"There is no Python file {path}. Write a reward as file.py:function.")
    return _run_source(path, path.read_bytes())


@cache
def _run_source(path: Path, source: bytes) -> tuple[ModuleType, dict[str, Function]]:
    """Once for each content. Python's own bytecode cache would miss an edit within a second."""
    name = f"groupwise_reward_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # So that it can import its neighbours, as a script can.
    try:
        with registrations() as registered:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError(f"Importing {path} failed with {describe_error(error)}") from error
    return module, registered


def start_reward(
    name: str,
    function: Callable[..., Any],
    timeout: float | None,
    attempts: Sequence[Attempt],
    context: Context,
) -> Finish:
    """Call the function, and return what waits for its values.

    Without a time-out, a plain function runs here and now: many use signals, as math-verify does,
    which work only on the main thread.
    """
    arguments = _select(name, function, _keywords(name, attempts, context))
    if "trainer_state" in arguments:
        from transformers import TrainerState  # It imports PyTorch, which takes seconds.

        arguments["trainer_state"] = TrainerState(
            global_step=context.step, max_steps=context.steps, epoch=context.epoch
        )
    future: Future[Any] = Future()

    def call() -> None:
        try:
            result = function(**arguments)
            if inspect.isawaitable(result):
                asyncio.run_coroutine_threadsafe(_settle(future, result, timeout), _event_loop())
            else:
                future.set_result(_drained(result))
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Such as the sys.exit of a model's program.
            future.set_exception(error)

    def finish(_: Sequence[Assessment]) -> list[RewardValue]:
        if not wait([future], timeout and max(0, started + timeout - time.monotonic())).done:
            _stop(thread, name)
            raise GraderError(f"The reward {name} took over reward_timeout, {timeout:g} seconds.")
        if error := future.exception():
            hint = _WANTS_MESSAGES * ("string indices must be integers" in str(error))
            raise UsageError(
                f"The reward {name} failed with {describe_error(error)}{hint}"
            ) from error
        texts = [attempt.completion.text for attempt in attempts]
        return check_values(future.result(), texts, f"The reward {name} returned")

    started = time.monotonic()
    thread = threading.Thread(target=call, name=f"groupwise-{name}", daemon=True)
    call() if timeout is None else thread.start()
    return finish


def _drained(result: Any) -> Any:
    """A generator does its work, and fails, only when it is read."""
    return list(result) if isinstance(result, Iterator) else result


def _stop(thread: threading.Thread, name: str) -> None:
    """One that only waits ends when it wakes. One that computes on would slow every later step."""
    if not thread.is_alive():
        return
    identity, exception = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, exception)
    before = time.process_time()
    thread.join(STOP_SECONDS)
    if thread.is_alive() and time.process_time() - before > STOP_SECONDS / 4:
        raise UsageError(
            f"The reward {name} took over reward_timeout, and cannot be stopped. Run its work in "
            "groupwise.Sandbox, which can be."
        )


def _keywords(reward: str, attempts: Sequence[Attempt], context: Context) -> dict[str, Any]:
    problems = [attempt.group.problem for attempt in attempts]
    names = {name for problem in problems for name in problem.columns}
    data = {
        "answer": [problem.answer for problem in problems],
        "types": [problem.columns.get("type") for problem in problems],
        **{
            name: [p.columns.get(name) for p in problems]
            for name in names - {"prompt", "completion"}
        },
        "prompts": [problem.prompt for problem in problems],
    }
    return {
        **copy.deepcopy(data),  # A function that edits its arguments must not edit the data.
        "completions": [
            a.completion.text
            if isinstance(a.group.problem.prompt, str)
            else [{"role": "assistant", "content": a.completion.text}]
            for a in attempts
        ],
        "completion_ids": [list(attempt.completion.ids) for attempt in attempts],
        "trainer_state": None,  # Made only for a function that takes it.
        "log_metric": context.log_metric,
        "log_extra": partial(context.log_extra, reward=reward),
    }


def _select(name: str, function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """The keywords that the function takes."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in offered:
            raise UsageError(
                f"The reward {name} takes {parameter.name!r}, which is not a column of the data. "
                f"It can take: {', '.join(sorted(offered))}."
            )
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return offered
    return {p.name: offered[p.name] for p in named if p.name in offered}


async def _settle(future: "Future[Any]", result: Awaitable[Any], timeout: float | None) -> None:
    """Past the time-out the work is cancelled, and the future is left for its waiter to give up."""
    try:
        async with asyncio.timeout(timeout) as limit:
            future.set_result(_drained(await result))
    except BaseException as error:  # A cancellation or an exit would leave the waiter waiting.
        if not limit.expired():
            future.set_exception(error)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop, since clients bind to it, and in a thread, since a notebook has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="groupwise-rewards", daemon=True).start()
    return loop
