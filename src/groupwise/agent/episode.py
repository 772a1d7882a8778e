"""One episode of an agent: give a worker the row, and sample for its calls until it is done."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from groupwise.agent.host import Outcome
from groupwise.agent.pool import Agent, WorkerProcess
from groupwise.agent.recorder import Exchange, Recorder, Refused
from groupwise.backends.sampler import Request, Sampler
from groupwise.data.images.handover import agent_row
from groupwise.errors import UsageError
from groupwise.rollout.episodes.driver import until
from groupwise.types import AgentRun, Ending, Problem, Transcript

USE_OUR_ADDRESS = (
    "Let the agent's client take its address and key from OPENAI_BASE_URL and OPENAI_API_KEY, or "
    "ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY: give it no base_url or api_key, and load no .env "
    "file over them."
)


class AgentEpisode:
    def __init__(
        self,
        agent: Agent,
        problem: Problem,
        seed: int,
        make_recorder: Callable[[Callable[[Any], None]], Recorder],
        timeout: float | None,
        most_lost_calls: int,
    ) -> None:
        """`timeout` is for each stretch of the agent's own work, and does not count sampling.

        The agent is stopped once over `most_lost_calls` calls have been refused or abandoned.
        """
        self._agent, self._problem, self._seed = agent, problem, seed
        self._timeout, self._most_lost_calls = timeout, most_lost_calls
        self._make_recorder = make_recorder
        self._lost_calls: list[str] = []
        """Why each call that was refused or abandoned got no reply."""
        self._outcome = Outcome()

    async def play(self, sampler: Sampler) -> None:
        agent, problem, outcome = self._agent, self._problem, None
        worker = agent.take()
        self.recorder = self._make_recorder(worker.events.put)
        try:
            agent.route(worker, self.recorder)
            worker.play(agent_row(problem), self._seed)
            outcome = await self._answer_calls(worker, sampler)
        finally:
            had_open_calls = self.recorder.close()
            if isinstance(outcome, Outcome) and not (had_open_calls or outcome.is_still_working):
                agent.give_back(worker)
            else:
                status = agent.stop(worker)
        if isinstance(outcome, Outcome):
            self._outcome = outcome
        else:
            self._outcome = Outcome(error=outcome or f"{status}.", is_external=True)
        for exchange in self.recorder.exchanges:
            sampler.end_episode(exchange.params.episode)
        if not (self.recorder.first or self._lost_calls or self._outcome.error):
            raise UsageError(
                "The agent finished an episode without a call to Groupwise's model. It may be "
                f"talking to another server, or answering from a cache. {USE_OUR_ADDRESS}"
            )

    async def _answer_calls(self, worker: WorkerProcess, sampler: Sampler) -> Outcome | str:
        """Return the agent's outcome, or else why it has to be stopped, or "" if it has died."""
        while len(self._lost_calls) <= self._most_lost_calls:
            match await worker.next_event(self._timeout):
                case Outcome() as outcome:
                    return outcome
                case Refused(reason):
                    self._lost_calls.append(reason)
                case list(exchanges):
                    await self._sample(exchanges, sampler)
                case None:
                    return f"no call and no result in tool_timeout, {self._timeout:g} seconds."
                case _:
                    return ""
        return f"{len(self._lost_calls)} calls that got no reply. {self._lost_calls[-1]}"

    async def _sample(self, exchanges: list[Exchange], sampler: Sampler) -> None:
        requests = [sampler.submit(exchange.input, exchange.params) for exchange in exchanges]
        for exchange, request in zip(exchanges, requests, strict=True):
            # If the client leaves, the server cancels what it awaits.
            exchange.awaited.add_done_callback(partial(_cancel, request))
        try:
            for exchange, request in zip(exchanges, requests, strict=True):
                if (await until(request)).cancelled():
                    self._lost_calls.append("Its client did not wait. Raise the client's timeout.")
                    return
                exchange.output = request.result()
                exchange.awaited.deliver(exchange.output)
        finally:
            for request in requests:
                request.cancel()

    def text(self) -> str:
        """Return the agent's result as the text that rewards grade."""
        result = self._outcome.result
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        return "" if result is None else text

    def transcript(self) -> Transcript:
        """Return the record of a finished episode, which says whose fault any error was.

        It is the model's if the agent had a reply before it raised, or had met a limit of the
        run's. Any other says nothing of the model, and is a failure.
        """
        recorder, (result, error, is_external, _) = self.recorder, self._outcome
        is_external = is_external or bool(error and recorder.invalid)
        ending: Ending = recorder.limit or ("error" if error else "answer")
        failure = None
        if not recorder.exchanges or (is_external and not recorder.limit):
            why = error or f"no reply. {''.join(self._lost_calls[-1:])}"
            ending, error, failure = "failure", None, f"The agent ended with {why.strip()}"
        run = AgentRun(
            result=result,
            error=error,
            tools=[branch[0].call.tools for branch in recorder.branches()],
        )
        return Transcript(
            recorder.messages(),
            ending,
            recorder.tool_counts(),
            failure=failure,
            agent=run,
            images=recorder.images(),
            tokens=sum(exchange.tokens for exchange in recorder.exchanges),
        )


def _cancel(request: Request, _: object) -> None:
    request.cancel()
