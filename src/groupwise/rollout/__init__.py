"""Models that only answer, here or on a server: the judge, the auxiliary, and `eval`'s subject."""

from groupwise.config import Config
from groupwise.rollout.inference import InferenceClient, SamplingParams
from groupwise.rollout.local import LocalModel

__all__ = ["InferenceClient", "SamplingParams", "open_client"]


def open_client(config: Config, url: str | None) -> InferenceClient:
    """`config.model`, loaded here or, with `url`, as that server's name for a model."""
    if url is None:
        return LocalModel(config)
    from groupwise.rollout.served import ServedModel  # httpx takes a while to import.

    return ServedModel(config, url)
