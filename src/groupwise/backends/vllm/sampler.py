"""The `Sampler` of vLLM servers: publish the policy if it is new, check it, and ask."""

import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path

from groupwise.backends.common.adapters import PEFT_WEIGHTS
from groupwise.backends.common.tensor_files import read_tensors
from groupwise.backends.protocols import Backend
from groupwise.backends.sampler import Request, Sampler
from groupwise.backends.vllm.dispatcher import Dispatcher
from groupwise.backends.vllm.probe import Probe, Question
from groupwise.backends.vllm.server import Server, WeightVersion
from groupwise.config import VllmSpec
from groupwise.errors import UsageError
from groupwise.types import ModelOutput, Progress

LEAST_DRIFT = 0.005
"""In mean log-probability, between the learner and a server, beyond what they began with."""


class ServedSampler(Sampler):
    """Only `flush` and a step call the back end, so only from their caller's thread."""

    def __init__(
        self, backend: Backend, servers: Sequence[Server], spec: VllmSpec, output: str | None
    ) -> None:
        """`output` is the run's folder, where the weights are published for the servers to read."""
        super().__init__()
        self._model, self._learner = backend.model, backend.learner
        self._servers, self._spec, self._vocabulary = servers, spec, backend.info.vocabulary
        self._dispatcher = Dispatcher(spec.server_concurrency)
        self._published: WeightVersion | None = None
        self._first_gaps: dict[Server, float] = {}
        # Named as a run's scratch folders are, so that a resume sweeps what a killed run left.
        home = Path(output or tempfile.gettempdir()).expanduser().resolve()
        self._folder = home / f".published-{uuid.uuid4().hex[:12]}.partial"
        # A `Trainer` is never closed, so this also runs when it is dropped, or at exit.
        self._clean_up = weakref.finalize(self, _clean_up, self._dispatcher, servers, self._folder)

    def flush(self) -> None:
        with self._lock:
            self._dispatch(self._arrivals())

    def close(self) -> None:
        self._clean_up()

    def _step(self, arrivals: list[Request], progress: Progress) -> None:
        self._dispatch(arrivals)
        progress(*self._dispatcher.poll())

    def _dispatch(self, requests: Sequence[Request]) -> None:
        try:
            for job in _jobs(requests):
                params = job[0].params
                if not self._has_published(params.policy_version):
                    while self._dispatcher.requests:  # Each completion is to come from one policy.
                        self._dispatcher.poll()
                    self._publish(job[0])
                assert self._published
                # By the prompt's number, so that an episode's turns find one server's cache.
                server = self._servers[params.seed[-1] % len(self._servers)]
                self._dispatcher.put(server, self._published, job)
        except BaseException as error:
            for request in requests:
                request.fail(error)
            raise

    def _has_published(self, version: int) -> bool:
        """A run sweeps its folder as it opens, which is after a first sample."""
        weights = self._published
        return weights is not None and weights.version == version and weights.folder.exists()

    def _publish(self, like: Request) -> None:
        version = like.params.policy_version
        if version == 0 and (fresh := [s for s in self._servers if s.would_be_overwritten]):
            self._compare(fresh, None, like)  # Before it spoils a server of some other model.
        self._published = None
        shutil.rmtree(self._folder, ignore_errors=True)
        weights = WeightVersion(version, self._folder / f"step-{version}")
        weights.folder.mkdir(parents=True)
        self._learner.save_result(weights.folder)
        self._published = replace(weights, probe=self._compare(self._servers, weights, like))

    def _compare(
        self, servers: Sequence[Server], weights: WeightVersion | None, like: Request
    ) -> Probe:
        """Check the servers' log-probabilities against the learner's, and return the probe used."""
        question = Question.like(like, self._spec.temperature)
        answers = self._ask(servers, weights, question)
        probe = Probe.of(question, list(chain(*answers)), self._model, self._vocabulary)
        for server, outputs in zip(servers, answers, strict=True):
            gap = probe.check(outputs, server.url)
            if not weights or self._spec.tuning == "full":
                continue
            if server in self._first_gaps:
                is_suspect = gap > 2 * self._first_gaps[server] + LEAST_DRIFT
            else:  # With an adapter that has already trained, this gap may be more than rounding.
                self._first_gaps[server] = gap
                is_suspect = gap > LEAST_DRIFT and _has_trained(weights.folder)
            if is_suspect:
                self._check_applied(server, question, outputs)
        return probe

    def _check_applied(
        self, server: Server, question: Question, outputs: Sequence[ModelOutput]
    ) -> None:
        """Refuse a server that ignores the adapter, as vLLM does if it does not know its layers."""
        (bare,) = self._ask([server], None, question)
        if [output.logprobs for output in bare] == [output.logprobs for output in outputs]:
            raise UsageError(
                f"The server at {server.url} takes the adapter, but writes just as it does without "
                "it. Upgrade vLLM, or use tuning=full, or sample in the trainer."
            )

    def _ask(
        self, servers: Sequence[Server], weights: WeightVersion | None, question: Question
    ) -> list[list[ModelOutput]]:
        """Return each server's answers to the probe's question."""
        input, params, count = question
        jobs = {server: [Request(input, params) for _ in range(count)] for server in servers}
        for server, job in jobs.items():
            self._dispatcher.put(server, weights, job)
        try:
            return [[request.result() for request in job] for job in jobs.values()]
        finally:
            for request in chain(*jobs.values()):
                request.cancel()


def _jobs(requests: Sequence[Request]) -> Iterator[list[Request]]:
    """Yield runs of requests that differ only in consecutive indices. Each is one HTTP request."""

    def run_of(numbered: tuple[int, Request]) -> object:
        number, request = numbered
        return request.input, replace(request.params, index=request.params.index - number)

    for _, run in groupby(enumerate(requests), run_of):
        yield [request for _, request in run]


def _has_trained(adapter: Path) -> bool:
    return any(
        x.any() for name, x in read_tensors(adapter / PEFT_WEIGHTS).items() if "lora_B" in name
    )


def _clean_up(dispatcher: Dispatcher, servers: Sequence[Server], folder: Path) -> None:
    for request in dispatcher.requests:
        request.cancel()
    shutil.rmtree(folder, ignore_errors=True)
    for server in servers:
        server.close()
