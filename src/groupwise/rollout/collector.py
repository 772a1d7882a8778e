"""The `Collector`, which encodes problems, submits them to the sampler, and decodes groups."""

import heapq
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from groupwise.backends import load_model
from groupwise.backends.common.model import LocalModel
from groupwise.backends.sampler import Sampler
from groupwise.config import ModelSpec
from groupwise.data.order import fixed_subset
from groupwise.data.store import batched, select
from groupwise.errors import GraderError, UsageError
from groupwise.rollout.constraints import Constraints
from groupwise.rollout.inference import GroupParams
from groupwise.rollout.rendering import Prompt, Renderer
from groupwise.rollout.trajectory import ModelCall, Trajectory
from groupwise.types import (
    Completion,
    Group,
    ModelInfo,
    ModelOutput,
    Problem,
    Progress,
    SamplingParams,
    no_progress,
)

log = logging.getLogger(__name__)

PendingGroups = Callable[[Progress], list[Group]]
"""Waits for a batch that has been started, and returns a group for each prompt."""

SURVEYED = 512
"""How many prompts `survey` tokenises at a time, and how many of the longest it returns."""


def _length(prompt: Prompt) -> int:
    return len(prompt.ids)


def load_with_renderer(spec: ModelSpec) -> tuple[LocalModel, Renderer]:
    renderer = Renderer(spec)
    # The model's start-up probe needs the tokenizer, to test it on ordinary text.
    return load_model(spec.replace(tokenizer=renderer.tokenizer)), renderer


