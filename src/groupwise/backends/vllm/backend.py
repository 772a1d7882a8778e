"""Any back end, with servers in place of its own sampler."""

import logging
from collections.abc import Sequence

from groupwise.backends.protocols import Backend, Learner
from groupwise.backends.vllm import refuse_unservable
from groupwise.backends.vllm.sampler import ServedSampler
from groupwise.backends.vllm.server import Server
from groupwise.config import Config
from groupwise.errors import UsageError
from groupwise.system import launched
from groupwise.types import Logprobs, Shape, TargetGroup

log = logging.getLogger(__name__)


def connect(config: Config) -> list[Server]:
    """The run's servers, checked as far as they can be without the model."""
    refuse_unservable(config)
    urls = config.sampler_urls or launched.server_urls()
    if not urls:
        raise UsageError(
            "Only `train` and `check` start a server for sampler_devices_fraction. Start one "
            "yourself, and give sampler_urls instead."
        )
    if len({url.removesuffix("/v1") for url in urls}) < len(urls):
        raise UsageError(
            "sampler_urls names a server twice. For more work at once, raise server_concurrency."
        )
    servers = [Server(url, config) for url in urls]
    if (config.top_k or config.top_p < 1) and any(each.reports_processed for each in servers):
        log.warning(
            "The servers report log-probabilities after top_k and top_p. So each token is weighted "
            "by the probability that the cut kept, and that shows in mismatch."
        )
    return servers


class ServedBackend:
    def __init__(self, backend: Backend, servers: Sequence[Server], config: Config) -> None:
        self._backend, self._servers, self._config = backend, servers, config
        self.sampler = ServedSampler(backend, servers, config, _vocabulary(config))

    @property
    def learner(self) -> Learner:
        return self._backend.learner

    @property
    def context_length(self) -> int:
        limits = (self._backend.context_length, *(each.context_length for each in self._servers))
        return min(filter(None, limits))

    @property
    def stop_ids(self) -> frozenset[int]:
        return self._backend.stop_ids

    @property
    def dtype(self) -> str:
        return self._backend.dtype

    def logprobs(self, groups: Sequence[TargetGroup]) -> Logprobs:
        return self._backend.logprobs(groups)

    def describe(self) -> str:
        count = len(self._servers)
        servers = f"{count} vLLM servers" if count > 1 else f"vLLM at {self._servers[0].url}"
        ahead = ", a batch ahead" * self._config.overlap_sampling
        return f"{self._backend.describe()}; sampled by {servers}{ahead}"

    def plan(self, training: Shape, evaluation: Shape | None = None) -> str:
        return self._backend.plan(training, evaluation)  # Its planner knows that servers sample.

    def peak_memory(self) -> int:
        return self._backend.peak_memory()


def _vocabulary(config: Config) -> int:
    from transformers import AutoConfig  # Takes seconds to import.

    model = config.model
    settings = AutoConfig.from_pretrained(model) if isinstance(model, str) else model.config
    return int(settings.get_text_config().vocab_size)
