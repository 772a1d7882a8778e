"""One episode: after each of the model's turns, run its calls and decide what it reads next."""

import logging
import re
import time
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any

from groupwise.config import Config
from groupwise.errors import GraderError, UsageError, describe_error
from groupwise.rollout.episodes.environments import Instance, as_text
from groupwise.rollout.episodes.formats import CALL_OPENING
from groupwise.rollout.episodes.protocol import ToolProtocol
from groupwise.rollout.episodes.toolbox import Toolbox
from groupwise.system.calls import NEEDS_MAIN_THREAD, Call, TimedOut, Worker
from groupwise.types import Ending, Message, Problem, TokenIds, Transcript

log = logging.getLogger(__name__)

Work = Generator[Call, None, Any]
"""It yields each call that it has to wait for."""


class _Interlude:
    """Only the calls run elsewhere. What lies between them runs here, as it is waited for."""

    def __init__(self, work: Work) -> None:
        self.ids: TokenIds = ()
        self._work = work
        self._call: Call | None = None
        self._advance()
        self.is_instant = self._call is None

    def wait(self, seconds: float | None) -> bool:
        deadline = None if seconds is None else time.monotonic() + seconds
        while self._call:
            if not self._call.wait(deadline and max(0.0, deadline - time.monotonic())):
                return False
            self._advance()
        return True

    def _advance(self) -> None:
        try:
            self._call = next(self._work)
        except StopIteration as end:
            self._call, self.ids = None, end.value


