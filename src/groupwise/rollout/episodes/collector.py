"""Groups of episodes. To the learner, each is one completion with masked spans."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from groupwise.backends.common.packing import common_length
from groupwise.backends.sampler import Sampler
from groupwise.config import EpisodeOptions, ModelSpec
from groupwise.errors import GraderError
from groupwise.rollout.collector import Collector, PendingGroups
from groupwise.rollout.episodes.driver import play_together
from groupwise.rollout.episodes.episode import Episode
from groupwise.rollout.episodes.protocol import ToolProtocol
from groupwise.rollout.episodes.result_images import ResultImages
from groupwise.rollout.episodes.toolbox import Toolbox
from groupwise.rollout.inference import GroupParams
from groupwise.rollout.rendering import Prompt, Renderer
from groupwise.types import (
    Group,
    Image,
    ModelInfo,
    Problem,
    Progress,
)

log = logging.getLogger(__name__)

HELD_OUT_SEEDS = 2**24
"""Environments get seeds below this in evaluation, and from this upward in training."""

Member = tuple[Episode, Prompt]


class EpisodeCollector(Collector):
    """Samples groups of episodes, in which the model calls tools over several turns."""

    def __init__(
        self,
        spec: ModelSpec,
        options: EpisodeOptions,
        renderer: Renderer,
        sampler: Sampler,
        info: ModelInfo,
        toolbox: Toolbox,
        episodes_per_step: int,
    ) -> None:
        super().__init__(spec, renderer, sampler, info)
        self._options, self._toolbox = options, toolbox
        self._protocol = ToolProtocol(renderer, self.stop.ids, spec.reasoning_tag)
        self._protocol.check(has_user_turns=any(p.has_user_turns for p in toolbox.pools.values()))
        self.stop = replace(self.stop, ids=self._protocol.stop_ids)
        self._result_images = ResultImages(renderer.images, info.refuses_images)
        self._has_warned = False
        renderer.tools_for = toolbox.schemas
        if toolbox.pools:  # A server may allow only as many sessions as a step needs.
            self.most_at_once = episodes_per_step

    def start(self, prompts: Sequence[Prompt], params: GroupParams) -> PendingGroups:
        return partial(self._collect, [prompt.problem for prompt in prompts], params)

    def _collect(
        self, problems: Sequence[Problem], params: GroupParams, progress: Progress
    ) -> list[Group]:
        self._begin_batch(params)
        for pool in self._toolbox.pools.values():
            pool.reclaim()
        groups = []
        for number, problem in enumerate(problems):
            seed = group_seed(self._spec.seed, params, number)
            groups.append(self._reset(problem, seed, params.count))
            progress(0, 0.0)
        playing = [
            episode.play(
                self._sampler, prompt, self._sampling_params(prompt, params, number, index)
            )
            for number, members in enumerate(groups)
            for index, (episode, prompt) in enumerate(members)
        ]
        play_together(playing, self._sampler, progress)
        self._sampler.release()  # Only here is it known that no turn will be continued.
        return [self._group(members, params.policy_version) for members in groups]

    def _reset(self, problem: Problem, seed: int, count: int) -> list[Member]:
        """Return `count` new episodes with their prompts. One whose reset fails is already over."""
        members, prompts = [], dict[str, Prompt]()
        for _ in range(count):
            episode = Episode(
                problem, self._toolbox, self._protocol, self._result_images, self._options
            )
            if (observation := episode.reset(seed)) not in prompts:
                observed = _with_observation(problem, observation, episode.images_in(observation))
                (prompts[observation],) = self._encode([observed])
            if not self._fits(prompts[observation]):
                episode.fail(GraderError("What reset returned makes the prompt too long."))
            members.append((episode, prompts[observation]))
        differ = len({prompt.input for episode, prompt in members if not episode.failure}) > 1
        if differ and not self._has_warned:
            self._has_warned = True
            log.warning(
                "reset gives the episodes of one group different prompts, so their rewards do not "
                "compare. Draw the problem from its seed argument."
            )
        return members

    def _group(self, members: Sequence[Member], policy_version: int) -> Group:
        """Return finished episodes as a group, whose prompt is the prefix that all theirs share.

        The rest of an episode's prompt becomes a masked start of its completion.
        """
        played = [prompt for episode, prompt in members if episode.trajectory.calls]
        first = (played or [members[0][1]])[0]
        keys = first.input.keys
        length = min((common_length(keys, p.input.keys) for p in played), default=len(keys))
        shared = first.input.prefix(min(length, self._longest_prompt or length))
        completions = []
        for episode, _ in members:
            transcript = episode.transcript()
            completions.append(
                replace(
                    episode.trajectory.completion(shared, policy_version),
                    finish_reason="length" if transcript.ending == "length" else "stop",
                    text=self._final_text(episode, first.prefill),
                    transcript=transcript,
                )
            )
        return Group(first.problem, shared.ids, tuple(completions), first.prefill, shared.media)

    def _final_text(self, episode: Episode, opened_tag: str) -> str:
        """Return the last turn's text without its tool calls. Built-in rewards read this."""
        if not (calls := episode.trajectory.calls):
            return ""
        if (text := episode.text_before_calls) is None:
            return self._renderer.reply(calls[-1].output.ids, calls[-1].input.ids)
        return f"</{self._spec.reasoning_tag}>" * bool(opened_tag and text) + text


def group_seed(run_seed: int, params: GroupParams, number: int) -> int:
    """Return the seed that an environment or an agent gets for the batch's problem `number`."""
    if params.is_training:
        generator = np.random.default_rng((run_seed, *params.stream, number))
        return int(generator.integers(HELD_OUT_SEEDS, 2**31))
    # Go by the row's position, since rows with the same prompt may be different problems.
    return (params.stream[1] + number) % HELD_OUT_SEEDS


def _with_observation(problem: Problem, observation: str, images: Sequence[Image]) -> Problem:
    """Return the problem with `reset`'s text appended to its last message, as TRL does it."""
    problem = replace(problem, images=tuple(dict.fromkeys([*problem.images, *images])))
    if isinstance(problem.prompt, str):
        return replace(problem, prompt=problem.prompt + observation)
    *earlier, last = problem.prompt
    return replace(problem, prompt=[*earlier, last | {"content": last["content"] + observation}])
