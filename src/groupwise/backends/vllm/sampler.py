"""The `Sampler` of vLLM servers: publish the policy if it is new, check it, and ask."""

import shutil
import tempfile
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from groupwise.backends.scheduling import Draft
from groupwise.backends.vllm.flight import Flight
from groupwise.backends.vllm.probe import Probe, question
from groupwise.backends.vllm.server import Publication, Server
from groupwise.config import Config
from groupwise.protocols import Backend, Pending, Progress, no_progress
from groupwise.records import Completion, Request, Sampling


class ServedSampler:
    """Only `start` calls the back end, so only from its caller's thread."""

    def __init__(
        self, backend: Backend, servers: Sequence[Server], config: Config, vocabulary: int
    ) -> None:
        self._backend, self._servers, self._config = backend, servers, config
        self._vocabulary = vocabulary
        self._published: Publication | None = None
        self._flights: list[Flight] = []
        # Named as a run's scratch folders are, so that a resume sweeps what a killed run left.
        home = Path(config.output or tempfile.gettempdir()).expanduser().resolve()
        self._shelf = home / f".published-{uuid.uuid4().hex[:12]}.partial"
        # A `Trainer` is never closed, so this also runs when it is dropped, or at exit.
        self._clean_up = weakref.finalize(self, _clean_up, self._flights, servers, self._shelf)

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Progress = no_progress
    ) -> list[list[Completion]]:
        return self.start(requests, sampling)(progress)

    def start(self, requests: Sequence[Request], sampling: Sampling) -> Pending:
        if not requests:
            return lambda progress: []
        version = self._backend.learner.version
        self._flights[:] = [flight for flight in self._flights if flight.is_under_way]
        if self._published is None or self._published.version != version:
            for flight in self._flights:  # Each completion is to come from one policy.
                flight.wait()
            self._publish(version, requests[0])
        flight = self._ask(self._servers, self._published, requests, sampling)
        return lambda progress: [
            [_completion(draft, version) for draft in group] for group in flight.wait(progress)
        ]

    def close(self) -> None:
        self._clean_up()

    def _publish(self, version: int, like: Request) -> None:
        if version == 0 and (fresh := [s for s in self._servers if s.would_be_overwritten]):
            self._compare(fresh, None, like)  # Before it spoils a server of some other model.
        self._published = None
        shutil.rmtree(self._shelf, ignore_errors=True)
        weights = Publication(version, self._shelf / f"step-{version}")
        weights.folder.mkdir(parents=True)
        self._backend.learner.save_result(weights.folder)
        self._published = replace(weights, probe=self._compare(self._servers, weights, like))

    def _compare(
        self, servers: Sequence[Server], weights: Publication | None, like: Request
    ) -> Probe:
        request, sampling = question(like, self._config.temperature)
        written = self._ask(servers, weights, [request] * len(servers), sampling).wait()
        every = [draft for drafts in written for draft in drafts]
        probe = Probe.of(every, self._backend.logprobs, self._vocabulary)
        for server, drafts in zip(servers, written, strict=True):
            probe.check(drafts, server.url)
        return probe

    def _ask(
        self,
        servers: Sequence[Server],
        weights: Publication | None,
        requests: Sequence[Request],
        sampling: Sampling,
    ) -> Flight:
        flight = Flight(servers, weights, requests, sampling, self._config.server_concurrency)
        self._flights.append(flight)
        return flight


def _completion(draft: Draft, version: int) -> Completion:
    return replace(draft.completion(version), sampler_logprobs=tuple(draft.logprobs))


def _clean_up(flights: Sequence[Flight], servers: Sequence[Server], shelf: Path) -> None:
    for flight in flights:
        flight.abandon()
    shutil.rmtree(shelf, ignore_errors=True)
    for server in servers:
        server.close()
