"""The `Sampler` of vLLM servers: publish the policy if it is new, check it, and ask."""

import shutil
import tempfile
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from groupwise.backends.common.adapters import PEFT_WEIGHTS
from groupwise.backends.common.scheduling import TokenSequence
from groupwise.backends.common.tensor_files import read_tensors
from groupwise.backends.protocols import Backend, Pending
from groupwise.backends.vllm.probe import Probe, question
from groupwise.backends.vllm.request_batch import RequestBatch
from groupwise.backends.vllm.server import Server, WeightVersion
from groupwise.config import Config
from groupwise.errors import UsageError
from groupwise.types import Completion, Request, Sampling

LEAST_DRIFT = 0.005
"""In mean log-probability, between the learner and a server, beyond what they began with."""


class ServedSampler:
    """Only `start` calls the back end, so only from its caller's thread."""

    def __init__(self, backend: Backend, servers: Sequence[Server], config: Config) -> None:
        self._model, self._learner = backend.model, backend.learner
        self._servers, self._config, self._vocabulary = servers, config, backend.info.vocabulary
        self._published: WeightVersion | None = None
        self._first_gaps: dict[Server, float] = {}
        self._batches: list[RequestBatch] = []
        # Named as a run's scratch folders are, so that a resume sweeps what a killed run left.
        home = Path(config.output or tempfile.gettempdir()).expanduser().resolve()
        self._folder = home / f".published-{uuid.uuid4().hex[:12]}.partial"
        # A `Trainer` is never closed, so this also runs when it is dropped, or at exit.
        self._clean_up = weakref.finalize(self, _clean_up, self._batches, servers, self._folder)

    def start(self, requests: Sequence[Request], sampling: Sampling) -> Pending:
        if not requests:
            return lambda progress: []
        version = sampling.policy_version
        self._batches[:] = [batch for batch in self._batches if batch.is_under_way]
        if self._published is None or self._published.version != version:
            for batch in self._batches:  # Each completion is to come from one policy.
                batch.wait()
            self._publish(version, requests[0])
        batch = self._ask(self._servers, self._published, requests, sampling)
        return lambda progress: [
            [_completion(sequence) for sequence in group] for group in batch.wait(progress)
        ]

    def close(self) -> None:
        self._clean_up()

    def _publish(self, version: int, like: Request) -> None:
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
        request, sampling = question(like, self._config.temperature)
        written = self._ask(servers, weights, [request] * len(servers), sampling).wait()
        every = [sequence for sequences in written for sequence in sequences]
        probe = Probe.of(every, self._model, self._vocabulary)
        for server, sequences in zip(servers, written, strict=True):
            gap = probe.check(sequences, server.url)
            if not weights or self._config.tuning == "full":
                continue
            if server in self._first_gaps:
                is_suspect = gap > 2 * self._first_gaps[server] + LEAST_DRIFT
            else:  # With an adapter that has already trained, this gap may be more than rounding.
                self._first_gaps[server] = gap
                is_suspect = gap > LEAST_DRIFT and _has_trained(weights.folder)
            if is_suspect:
                self._check_applied(server, sequences)
        return probe

    def _check_applied(self, server: Server, written: Sequence[TokenSequence]) -> None:
        """vLLM accepts an adapter whose names it does not know, and samples from the base."""
        (bare,) = self._ask([server], None, [written[0].request], written[0].sampling).wait()
        if [each.logprobs for each in bare] == [each.logprobs for each in written]:
            raise UsageError(
                f"The server at {server.url} takes the adapter, but writes just as it does without "
                "it. Upgrade vLLM, or use tuning=full, or sample in the trainer."
            )

    def _ask(
        self,
        servers: Sequence[Server],
        weights: WeightVersion | None,
        requests: Sequence[Request],
        sampling: Sampling,
    ) -> RequestBatch:
        batch = RequestBatch(servers, weights, requests, sampling, self._config.server_concurrency)
        self._batches.append(batch)
        return batch


def _has_trained(adapter: Path) -> bool:
    return any(
        x.any() for name, x in read_tensors(adapter / PEFT_WEIGHTS).items() if "lora_B" in name
    )


def _completion(sequence: TokenSequence) -> Completion:
    return replace(sequence.completion(), sampler_logprobs=tuple(sequence.logprobs))


def _clean_up(batches: Sequence[RequestBatch], servers: Sequence[Server], folder: Path) -> None:
    for batch in batches:
        batch.abandon()
    shutil.rmtree(folder, ignore_errors=True)
    for server in servers:
        server.close()