class Collector:
    """Samples groups of single replies. It is the `InferenceClient` of a model in this process."""

    most_at_once: int | None = None

    def __init__(
        self, spec: ModelSpec, renderer: Renderer, sampler: Sampler, info: ModelInfo
    ) -> None:
        self._spec, self._renderer, self._sampler = spec, renderer, sampler
        self.stop = renderer.stop_rule(info.stop_ids, spec.stop)
        self.constraints = Constraints(renderer, info.stop_ids)
        if spec.response_format:  # What is not supported is refused before any work is done.
            self.constraints.compile(spec.response_format)
        self._training_version: int | None = None
        self._refuses_images = info.refuses_images
        self._context = context = info.context_length
        limits = (spec.max_prompt_length, context and context - 1)
        self._longest_prompt = min(filter(None, limits), default=None)

    def prompts(self, problems: Sequence[Problem], *, drop_long: bool = False) -> list[Prompt]:
        """Return the problems as prompts. One that is too long is refused or dropped, never cut."""
        prompts = self._encode(problems)
        kept, most = list(filter(self._fits, prompts)), max(map(_length, prompts), default=0)
        self._report_long(len(prompts) - len(kept), len(prompts), most, drop=drop_long)
        return kept

    def survey(
        self, problems: Sequence[Problem], sizes: NDArray[np.int64], budget: int, progress: Progress
    ) -> tuple[Sequence[Problem], list[Prompt], int]:
        """Check the lengths of a whole data set, while tokenising as little of it as possible.

        Returns the problems that fit; a sample of their prompts, which includes the longest; and
        the number of prompts that leave less than `budget` tokens of the context for a completion.

        `sizes` holds each problem's length in bytes. A prompt has no more tokens than bytes, so
        problems are tokenised from the largest down, until the rest are sure to fit.
        """
        roomy = self._context - budget if self._context and self._context > budget else None
        safe = min(filter(None, (self._longest_prompt, roomy)), default=math.inf)
        keep, longest = np.ones(len(problems), dtype=bool), list[Prompt]()
        cramped = done = overhead = most_tokens = 0
        for batch in batched(np.argsort(-sizes, kind="stable").tolist(), SURVEYED):
            if longest and sizes[batch[0]] + overhead <= safe:
                break
            places = sorted(batch)
            prompts = self._encode([problems[place] for place in places])
            for place, prompt in zip(places, prompts, strict=True):
                overhead = max(overhead, prompt.size - int(sizes[place]))  # From templates.
                keep[place] = self._fits(prompt)
                cramped += bool(keep[place]) and self.room(prompt, budget) < budget
            most_tokens = max(most_tokens, *map(_length, prompts))
            longest = heapq.nlargest(SURVEYED, [*longest, *filter(self._fits, prompts)], _length)
            progress(done := done + len(batch), 0.0)
        self._report_long(int((~keep).sum()), len(problems), most_tokens, drop=True)
        kept = select(problems, keep)
        if len(kept) > SURVEYED:  # The longest prompts alone could overstate the shared prefix.
            longest += self.prompts(fixed_subset(kept, SURVEYED))
        return kept, longest, cramped

    def image_bytes(self, problem: Problem) -> int:
        """Return what a problem's images add to its size. Refuse any that the model cannot take."""
        self._check_images([problem])
        return self._renderer.image_bytes(problem)

    def _check_images(self, problems: Sequence[Problem]) -> None:
        for problem in problems if self._refuses_images else ():
            if problem.images:
                raise UsageError(f"{problem.where} has an image, but {self._refuses_images}")

    def _encode(self, problems: Sequence[Problem]) -> list[Prompt]:
        self._check_images(problems)
        prompts = self._renderer.encode(problems)
        if not all(prompt.ids for prompt in prompts):
            raise UsageError("A prompt has no tokens. Check the tokenizer and the chat template.")
        return prompts

    def _report_long(self, count: int, total: int, longest: int, *, drop: bool) -> None:
        """Warn that `count` prompts are dropped. Raise if none may be, or none is left."""
        if not count:
            return
        fact = (
            f"{count} of {total} prompts are longer than {self._longest_prompt} tokens (the "
            f"longest has {longest})"
        )
        if count == total or not drop:
            raise UsageError(
                f"{fact}. Shorten them, lower max_image_size if they have images, or raise "
                "max_prompt_length if the model allows."
            )
        log.warning("%s, and are left out.", fact)

    def usable(self, problems: Sequence[Problem]) -> list[Problem]:
        return [prompt.problem for prompt in self.prompts(problems, drop_long=True)]

    def room(self, prompt: Prompt, max_tokens: int) -> int:
        """Return `max_tokens`, or fewer if the model's context has less room after the prompt."""
        return min(max_tokens, self._context - len(prompt.ids)) if self._context else max_tokens

    def start(self, prompts: Sequence[Prompt], params: GroupParams) -> PendingGroups:
        """Submit a group of requests for each prompt. Return the function that waits for them."""
        self._begin_batch(params)
        requests = [
            self._sampler.submit(prompt.input, self._sampling_params(prompt, params, number, index))
            for number, prompt in enumerate(prompts)
            for index in range(params.count)
        ]
        self._sampler.flush()

        def collect(progress: Progress) -> list[Group]:
            outputs = iter(self._sampler.wait(requests, progress))
            return [
                Group(
                    prompt.problem,
                    prompt.ids,
                    tuple(
                        self._reply(prompt, out, params) for out in islice(outputs, params.count)
                    ),
                    prompt.prefill,
                    prompt.media,
                )
                for prompt in prompts
            ]

        return collect

    def _begin_batch(self, params: GroupParams) -> None:
        """Empty the cache before a training step's first batch.

        What is cached decides how later work is batched, and so how it rounds. If an evaluation
        could change training in that way, a resumed run would differ from an unbroken one.
        """
        if params.is_training and params.policy_version != self._training_version:
            self._training_version = params.policy_version
            self._sampler.release()

    def _sampling_params(
        self, prompt: Prompt, params: GroupParams, number: int, index: int
    ) -> SamplingParams:
        """Return the request's parameters for completion `index` of the batch's prompt `number`."""
        spec, constraint = self._spec, None
        if spec.response_format:
            constraint = self.constraints.compile(spec.response_format, prompt.ids, prompt.prefill)
        return SamplingParams(
            max_tokens=self.room(prompt, params.max_tokens),
            temperature=params.temperature,
            top_k=spec.top_k if params.top_k is None else params.top_k,
            top_p=params.top_p or spec.top_p,
            stop=self.stop,
            seed=(spec.seed, *params.stream, number),
            index=index,
            to_learn=params.to_learn,
            policy_version=params.policy_version,
            constraint=constraint,
        )

    def _reply(self, prompt: Prompt, output: ModelOutput, params: GroupParams) -> Completion:
        trajectory = Trajectory([ModelCall(prompt.input, output)])
        return replace(
            trajectory.completion(prompt.input, params.policy_version),
            text=self._renderer.reply(output.ids, prompt.ids),
            has_channels=self._renderer.has_channels(output.ids, prompt.ids),
        )

    def generate(
        self, problems: Sequence[Problem], params: GroupParams, progress: Progress = no_progress
    ) -> list[Group | GraderError]:
        self._check_images(problems)
        prompts = self._renderer.encode(problems)
        groups = iter(self.start(list(filter(self._fits, prompts)), params)(progress))
        too_long = GraderError("The prompt is longer than the model's context.")
        return [next(groups) if self._fits(prompt) else too_long for prompt in prompts]

    def _fits(self, prompt: Prompt) -> bool:
        return self._longest_prompt is None or len(prompt.ids) <= self._longest_prompt
