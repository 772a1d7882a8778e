"""The `Recorder`, which turns one episode's calls into token ids, and keeps what was sampled."""

import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from groupwise.backends.sampler import Request
from groupwise.rollout.episodes.protocol import ToolProtocol
from groupwise.rollout.trajectory import ModelCall, Trajectory
from groupwise.serve.calls import Call, Refusal, Reply
from groupwise.serve.codec import Codec, Encoded
from groupwise.serve.responder import Submission
from groupwise.types import Ending, Image, Message, ModelInput, ModelOutput, Problem, SamplingParams

RUNS_SETTINGS = ("temperature", "top_k", "top_p", "seed")
"""What a call may ask for, but the run decides. At temperature 0, every group would be flat."""
_LIMITS: dict[str | None, Ending] = {
    "max_turns": "max_turns",
    "max_completion_length": "length",
    "context_length_exceeded": "length",
}
"""By a refusal's code."""


@dataclass(eq=False)
class Exchange:
    """One reply that an agent has asked for."""

    call: Call
    input: ModelInput
    params: SamplingParams
    parent: "Exchange | None"
    """The exchange before it in its branch."""
    awaited: Request
    """What the HTTP layer waits on. It is given the output once that is whole."""
    output: ModelOutput | None = None
    reply: Reply | None = None
    """None until the agent has been sent it."""

    @property
    def tokens(self) -> int:
        """How many it has added to its branch: the reply's, and those that led to that."""
        before = self.parent.params.offset + len(self.parent.ids) if self.parent else 0
        return self.params.offset - before + len(self.ids)

    @property
    def ids(self) -> tuple[int, ...]:
        return self.output.ids if self.output else ()


class Refused(NamedTuple):
    """Stands among an episode's events for a call that got no reply."""

    reason: str


