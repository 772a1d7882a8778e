"""From problems to completions: prompts, the collector, and clients for models that only answer."""

from groupwise.config import AssistantOptions, ModelSpec
from groupwise.rollout.collector import Collector
from groupwise.rollout.inference import InferenceClient, SamplingParams

__all__ = ["InferenceClient", "SamplingParams", "open_client"]


def open_client(spec: ModelSpec, url: str | None, options: AssistantOptions) -> InferenceClient:
    """`spec.model`, loaded here or, with `url`, as that server's name for a model."""
    if url is None:
        return Collector.load(spec)
    from groupwise.rollout.served import ServedModel  # httpx takes a while to import.

    return ServedModel(spec, url, options)
