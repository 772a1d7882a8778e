"""Groups of episodes. To the learner, each is one completion with masked spans."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from groupwise.backends.common.packing import common_length
from groupwise.backends.common.scheduling import start_sequences
from groupwise.backends.protocols import Sampler
from groupwise.config import Config
from groupwise.errors import GraderError
from groupwise.rollout.collector import Collector, PendingGroups
from groupwise.rollout.episodes.episode import Episode
from groupwise.rollout.episodes.protocol import ToolProtocol
from groupwise.rollout.episodes.toolbox import Toolbox
from groupwise.rollout.inference import SamplingParams
from groupwise.rollout.rendering import Prompt, Renderer
from groupwise.types import (
    Completion,
    Group,
    Index,
    ModelInfo,
    Problem,
    Progress,
    Request,
    Sampling,
)

log = logging.getLogger(__name__)

HELD_OUT_SEEDS = 2**24
"""Held-out problems take theirs from below this, and training from above."""


class EpisodeCollector(Collector):
    def __init__(
        self,
        config: Config,
        renderer: Renderer,
        sampler: Sampler,
        info: ModelInfo,
        toolbox: Toolbox,
    ) -> None:
        super().__init__(config, renderer, sampler, info)
        self._config, self._toolbox, self._pauses = config, toolbox, info.pauses
        self._protocol = ToolProtocol(renderer, self.stop.ids, config.reasoning_tag)
        self._protocol.check(has_user_turns=any(p.has_user_turns for p in toolbox.pools.values()))
        self._has_warned = False
        renderer.tools_for = toolbox.schemas
        if toolbox.pools:  # A server may allow only as many sessions as a step needs.
            self.most_at_once = config.groups_per_step * config.group_size

    def start(self, prompts: Sequence[Prompt], params: SamplingParams) -> PendingGroups:
        return partial(self._collect, [prompt.problem for prompt in prompts], params)

    def _collect(
        self, problems: Sequence[Problem], params: SamplingParams, progress: Progress
    ) -> list[Group]:
        for pool in self._toolbox.pools.values():
            pool.reclaim()
        episodes: dict[Index, Episode] = {}
        prompts: dict[Index, Prompt] = {}
        for number, problem in enumerate(problems):
            seed, encoded = self._seed(number, params), dict[str, Prompt]()
            for index in range(params.count):
                episode = Episode(problem, self._toolbox, self._protocol, self._config)
                if (said := episode.reset(seed)) not in encoded:
                    (encoded[said],) = self._encode([_with_observation(problem, said)])
                if not self._fits(encoded[said]):
                    episode.fail(GraderError("What reset returned makes the prompt too long."))
                episodes[number, index], prompts[number, index] = episode, encoded[said]
                episode.opened = encoded[said].prefill
            progress(0, 0.0)
        written = self._sample(episodes, prompts, params, progress)
        return [
            self._group([(prompts[at], episodes[at], written.get(at)) for at in places], params)
            for places in ([(n, i) for i in range(params.count)] for n in range(len(problems)))
        ]

    def _seed(self, number: int, params: SamplingParams) -> int:
        if params.is_training:
            generator = np.random.default_rng((self._config.seed, *params.stream, number))
            return int(generator.integers(HELD_OUT_SEEDS, 2**31))
        # By its place, since rows with one prompt may stand for different problems.
        return (params.stream[1] + number) % HELD_OUT_SEEDS

    def _sample(
        self,
        episodes: dict[Index, Episode],
        prompts: dict[Index, Prompt],
        params: SamplingParams,
        progress: Progress,
    ) -> dict[Index, Completion]:
        """A group shares one request, unless some environment has failed or gone its own way."""
        live = [at for at, episode in episodes.items() if not episode.failure]
        differ = any(prompts[n, i] is not prompts[n, 0] for n, i in live if (n, 0) in live)
        if differ and not self._has_warned:
            self._has_warned = True
            log.warning(
                "reset gives the episodes of one group different prompts, so their rewards do not "
                "compare. Draw the problem from its seed argument."
            )
        count = 1 if differ or len(live) < len(episodes) else params.count
        requests, sampling = self.requests(
            [prompts[at] for at in live[::count]], replace(params, count=count)
        )
        sampling = replace(
            sampling, on_turn=lambda at, *turn: episodes[live[at[0] * count + at[1]]].on_turn(*turn)
        )
        if self._pauses:
            groups = self._sampler.start(requests, sampling)(progress)
            written = [each for group in groups for each in group]
        else:
            written = _turn_by_turn(self._sampler, requests, sampling, progress)
        return dict(zip(live, written, strict=True))

    def _group(
        self, members: Sequence[tuple[Prompt, Episode, Completion | None]], params: SamplingParams
    ) -> Group:
        """Where the prompts differ, each one's own part is a masked start of its completion."""
        sound = [prompt for prompt, _, each in members if each] or [members[0][0]]
        shared = sound[0].ids[: min(common_length(sound[0].ids, each.ids) for each in sound)]
        completions = []
        for prompt, episode, sampled in members:
            transcript, last = episode.finish(sampled.ids if sampled else ())
            own = prompt.ids[len(shared) :] if sampled else (min(self.stop.ids),)
            each = sampled or Completion((), (), (), "stop", params.policy_version)
            zeros = (0.0,) * len(own)
            completions.append(
                replace(
                    each,
                    ids=own + each.ids,
                    logprobs=zeros + each.logprobs,
                    loss_mask=(False,) * len(own) + each.loss_mask,
                    sampler_logprobs=each.sampler_logprobs and zeros + each.sampler_logprobs,
                    finish_reason="length" if transcript.ending == "length" else "stop",
                    text=self._text(last, prompt.ids + each.ids, sound[0].prefill),
                    transcript=transcript,
                )
            )
        return Group(
            sound[0].problem, shared[: self._longest_prompt], tuple(completions), sound[0].prefill
        )

    def _text(self, last: Sequence[int] | str, whole: Sequence[int], opened: str) -> str:
        """Of the `last` turn, with which `whole` ends."""
        if isinstance(last, str):
            return f"</{self._config.reasoning_tag}>" * bool(opened and last) + last
        return self._renderer.reply(last, whole[: len(whole) - len(last)])


