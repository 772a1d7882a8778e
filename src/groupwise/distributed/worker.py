"""What one rank holds. Its methods are all that rank 0 can call on it, by name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from groupwise.backends import load_backend
from groupwise.config import Config, ModelSpec
from groupwise.errors import UsageError
from groupwise.rewards.protocol import Context
from groupwise.rewards.scores import Score
from groupwise.rollout.constraints import Constraints
from groupwise.rollout.rendering import Renderer
from groupwise.rollout.tokenizer import check_vocabulary
from groupwise.runs.resolve import resolve
from groupwise.tasks.registry import load_grader
from groupwise.types import Group, ModelInput, ModelOutput, Progress, SamplingParams


class Worker:
    def __init__(self, config: Config, *, among_ranks: bool) -> None:
        self.grader = load_grader(config)
        self.renderer = renderer = Renderer(config)
        loaded = config.replace(tokenizer=renderer.tokenizer)  # The start-up probe reads text.
        self.backend = backend = load_backend(
            loaded, among_ranks=among_ranks, teacher=_teacher(loaded)
        )

        self._constraints = Constraints(renderer, backend.info.stop_ids)

        learner, planner = backend.learner, backend.planner
        self.logprobs = backend.model.logprobs
        self.reference_logprobs = backend.reference and backend.reference.logprobs
        self.teacher_logprobs = backend.teacher and backend.teacher.logprobs
        self.release_cache = backend.sampler.release
        self.restart = learner.restart
        self.forward_backward = learner.forward_backward
        self.optimizer_step = learner.optimizer_step
        self.save_state, self.load_state = learner.save_state, learner.load_state
        self.save_result = learner.save_result
        self.describe_plan, self.peak_memory = planner.describe, planner.peak_memory

    def sample(
        self, requests: Sequence[tuple[ModelInput, SamplingParams]], progress: Progress
    ) -> list[ModelOutput]:
        """Return the requests' outputs. Stop strings and constraints use this rank's tokenizer."""

        def local(params: SamplingParams) -> SamplingParams:
            stop, sent = replace(params.stop, decode=self.renderer.decode), params.constraint
            constraint = sent and self._constraints.of_grammar(sent.grammar)
            return replace(params, stop=stop, constraint=constraint)

        sampler = self.backend.sampler
        submitted = [sampler.submit(input, local(params)) for input, params in requests]
        return sampler.wait(submitted, progress)

    def score(
        self, groups: Sequence[Group], context: Context
    ) -> list[tuple[Sequence[Score], dict[str, list[float]]]]:
        """Return each group's scores. The metrics that rewards logged come with the first group."""
        local = replace(context, metrics={}, columns={})
        scores = self.grader.score(groups, local) if groups else []
        return [
            (group_scores, {} if index else local.metrics)
            for index, group_scores in enumerate(scores)
        ]

    def copy_leader(self) -> None:
        """Take rank 0's weights and optimiser state. This is only for an unsharded model."""
        cast(Any, self.backend.learner).copy_leader()

    def can_see(self, path: Path) -> bool:
        return path.exists()


def _teacher(config: Config) -> ModelSpec | None:
    """Return the spec of a teacher that runs in this process, or None if there is none.

    It has the policy's options but for its weights, so it reads the same prompts at the same
    temperature.
    """
    if (source := config.teacher) is None or config.teacher_url:
        return None
    if source is config.model and not isinstance(source, str):
        raise UsageError("teacher is the model that trains. Give a better one.")
    teacher = ModelSpec(model=source)
    if isinstance(source, str):
        named = resolve(source)
        teacher = named.run.config.replace(**named.result()) if named.run else named.spec()
    check_vocabulary(config.tokenizer, teacher, "teacher")
    weights = {name: getattr(teacher, name) for name in ("model", "adapter", "quantization")}
    return ModelSpec.replace(config, **weights)
