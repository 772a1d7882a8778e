"""Problems in, groups of completions out: where text meets the sampler."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from groupwise.backends import load_model
from groupwise.backends.common.model import LocalModel, LocalSampler
from groupwise.backends.protocols import Sampler
from groupwise.config import ModelSpec
from groupwise.errors import GraderError, UsageError
from groupwise.rollout.inference import SamplingParams
from groupwise.rollout.rendering import Prompt, Renderer
from groupwise.types import Group, ModelInfo, Problem, Progress, Request, Sampling, no_progress

log = logging.getLogger(__name__)

PendingGroups = Callable[[Progress], list[Group]]


def load_with_renderer(spec: ModelSpec) -> tuple[LocalModel, Renderer]:
    renderer = Renderer(spec)
    return load_model(spec.replace(tokenizer=renderer.tokenizer)), renderer  # Its probe reads text.


class Collector:
    """Also the `InferenceClient` of a model in this process."""

    def __init__(
        self, spec: ModelSpec, renderer: Renderer, sampler: Sampler, info: ModelInfo
    ) -> None:
        self._spec, self._renderer, self._sampler = spec, renderer, sampler
        self._stop = renderer.stop_rule(info.stop_ids, spec.stop)
        self._context = context = info.context_length
        limits = (spec.max_prompt_length, context and context - 1)
        self._longest_prompt = min(filter(None, limits), default=None)

    @classmethod
    def load(cls, spec: ModelSpec) -> "Collector":
        model, renderer = load_with_renderer(spec)
        return cls(spec, renderer, LocalSampler(model), model.info)

    def prompts(self, problems: Sequence[Problem], *, drop_long: bool = False) -> list[Prompt]:
        """Encode problems. One that is too long is refused or dropped, and never cut."""
        prompts, limit = self._renderer.encode(problems), self._longest_prompt
        if not all(prompt.ids for prompt in prompts):
            raise UsageError("A prompt has no tokens. Check the tokenizer and the chat template.")
        kept = list(filter(self._fits, prompts))
        if len(kept) < len(prompts):
            longest = max(len(prompt.ids) for prompt in prompts)
            fact = (
                f"{len(prompts) - len(kept)} of {len(prompts)} prompts are longer than {limit} "
                f"tokens (the longest has {longest})"
            )
            if not (kept and drop_long):
                raise UsageError(
                    f"{fact}. Shorten them, or raise max_prompt_length if the model allows."
                )
            log.warning("%s, and are left out.", fact)
        return kept

    def usable(self, problems: Sequence[Problem]) -> list[Problem]:
        return [prompt.problem for prompt in self.prompts(problems, drop_long=True)]

    def room(self, prompt: Prompt, max_tokens: int) -> int:
        """`max_tokens`, or as many as the model's context has left after the prompt."""
        return min(max_tokens, self._context - len(prompt.ids)) if self._context else max_tokens

    def start(self, prompts: Sequence[Prompt], params: SamplingParams) -> PendingGroups:
        """Ask for a group of completions of each prompt."""
        spec, stop = self._spec, self._stop
        requests = [
            Request(
                prompt.ids, self.room(prompt, params.max_tokens), (spec.seed, *params.stream, i)
            )
            for i, prompt in enumerate(prompts)
        ]
        sampling = Sampling(
            params.count,
            params.temperature,
            is_finished=stop,
            top_k=spec.top_k if params.top_k is None else params.top_k,
            top_p=params.top_p or spec.top_p,
            to_learn=params.to_learn,
            stop_ids=stop.ids,
            stop_strings=stop.strings,
            policy_version=params.policy_version,
        )
        pending = self._sampler.start(requests, sampling)
        return lambda progress: [
            Group(
                prompt.problem,
                prompt.ids,
                tuple(replace(each, text=self._renderer.reply(each.ids)) for each in completions),
                prompt.prefill,
            )
            for prompt, completions in zip(prompts, pending(progress), strict=True)
        ]

    def generate(
        self, problems: Sequence[Problem], params: SamplingParams, progress: Progress = no_progress
    ) -> list[Group | GraderError]:
        prompts = self._renderer.encode(problems)
        groups = iter(self.start(list(filter(self._fits, prompts)), params)(progress))
        too_long = GraderError("The prompt is longer than the model's context.")
        return [next(groups) if self._fits(prompt) else too_long for prompt in prompts]

    def _fits(self, prompt: Prompt) -> bool:
        return self._longest_prompt is None or len(prompt.ids) <= self._longest_prompt