def _with_observation(problem: Problem, said: str) -> Problem:
    """It joins the last message with no separator, as in TRL."""
    if isinstance(problem.prompt, str):
        return replace(problem, prompt=problem.prompt + said)
    *earlier, last = problem.prompt
    return replace(problem, prompt=[*earlier, last | {"content": last["content"] + said}])


def _turn_by_turn(
    sampler: Sampler, requests: Sequence[Request], sampling: Sampling, progress: Progress
) -> list[Completion]:
    """For a sampler that cannot pause: each turn is a request, with all before it as the prompt."""
    every = [each for group in start_sequences(requests, sampling) for each in group]
    active, one_turn, is_served = every, replace(sampling, on_turn=None, to_learn=False), False
    while active:
        turns = [each for group in sampler.start(requests, one_turn)(progress) for each in group]
        is_served = turns[0].sampler_logprobs is not None
        for sequence, turn in zip(active, turns, strict=True):
            for token, logprob in zip(turn.ids, turn.logprobs, strict=True):
                sequence.append(token, logprob)
        while paused := [each for each in active if each.interlude and not each.wake(0)]:
            paused[0].wake(0.05)
            progress(0, 0.0)
        active, one_turn = (
            [each for each in active if not each.finish_reason],
            replace(one_turn, count=1),
        )
        requests = [
            Request(
                each.request.prompt_ids + tuple(each.ids),
                each.request.max_tokens - len(each.ids),
                (*each.request.seed, each.index, len(each.ids)),
            )
            for each in active
        ]
    written = [each.completion() for each in every]
    return (
        [replace(each, sampler_logprobs=each.logprobs) for each in written]
        if is_served
        else written
    )
