"""From problems to completions: prompts, the collector, and clients for models that only answer."""

from groupwise.backends.sampler import Sampler
from groupwise.config import AssistantOptions, Config, ModelSpec, ToolSpec
from groupwise.errors import UsageError
from groupwise.rollout.collector import Collector, load_with_renderer
from groupwise.rollout.episodes.collector import EpisodeCollector
from groupwise.rollout.episodes.toolbox import Toolbox
from groupwise.rollout.inference import GroupParams, InferenceClient
from groupwise.rollout.rendering import Renderer
from groupwise.types import ModelInfo

__all__ = [
    "GroupParams",
    "InferenceClient",
    "load_collector",
    "make_collector",
    "open_client",
    "open_toolbox",
]


def open_client(spec: ModelSpec, url: str | None, options: AssistantOptions) -> InferenceClient:
    """Return a client for `spec.model`: loaded here or, with `url`, as named on that server."""
    if url is None:
        return load_collector(spec)
    if spec.has_episodes:
        raise UsageError("Episodes need the model in this process. Leave --url out.")
    if spec.response_format:
        raise UsageError(
            "response_format needs the model in this process. Leave --url out or, to measure the "
            "server as it is, give response_format=null."
        )
    from groupwise.rollout.served import ServedModel  # The SDK takes a second to import.

    return ServedModel(spec, url, options)


def open_toolbox(spec: ModelSpec) -> Toolbox | None:
    """Start the tools and environments that `spec` names. Return None if it names none."""
    return Toolbox(spec) if isinstance(spec, ToolSpec) and spec.has_episodes else None


def load_collector(spec: ModelSpec) -> Collector:
    """Load the model, with its tokenizer and any tools, for sampling only."""
    toolbox, (model, renderer) = open_toolbox(spec), load_with_renderer(spec)
    return make_collector(spec, renderer, model.sampler, model.info, toolbox)


def make_collector(
    spec: ModelSpec, renderer: Renderer, sampler: Sampler, info: ModelInfo, toolbox: Toolbox | None
) -> Collector:
    """Return a collector of episodes if there is a toolbox, and otherwise of single replies."""
    if toolbox and isinstance(spec, Config):
        episodes_per_step = spec.groups_per_step * spec.group_size
        return EpisodeCollector(spec, spec, renderer, sampler, info, toolbox, episodes_per_step)
    return Collector(spec, renderer, sampler, info)
