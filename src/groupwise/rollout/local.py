"""A `InferenceClient` in this process, with training's own sampler and prompts."""

from collections.abc import Sequence

from groupwise.backends.protocols import Progress, no_progress
from groupwise.config import Config
from groupwise.errors import GraderError
from groupwise.rollout.collector import Collector
from groupwise.rollout.inference import SamplingParams
from groupwise.types import Group, Problem


class LocalModel:
    def __init__(self, config: Config) -> None:
        self._collector = Collector(config, training=False)

    def usable(self, problems: Sequence[Problem]) -> list[Problem]:
        return [prompt.problem for prompt in self._collector.prompts(problems, drop_long=True)]

    def answer(
        self, problems: Sequence[Problem], asking: SamplingParams, progress: Progress = no_progress
    ) -> list[Group | GraderError]:
        collector = self._rollouts
        prompts = collector.renderer.encode(problems)
        groups = collector.sample(
            list(filter(collector.fits, prompts)),
            count=asking.count,
            temperature=asking.temperature,
            max_tokens=asking.max_tokens,
            stream=(0, asking.stream),
            progress=progress,
        )
        too_long = GraderError("The prompt is longer than the model's context.")
        return [groups.pop(0) if collector.fits(prompt) else too_long for prompt in prompts]
