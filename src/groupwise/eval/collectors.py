"""Choose the collector for a run's options: of single replies, of episodes, or of an agent's."""

from groupwise.agent.collector import AgentCollector
from groupwise.agent.pool import Agent
from groupwise.backends.sampler import Sampler
from groupwise.config import Config, ModelSpec, ToolSpec
from groupwise.rollout.collector import Collector, load_with_renderer
from groupwise.rollout.episodes.collector import EpisodeCollector
from groupwise.rollout.episodes.toolbox import Toolbox
from groupwise.rollout.rendering import Renderer
from groupwise.types import ModelInfo

Harness = Toolbox | Agent
"""What stands around the model in an episode."""


def open_harness(spec: ModelSpec) -> Harness | None:
    """Start the agent, or the tools and environments, that `spec` names, if it names any."""
    if not (isinstance(spec, ToolSpec) and spec.has_episodes):
        return None
    return Toolbox(spec) if spec.agent is None else Agent(spec)


def load_collector(spec: ModelSpec) -> Collector:
    """Load the model, with its tokenizer and any harness, for sampling only."""
    harness, (model, renderer) = open_harness(spec), load_with_renderer(spec)
    return make_collector(spec, renderer, model.sampler, model.info, harness)


def make_collector(
    spec: ModelSpec, renderer: Renderer, sampler: Sampler, info: ModelInfo, harness: Harness | None
) -> Collector:
    if not (harness and isinstance(spec, Config)):
        return Collector(spec, renderer, sampler, info)
    if isinstance(harness, Agent):
        return AgentCollector(spec, spec, renderer, sampler, info, harness)
    episodes_per_step = spec.groups_per_step * spec.group_size
    return EpisodeCollector(spec, spec, renderer, sampler, info, harness, episodes_per_step)
