"""One episode: sample a turn, run its calls, give the model their results, and so on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from groupwise.backends.sampler import Sampler
from groupwise.config import EpisodeOptions
from groupwise.errors import GraderError, UsageError, describe_error
from groupwise.rollout.episodes.driver import until
from groupwise.rollout.episodes.environments import Instance
from groupwise.rollout.episodes.protocol import ToolProtocol
from groupwise.rollout.episodes.result_images import ResultImages
from groupwise.rollout.episodes.results import as_text, result_message, user_message
from groupwise.rollout.episodes.toolbox import Toolbox
from groupwise.rollout.rendering import Prompt
from groupwise.rollout.trajectory import ModelCall, Trajectory
from groupwise.system.calls import Call, TimedOut, Worker
from groupwise.types import (
    Ending,
    Image,
    Message,
    ModelInput,
    ModelOutput,
    Problem,
    SamplingParams,
    Transcript,
)


class Episode:
    def __init__(
        self,
        problem: Problem,
        toolbox: Toolbox,
        protocol: ToolProtocol,
        result_images: ResultImages,
        options: EpisodeOptions,
    ) -> None:
        self._problem, self._toolbox, self._protocol = problem, toolbox, protocol
        self._options, self._schemas = options, toolbox.schemas(problem)
        self._result_images = result_images
        self._images: dict[str, Image] = {}
        """Those that its tools and its environment have returned, by tag."""
        self._instance: Instance | None = None
        self._messages: list[Message] = []
        self._model_calls: list[ModelCall] = []
        self._tool_counts = {schema["function"]["name"]: 0 for schema in self._schemas}
        self._errors = self._tokens = 0
        self._ending: Ending | None = None
        self.failure: str | None = None
        self.text_before_calls: str | None = None
        """The last turn's text without its tool calls, or None if it began no call."""

    @property
    def trajectory(self) -> Trajectory:
        return Trajectory(self._model_calls)

    def reset(self, seed: int) -> str:
        """Take and reset an environment, if there is one. Return the text to add to the prompt."""
        if pool := self._toolbox.pool_for(self._problem):
            try:
                self._instance = pool.take()
                observation = self._instance.reset(
                    self._problem, seed, is_named=None not in self._toolbox.pools
                )
                with _failing_as("The environment's reset"):
                    return "" if observation is None else as_text(observation, self._read_image)
            except GraderError as error:
                self.fail(error)
        return ""

    def images_in(self, *texts: str) -> tuple[Image, ...]:
        """Return those of the images that it was given whose tags stand in these texts."""
        return tuple(i for tag, i in self._images.items() if any(tag in text for text in texts))

    def _read_image(self, part: Mapping[str, Any]) -> Image | None:
        image = self._result_images.read(part)
        return image and self._images.setdefault(image.tag, image)

    def fail(self, error: GraderError) -> None:
        self._ending, self.failure = "failure", str(error)

    async def play(self, sampler: Sampler, prompt: Prompt, params: SamplingParams) -> None:
        """Take turns until the episode ends. `params.max_tokens` covers all turns and results."""
        input, opened_tag = prompt.input, prompt.prefill
        while not self._ending:
            used = len(input) - len(prompt.ids)
            room = params.max_tokens - used
            turn = replace(params, max_tokens=room, offset=used, may_continue=True)
            output = (await until(sampler.submit(input, turn))).result()
            self._model_calls.append(ModelCall(input, output))
            self._tokens = used + len(output.ids)
            replies = await self._respond(input, output, opened_tag)
            if not self._ending:
                between, opened_tag = self._protocol.following(
                    replies,
                    self._schemas,
                    last=output.ids[-1],
                    row=self._problem,
                    images=self._images.values(),
                )
                input = input.extended(output.ids).followed_by(between)
                if len(output.ids) + len(between) >= room:
                    self._ending = "length"
                for media in between.media:
                    self._result_images.warn_if_never_fits(media, params.max_tokens)
        sampler.end_episode(params.episode)

    def transcript(self) -> Transcript:
        """Return the record of a finished episode. This asks the environment for its reward."""
        reward, environment = self._reward(), self._instance and self._instance.object
        assert self._ending
        facts = self._tool_counts, self._errors, reward, self.failure, environment
        images = self.images_in(*(message["content"] for message in self._messages))
        return Transcript(self._messages, self._ending, *facts, images=images, tokens=self._tokens)

    def _reward(self) -> float | None:
        instance = self._instance
        if self.failure or not instance or not hasattr(instance.object, "get_reward"):
            return None
        try:
            call = instance.start(instance.object.get_reward)
            value = instance.result(call, "The environment's get_reward")
            return None if value is None else float(value)
        except GraderError as error:
            self.fail(error)
        except (TypeError, ValueError):
            raise UsageError(f"get_reward returned {value!r:.60}. Return a number.") from None
        return None

    async def _respond(
        self, input: ModelInput, output: ModelOutput, opened_tag: str
    ) -> list[Message]:
        """Return the messages that answer a turn. If the episode ends here, record why."""
        text = self._protocol.text_of(output.ids)
        turn = self._protocol.parse(text, opened_tag, self._schemas, before=input.ids)
        self.text_before_calls = turn.text_before_calls
        if output.finish_reason == "length":
            self._messages.append({"role": "assistant", "content": text})
            self._ending = "length"
            return []
        self._messages.append(turn.message)
        try:
            replies = [] if turn.is_malformed else await self._replies(turn.message)
            is_over = await self._is_over()
        except GraderError as error:
            self.fail(error)
            return []
        if is_over:
            self._ending = "environment"
        elif not replies:
            self._ending = "malformed_call" if turn.is_malformed else "answer"
        elif len(self._model_calls) >= self._options.max_turns:
            self._ending = "max_turns"
        self._messages += replies
        return replies

    async def _replies(self, message: Message) -> list[Message]:
        """Return the results of a turn's tool calls or, if it has none, the user's next turn."""
        replies, instance = [], self._instance
        for call in message.get("tool_calls", ()):
            if await self._is_over():
                break
            reply = await self._run_tool(call["function"]["name"], call["function"]["arguments"])
            replies.append(reply | {"tool_call_id": call["id"]} if "id" in call else reply)
        if "tool_calls" not in message and instance and hasattr(instance.object, "user_turn"):
            user_turn = partial(instance.object.user_turn, message["content"])
            asked = await until(instance.start(user_turn))
            if (said := instance.result(asked, "The environment's user_turn")) is not None:
                with _failing_as("The environment's user_turn"):
                    replies.append(
                        user_message(said, self._options.max_tool_output, self._read_image)
                    )
        return replies

    async def _run_tool(self, name: str, arguments: dict[str, Any]) -> Message:
        """Return the message that holds a tool's result, or its error.

        A failure that is not the model's fault, such as a lost connection, raises `GraderError`.
        """
        message = partial(
            result_message, name, limit=self._options.max_tool_output, read_image=self._read_image
        )
        if name not in self._tool_counts:
            self._errors += 1
            choices = ", ".join(self._tool_counts)
            return message({"error": f"There is no tool {name}. Choose from {choices}."})
        self._tool_counts[name] += 1
        shared = {tool.name: tool.function for tool in self._toolbox.shared}
        instance = None if name in shared else self._instance
        work = partial(getattr(instance.object, name) if instance else shared[name], **arguments)
        call = instance.start(work) if instance else self._start_shared(name, work)
        result, error = (await until(call)).outcome()
        if isinstance(error, ConnectionError | GraderError) or (
            instance and isinstance(error, TimedOut)
        ):
            if instance:
                instance.discard()
            raise GraderError(f"The tool {name} failed with {describe_error(error)}")
        if not error:
            try:
                reply = message(result)
            except Exception as unreadable:  # A damaged image, or a number of ten thousand digits.
                error = unreadable
        self._toolbox.note_call(name, error)
        if not error:
            return reply
        self._errors += 1
        return message({"error": str(error)})

    def _start_shared(self, name: str, work: Callable[[], Any]) -> Call:
        """Start a tool that belongs to no environment: in a new thread, if it has a time limit."""
        if not (limit := self._options.tool_timeout):
            return Call(work, None, None)
        call = Call(work, limit, worker := Worker(name))
        worker.close()
        return call

    async def _is_over(self) -> bool:
        if not (self._instance and (asked := self._instance.ask_if_done())):
            return False
        return bool(self._instance.result(await until(asked), "The environment's episode_done"))


@contextmanager
def _failing_as(what: str) -> Iterator[None]:
    """An image that cannot be read is the environment's fault, and loses only its episode."""
    try:
        yield
    except UsageError as error:
        raise GraderError(f"{what} failed. {error}") from error
