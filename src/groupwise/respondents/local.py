"""A `Respondent` in this process, with training's own sampler and prompts."""

from collections.abc import Sequence

from groupwise.config import Config
from groupwise.errors import GraderError
from groupwise.protocols import Progress, no_progress
from groupwise.records import Group, Problem
from groupwise.respondents.protocol import Asking
from groupwise.rollouts import Rollouts


class LocalModel:
    def __init__(self, config: Config) -> None:
        self._rollouts = Rollouts(config, training=False)

    def usable(self, problems: Sequence[Problem]) -> list[Problem]:
        return [prompt.problem for prompt in self._rollouts.prompts(problems, drop_long=True)]

    def answer(
        self, problems: Sequence[Problem], asking: Asking, progress: Progress = no_progress
    ) -> list[Group | GraderError]:
        rollouts = self._rollouts
        prompts = rollouts.codec.encode(problems)
        groups = rollouts.sample(
            list(filter(rollouts.fits, prompts)),
            count=asking.count,
            temperature=asking.temperature,
            max_tokens=asking.max_tokens,
            stream=(0, asking.stream),
            progress=progress,
        )
        too_long = GraderError("The prompt is longer than the model's context.")
        return [groups.pop(0) if rollouts.fits(prompt) else too_long for prompt in prompts]
