"""Users' reward functions, called as TRL calls them."""

import copy
import inspect
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from groupwise.config import GraderSpec
from groupwise.data.images.handover import trl_prompt, with_objects
from groupwise.errors import GraderError, UsageError, describe_error
from groupwise.rewards.builtin import Attempt
from groupwise.rewards.protocol import AwaitValues, Context
from groupwise.rewards.scores import Assessment
from groupwise.rewards.values import RewardValue, check_values
from groupwise.rollout.episodes.results import for_reward
from groupwise.system.calls import Call, TimedOut, Worker
from groupwise.types import Transcript

STOP_SECONDS = 0.5
_WANTS_MESSAGES = (
    " A completion is text where its row's prompt is text, as in TRL. To get messages, give each "
    "prompt as a list of messages."
)


def start_reward(
    name: str,
    function: Callable[..., Any],
    options: GraderSpec,
    attempts: Sequence[Attempt],
    context: Context,
) -> AwaitValues:
    """Call the function, and return what waits for its values.

    Without a time-out, a plain function runs here and now: many use signals, as math-verify does,
    which work only on the main thread.
    """
    timeout = options.reward_timeout
    arguments = _select(name, function, _keywords(name, attempts, context))
    if any(attempt.group.problem.images for attempt in attempts):
        arguments = with_objects(arguments)
    if "trainer_state" in arguments:
        from transformers import TrainerState  # It imports PyTorch, which takes seconds.

        arguments["trainer_state"] = TrainerState(
            global_step=context.step, max_steps=context.steps, epoch=context.epoch
        )
    worker = Worker(name) if timeout else None
    call = Call(partial(function, **arguments), timeout, worker)
    if worker:
        worker.close()

    def finish(_: Sequence[Assessment]) -> list[RewardValue]:
        result, error = call.outcome()
        if worker and isinstance(error, TimedOut):
            _check_stopped(worker, name)
            raise GraderError(f"The reward {name} took over reward_timeout, {timeout:g} seconds.")
        if error:
            hint = _WANTS_MESSAGES * ("string indices must be integers" in str(error))
            hint += _where_it_ran(function, arguments, options)
            raise UsageError(
                f"The reward {name} failed with {describe_error(error)}{hint}"
            ) from error
        texts = [attempt.completion.text for attempt in attempts]
        return check_values(result, texts, f"The reward {name} returned")

    return finish


def _where_it_ran(
    function: Callable[..., Any], arguments: Collection[str], options: GraderSpec
) -> str:
    """Return a note on each time limit that put a reward or its environments on another thread."""
    notes = ""
    if options.reward_timeout and not inspect.iscoroutinefunction(function):
        notes += (
            " With reward_timeout, it runs outside the main thread. If it needs that thread, as "
            "signals do, set reward_timeout=null."
        )
    if options.tool_timeout and "environments" in arguments:
        notes += (
            " With tool_timeout, environments run in threads of their own. If what they hold is "
            "bound to a thread, as an SQLite connection is, set tool_timeout=null."
        )
    return notes


def _check_stopped(worker: Worker, name: str) -> None:
    """Stop the run if a timed-out reward still computes, since it would slow every later step."""
    before = time.process_time()
    worker.thread.join(STOP_SECONDS)
    if worker.thread.is_alive() and time.process_time() - before > STOP_SECONDS / 4:
        raise UsageError(
            f"The reward {name} took over reward_timeout, and cannot be stopped. Run its work in "
            "groupwise.Sandbox, which can be."
        )


def _keywords(reward: str, attempts: Sequence[Attempt], context: Context) -> dict[str, Any]:
    """Return every keyword that a reward function may take, with a list for each column."""
    problems = [attempt.group.problem for attempt in attempts]
    transcripts = [attempt.completion.transcript for attempt in attempts]
    environments = [episode and episode.environment for episode in transcripts]
    names = {name for problem in problems for name in problem.columns}
    data = {
        "answer": [problem.answer for problem in problems],
        "types": [problem.columns.get("type") for problem in problems],
        **{
            name: [p.columns.get(name) for p in problems]
            for name in names - {"prompt", "completion"}
        },
        "prompts": [
            trl_prompt(p.messages if episode and not episode.agent else p.prompt, p.images)
            for p, episode in zip(problems, transcripts, strict=True)
        ],
    }
    return {
        **copy.deepcopy(data),  # A function that edits its arguments must not edit the data.
        "completions": list(map(_completion, attempts)),
        **({"environments": environments} if any(e is not None for e in environments) else {}),
        **_agent_keywords(transcripts),
        "completion_ids": [list(attempt.completion.ids) for attempt in attempts],
        "trainer_state": None,  # Made only for a function that takes it.
        "log_metric": context.log_metric,
        "log_extra": partial(context.log_extra, reward=reward),
    }


def _agent_keywords(transcripts: Sequence[Transcript | None]) -> dict[str, Any]:
    """Return what an agent returned in each episode, and its calls. They go before any column."""
    runs = [(episode, episode.agent) for episode in transcripts if episode and episode.agent]
    keywords = {
        "result": [run.result for _, run in runs],
        "messages": [list(episode.messages) for episode, _ in runs],
    }
    return copy.deepcopy(keywords) if runs else {}


def _completion(attempt: Attempt) -> Any:
    """Return a completion as TRL passes it: text for a text prompt, and otherwise messages."""
    completion = attempt.completion
    if completion.transcript and not completion.agent:
        return list(map(for_reward, completion.transcript.messages))
    message, (opening, closing) = (
        {"role": "assistant", "content": completion.text},
        attempt.tags[:2],
    )
    if completion.has_channels and completion.text.startswith(opening):
        thought, _, final = completion.text.removeprefix(opening).partition(closing)
        message |= {"reasoning_content": thought.strip(), "content": final}
    return message["content"] if isinstance(attempt.group.problem.prompt, str) else [message]


def _select(name: str, function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Return those of the offered keywords that the function takes."""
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
