"""Any back end, with servers in place of its own sampler."""

from collections.abc import Sequence
from dataclasses import replace

from groupwise.backends.protocols import Backend
from groupwise.backends.vllm import refuse_unservable
from groupwise.backends.vllm.sampler import ServedSampler
from groupwise.backends.vllm.server import Server
from groupwise.config import Config
from groupwise.errors import UsageError
from groupwise.system import launched


def connect(spec: Config) -> list[Server]:
    """Connect to the run's servers, and check them as far as is possible without the model."""
    refuse_unservable(spec)
    urls = spec.sampler_urls or launched.server_urls()
    if not urls:
        raise UsageError(
            "Only `train` and `check` start a server for sampler_devices_fraction. Start one "
            "yourself, and give sampler_urls instead."
        )
    if len({url.removesuffix("/v1") for url in urls}) < len(urls):
        raise UsageError(
            "sampler_urls names a server twice. For more work at once, raise server_concurrency."
        )
    servers = [Server(url, spec) for url in urls]
    is_cut = (spec.top_k or spec.top_p < 1) and any(server.reports_processed for server in servers)
    if is_cut and spec.beta and spec.kl_penalty == "reward":
        raise UsageError(
            "The servers report log-probabilities after top_k and top_p, which would inflate a KL "
            "that is taken from the reward. Use kl_penalty=loss, or leave those two unset."
        )
    return servers


def served(backend: Backend, servers: Sequence[Server], config: Config) -> Backend:
    """Return `backend` with the servers as its sampler, held to the shortest of their contexts."""
    info, count = backend.info, len(servers)
    where = f"{count} vLLM servers" if count > 1 else f"vLLM at {servers[0].url}"
    ahead = ", a batch ahead" * config.overlap_sampling
    limits = (info.context_length, *(server.context_length for server in servers))
    info = replace(
        info,
        description=f"{info.description}; sampled by {where}{ahead}",
        context_length=min(filter(None, limits)),
        caches_turns=True,
        refuses_images="vLLM servers are sent only text. Let the trainer sample instead.",
    )
    return replace(
        backend, info=info, sampler=ServedSampler(backend, servers, config, config.output)
    )
