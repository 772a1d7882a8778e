"""Problems in, groups of completions out: where text meets the sampler."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from groupwise.backends import load_backend
from groupwise.backends.protocols import Progress, no_progress
from groupwise.config import Config
from groupwise.distributed.group import WorkerGroup
from groupwise.errors import UsageError
from groupwise.rollout.rendering import Prompt, Renderer, load_tokenizer
from groupwise.types import Group, Problem, Request, Sampling

log = logging.getLogger(__name__)

PendingGroups = Callable[[Progress], list[Group]]


class Collector:
    """A loaded model with its prompt format."""

    def __init__(
        self, config: Config, *, training: bool, workers: WorkerGroup | None = None
    ) -> None:
        if config.model is None:
            raise UsageError("There is no model. Give model: a Hub name or a folder.")
        self._config = config
        self.renderer = Renderer(load_tokenizer(config), config, config)
        loaded = config.replace(tokenizer=self.renderer.tokenizer)  # The start-up probe reads text.
        self.backend = load_backend(loaded, training=training, workers=workers)
        self._stop = self.renderer.stop_rule(self.backend.stop_ids, config.stop)
        if workers:
            workers.introduce(self._stop)
        context = self.backend.context_length
        limits = (config.max_prompt_length, context and context - 1)
        self._longest_prompt = min(filter(None, limits), default=None)

    def prompts(self, problems: Sequence[Problem], *, drop_long: bool = False) -> list[Prompt]:
        """Encode problems. One that is too long is refused or dropped, and never cut."""
        prompts, limit = self.renderer.encode(problems), self._longest_prompt
        if not all(prompt.ids for prompt in prompts):
            raise UsageError("A prompt has no tokens. Check the tokenizer and the chat template.")
        kept = list(filter(self.fits, prompts))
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

    def fits(self, prompt: Prompt) -> bool:
        return self._longest_prompt is None or len(prompt.ids) <= self._longest_prompt

    def room(self, prompt: Prompt, max_tokens: int) -> int:
        """`max_tokens`, or as many as the model's context has left after the prompt."""
        context = self.backend.context_length
        return min(max_tokens, context - len(prompt.ids)) if context else max_tokens

    def sample(
        self, prompts: Sequence[Prompt], *, progress: Progress = no_progress, **how: Any
    ) -> list[Group]:
        """Sample a group for each prompt. The keywords are those of `start`."""
        return self.start(prompts, **how)(progress)

    def start(
        self,
        prompts: Sequence[Prompt],
        *,
        count: int,
        temperature: float,
        max_tokens: int,
        top_k: int | None = None,
        top_p: float | None = None,
        stream: tuple[int, int] = (0, 0),
        to_learn: bool = False,
    ) -> PendingGroups:
        """Ask for a group for each prompt. Calls with the same `stream` draw the same numbers."""
        config, stop = self._config, self._stop
        requests = [
            Request(prompt.ids, self.room(prompt, max_tokens), (config.seed, *stream, index))
            for index, prompt in enumerate(prompts)
        ]
        cuts = config.top_k if top_k is None else top_k, top_p or config.top_p
        sampling = Sampling(count, temperature, stop, *cuts, to_learn, stop.ids, stop.strings)
        pending = self.backend.sampler.start(requests, sampling)
        return lambda progress: [
            Group(
                prompt.problem,
                prompt.ids,
                tuple(replace(each, text=self.renderer.reply(each.ids)) for each in completions),
                prompt.prefill,
            )
            for prompt, completions in zip(prompts, pending(progress), strict=True)
        ]