class Episode:
    def __init__(
        self, problem: Problem, toolbox: Toolbox, protocol: ToolProtocol, config: Config
    ) -> None:
        self._problem, self._toolbox, self._protocol = problem, toolbox, protocol
        self._config, self._schemas = config, toolbox.schemas(problem)
        self._instance: Instance | None = None
        self._messages: list[Message] = []
        self._calls = {schema["function"]["name"]: 0 for schema in self._schemas}
        self._errors = self._read = 0
        self._ending: Ending | None = None
        self.failure: str | None = None
        self.opened = ""
        """The reasoning tag that the template has opened for the turn under way."""

    def reset(self, seed: int) -> str:
        """Returns what the environment adds to the prompt."""
        if pool := self._toolbox.pool_for(self._problem):
            try:
                self._instance = pool.take()
                return self._instance.reset(
                    self._problem, seed, is_named=None not in self._toolbox.pools
                )
            except GraderError as error:
                self.fail(error)
        return ""

    def fail(self, error: GraderError) -> None:
        self._ending, self.failure = "failure", str(error)

    def on_turn(self, ids: Sequence[int], room: int) -> _Interlude:
        if len(ids) <= self._read or self._ending:
            raise UsageError(
                "Memory ran out in the middle of some episodes, which cannot be taken back. Lower "
                "memory_limit, and resume."
            )
        return _Interlude(self._between_turns(list(ids), room))

    def finish(self, ids: Sequence[int]) -> tuple[Transcript, Sequence[int] | str]:
        """Also returns the last turn: its ids or, if it made calls, its text without them."""
        last: Sequence[int] | str = ids[self._read :]
        if self._ending is None:
            self._ending = "length"
            self._messages.append(
                {"role": "assistant", "content": self._protocol.text_of(ids[self._read :])}
            )
        turns = [message for message in self._messages if message["role"] == "assistant"]
        if turns and "tool_calls" in turns[-1]:
            last = turns[-1]["content"]
        elif turns and (begun := re.search(CALL_OPENING, turns[-1]["content"])):
            last = turns[-1]["content"][: begun.start()]  # A broken call's arguments are no answer.
        reward, environment = self._reward(), self._instance and self._instance.object
        facts = self._calls, self._errors, reward, self.failure, environment
        return Transcript(self._messages, self._ending, *facts), last

    def _reward(self) -> float | None:
        if self.failure or not (own := self._instance) or not hasattr(own.object, "get_reward"):
            return None
        try:
            value = own.result(own.start(own.object.get_reward), "The environment's get_reward")
            return None if value is None else float(value)
        except GraderError as error:
            self.fail(error)
        except (TypeError, ValueError):
            raise UsageError(f"get_reward returned {value!r:.60}. Return a number.") from None
        return None

    def _between_turns(self, ids: Sequence[int], room: int) -> Work:
        protocol = self._protocol
        message, is_malformed = protocol.parse(
            protocol.text_of(ids[self._read :]), self.opened, self._schemas
        )
        self._messages.append(message)
        try:
            replies = [] if is_malformed else (yield from self._replies(message))
        except GraderError as error:
            self.fail(error)
            return ()
        given: TokenIds = ()
        if self._is_over():
            self._ending = "environment"
        elif not replies:
            self._ending = "malformed_call" if is_malformed else "answer"
        elif sum(each["role"] == "assistant" for each in self._messages) >= self._config.max_turns:
            self._ending = "max_turns"
        else:
            given, opened = protocol.following(replies, self._schemas, last=ids[-1])
            if len(given) >= room:
                self._ending, given = "length", ()
            else:
                self._read, self.opened = len(ids) + len(given), opened
        self._messages += replies
        return given

    def _replies(self, message: Message) -> Work:
        """The calls' results in order or, after a turn with none, what the user says."""
        replies, own = [], self._instance
        for call in message.get("tool_calls", ()):
            if not self._is_over():
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                result = yield from self._run(name, arguments)
                replies.append({"role": "tool", "name": name, "content": self._shortened(result)})
        if "tool_calls" not in message and own and hasattr(own.object, "user_turn"):
            yield (asked := own.start(partial(own.object.user_turn, message["content"])))
            if (said := own.result(asked, "The environment's user_turn")) is not None:
                replies.append({"role": "user", "content": self._shortened(as_text(said))})
        return replies

    def _run(self, name: str, arguments: dict[str, Any]) -> Work:
        """A tool's error is the model's to read. A broken environment is not."""
        toolbox, own = self._toolbox, self._instance
        shared = {tool.name: tool.function for tool in toolbox.shared}
        if name not in self._calls:
            self._errors += 1
            return str({"error": f"There is no tool {name}. Choose from {', '.join(self._calls)}."})
        self._calls[name] += 1
        own = None if name in shared else own
        work = partial(getattr(own.object, name) if own else shared[name], **arguments)
        yield (call := self._start(name, work, own))
        result, error = call.outcome()
        said = str(error or result) if error or isinstance(result, str) else ""
        if self._config.tool_timeout and NEEDS_MAIN_THREAD.search(said):
            if name not in toolbox.on_main_thread:
                toolbox.on_main_thread.add(name)
                log.warning(
                    "%s needs the main thread, so it has no tool_timeout, and holds up sampling.",
                    name,
                )
            yield (call := self._start(name, work, own))
            result, error = call.outcome()
        if isinstance(error, ConnectionError | GraderError) or (
            own and isinstance(error, TimedOut)
        ):
            if own:
                own.discard()
            raise GraderError(f"The tool {name} failed with {describe_error(error)}")
        try:
            if not error:
                return as_text(result)
        except Exception as unprintable:  # Such as a number of ten thousand digits.
            error = unprintable
        self._errors += 1
        return as_text({"error": str(error)})

    def _start(self, name: str, work: Callable[[], Any], own: Instance | None) -> Call:
        if name in self._toolbox.on_main_thread or not self._config.tool_timeout:
            return Call(work, self._config.tool_timeout, None)
        if own:
            return own.start(work)
        call = Call(work, self._config.tool_timeout, worker := Worker(name))
        worker.close()
        return call

    def _is_over(self) -> bool:
        return bool(self._instance and getattr(self._instance.object, "episode_done", False))

    def _shortened(self, text: str) -> str:
        if (extra := len(text) - (limit := self._config.max_tool_output)) <= 0:
            return text
        return f"{text[: limit // 2]}[{extra:,} characters left out]{text[limit // 2 + extra :]}"
