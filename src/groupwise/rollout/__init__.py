"""From problems to completions: prompts, the collector, and clients for models that only answer."""

from groupwise.config import AssistantOptions, ModelSpec
from groupwise.errors import UsageError
from groupwise.rollout.collector import Collector, load_with_renderer
from groupwise.rollout.inference import GroupParams, InferenceClient

__all__ = ["GroupParams", "InferenceClient", "open_client"]


def open_client(spec: ModelSpec, url: str | None, options: AssistantOptions) -> InferenceClient:
    """Return a client for `spec.model`'s single replies: loaded here or, with `url`, served."""
    if url is None:
        model, renderer = load_with_renderer(spec)
        return Collector(spec, renderer, model.sampler, model.info)
    if spec.has_episodes:
        raise UsageError("Episodes need the model in this process. Leave --url out.")
    if spec.response_format:
        raise UsageError(
            "response_format needs the model in this process. Leave --url out or, to measure the "
            "server as it is, give response_format=null."
        )
    from groupwise.rollout.served import ServedModel  # The SDK takes a second to import.

    return ServedModel(spec, url, options)