class Recorder:
    """The `Responder` of one episode. It never samples: it hands each call to `notify`.

    The server's threads get to it in an order that depends on timing, and the order in which
    requests reach the sampler must not.
    """

    def __init__(
        self,
        codec: Codec,
        protocol: ToolProtocol,
        params: SamplingParams,
        max_turns: int,
        notify: Callable[[list[Exchange] | Refused], None],
    ) -> None:
        """`params.max_tokens` covers all the replies, and all that is appended between them."""
        self.codec, self._protocol, self._notify = codec, protocol, notify
        self._params, self._max_turns = params, max_turns
        self._lock, self._is_closed = threading.RLock(), False
        self.exchanges: list[Exchange] = []
        """In the order of their calls. One whose reply cannot reach the agent is taken out."""
        self._images: dict[str, Image] = {}
        """By tag. Each call sends the earlier images again, and only the first copy is kept."""
        self.first: tuple[Call, ModelInput] | None = None
        """The first call that the model could read, even if it got no reply."""
        self.limit: Ending | None = None
        """The limit that the latest call has met, if any."""
        self.invalid: str | None = None
        """Why a call was refused, if not for a limit."""
        self.overruled: dict[str, Any] = {}
        """The sampling settings that the agent has asked for, and has not had."""

    def submit(self, call: Call) -> Submission:
        with self._lock:
            encoded, exchanges = self._accept(call)
            self._notify(exchanges)
        awaited = [exchange.awaited for exchange in exchanges]
        return Submission(encoded, awaited, partial(self._settle, exchanges))

    def refused(self, refusal: Refusal) -> None:
        with self._lock:
            if self._is_closed:
                return
            if limit := _LIMITS.get(refusal.code):
                self.limit = limit
            else:
                self.invalid = self.invalid or str(refusal)
            self._notify(Refused(str(refusal)))

    def close(self) -> bool:
        """End the episode, and drop the replies that are still awaited. Return if any were."""
        with self._lock:
            self._is_closed = True
            for exchange in self.exchanges:
                exchange.awaited.fail(Refusal("The episode is over."))
            asked = len(self.exchanges)
            self.exchanges = [exchange for exchange in self.exchanges if exchange.reply]
            return len(self.exchanges) < asked

    def _accept(self, call: Call) -> tuple[Encoded, list[Exchange]]:
        if self._is_closed:
            raise Refusal("The episode is over.")
        call = replace(call, images=[self._images.setdefault(i.tag, i) for i in call.images])
        earlier, encoded = self._encode(call)
        self.first = self.first or (call, encoded.input)
        if len(self.exchanges) + call.n > self._max_turns:
            too_many = f"An episode may have {self._max_turns} replies. Raise max_turns."
            raise Refusal(too_many, code="max_turns")
        for name in RUNS_SETTINGS:
            if (asked := getattr(call, name)) not in (None, getattr(self._params, name)):
                self.overruled[name] = asked
        call = replace(call, temperature=None, top_k=None, top_p=None, seed=None)
        for _ in range(call.n):  # Only the first can be refused, since it has the least room.
            self.exchanges.append(self._exchange(call, encoded, earlier))
        self.limit = None
        return encoded, self.exchanges[-call.n :]

    def _encode(self, call: Call) -> tuple[Exchange | None, Encoded]:
        """Return the exchange that a call extends, if any, and the call as the model reads it.

        Rendering a reply again could change its ids, so a call that extends one is appended to it.
        """
        extended = [exchange for exchange in self.exchanges if _extends(call, exchange)]
        if not extended:
            return None, self.codec.encode(call)
        # Of two replies that read the same, the agent more likely kept the later.
        earlier = max(reversed(extended), key=lambda exchange: len(exchange.call.messages))
        added = self.codec.renderer.writable(call.messages)[len(earlier.call.messages) + 1 :]
        row = Problem("", columns=self.codec.columns(call))
        between, opened = self._protocol.following(
            added, call.tools, last=earlier.ids[-1], row=row, images=call.images
        )
        input = earlier.input.extended(earlier.ids).followed_by(between)
        return earlier, self.codec.continuing(call, input, opened)

    def _exchange(self, call: Call, encoded: Encoded, earlier: Exchange | None) -> Exchange:
        """Return an exchange that goes on with `earlier`'s branch, or else starts its own."""
        is_taken = any(exchange.parent is earlier for exchange in self.exchanges)
        parent, params = None if is_taken else earlier, self._params
        room = params.max_tokens - sum(exchange.tokens for exchange in self.exchanges)
        if parent:
            added = len(encoded.input) - len(parent.input)
            room -= added - len(parent.ids)
            params = replace(params, seed=parent.params.seed, offset=parent.params.offset + added)
        elif self.exchanges:
            params = replace(params, seed=self._branch_seed(encoded.input), to_learn=False)
        if room < 1:
            used_up = "The episode has used all of max_completion_length. Raise that."
            raise Refusal(used_up, code="max_completion_length")
        capped = replace(call, max_tokens=min(room, call.max_tokens or room))
        params = self.codec.params(capped, encoded, replace(params, may_continue=True))
        awaited = Request(encoded.input, SamplingParams(params.max_tokens, stop=params.stop))
        return Exchange(call, encoded.input, params, parent, awaited)

    def _branch_seed(self, input: ModelInput) -> tuple[int, ...]:
        """It goes by what is asked and how often, not by when: calls may be made side by side."""
        repeats = sum(exchange.input == input for exchange in self.exchanges)
        *stream, number = self._params.seed  # Servers are chosen by the number.
        return (*stream, zlib.crc32(repr(input.keys).encode()), repeats, number)

    def _settle(self, exchanges: list[Exchange], replies: Sequence[Reply] | None) -> None:
        with self._lock:
            if self._is_closed:
                return
            if replies is None:
                self.exchanges = [kept for kept in self.exchanges if kept not in exchanges]
                return
            for exchange, reply in zip(exchanges, replies, strict=True):
                exchange.reply = reply
                if reply.finish_reason == "length" and reply.length != exchange.call.max_tokens:
                    self.limit = "length"  # The agent's own max_tokens is no limit of the run's.

    def trajectory(self) -> Trajectory:
        return Trajectory([ModelCall(e.input, e.output) for e in self.exchanges if e.output])

    def branches(self) -> list[list[Exchange]]:
        """Return the exchanges by branch, in the order in which the branches began."""
        branch_of: dict[Exchange, list[Exchange]] = {}
        for exchange in self.exchanges:
            branch_of[exchange] = branch_of[exchange.parent] if exchange.parent else []
            branch_of[exchange].append(exchange)
        return [branch for exchange, branch in branch_of.items() if not exchange.parent]

    def messages(self) -> list[Message]:
        """Return each branch's whole conversation, end to end. A message has its `branch`."""
        numbered = enumerate(map(_conversation, self.branches()))
        return [message | {"branch": number} for number, said in numbered for message in said]

    def images(self) -> tuple[Image, ...]:
        """Return those whose tags stand in `messages`."""
        return tuple(dict.fromkeys(image for e in self.exchanges for image in e.call.images))

    def tool_counts(self) -> dict[str, int]:
        """Return how often the model called each tool that it was offered."""
        replies = filter(None, (exchange.reply for exchange in self.exchanges))
        made = Counter(call["function"]["name"] for reply in replies for call in reply.tool_calls)
        offered = (tool["function"]["name"] for e in self.exchanges for tool in e.call.tools)
        return {name: made[name] for name in offered}


def _extends(call: Call, earlier: Exchange) -> bool:
    """Return whether a call is an earlier one, its reply, and then tools' results or user turns.

    A reply that a stop string ended has tokens that the agent never saw, so nothing extends it.
    """
    if not (reply := earlier.reply) or reply.stop_string:
        return False
    if (call.tools, call.reasoning_effort) != (earlier.call.tools, earlier.call.reasoning_effort):
        return False
    said = [*earlier.call.messages, reply.message]
    repeated, added = call.messages[: len(said)], call.messages[len(said) :]
    is_followed = bool(added) and all(message["role"] in ("user", "tool") for message in added)
    return is_followed and list(map(_gist, repeated)) == list(map(_gist, said))


def _gist(message: Message) -> tuple[Any, ...]:
    """Return what survives a message's trip through an SDK, which may drop its reasoning or ids."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], message["content"].strip(), calls


def _conversation(branch: Sequence[Exchange]) -> Iterator[Message]:
    """Yield a branch's messages. An assistant's turn that was not sampled in it has weight 0."""
    known = 0
    for exchange in branch:
        assert exchange.reply
        call = exchange.call
        for message in call.messages[known:] or [{"role": "user", "content": str(call.prompt)}]:
            yield message | {"weight": 0} if message["role"] == "assistant" else message
        yield exchange.reply.message
        known = len(call.messages) + 1
