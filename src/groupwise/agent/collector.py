"""Groups of an agent's episodes. To the learner, each is one completion that may have branches."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import psutil
from numpy.typing import NDArray

from groupwise.agent.episode import USE_OUR_ADDRESS, AgentEpisode
from groupwise.agent.pool import Agent
from groupwise.agent.recorder import Recorder
from groupwise.backends.common.packing import common_length
from groupwise.backends.common.planner import gigabytes
from groupwise.backends.sampler import Sampler
from groupwise.config import EpisodeOptions, ModelSpec
from groupwise.data.order import fixed_subset
from groupwise.errors import UsageError, suggestion
from groupwise.rollout.collector import Collector, PendingGroups
from groupwise.rollout.episodes.collector import group_seed
from groupwise.rollout.episodes.driver import play_together
from groupwise.rollout.episodes.protocol import ToolProtocol
from groupwise.rollout.inference import GroupParams
from groupwise.rollout.rendering import Prompt, Renderer
from groupwise.serve.calls import Call
from groupwise.serve.codec import Codec
from groupwise.types import Group, ModelInfo, Problem, Progress

MOST_LOST_CALLS = 8
"""An agent that goes on after this many refused or abandoned calls is in a loop."""
SURVEYED = 2
"""How many of the largest rows, and how many others, `survey` shows to the agent."""
CHECKED_ROWS = 4096


class AgentCollector(Collector):
    """Only the agent knows what the model will read, so a problem's `Prompt` is a stand-in."""

    def __init__(
        self,
        spec: ModelSpec,
        options: EpisodeOptions,
        renderer: Renderer,
        sampler: Sampler,
        info: ModelInfo,
        agent: Agent,
    ) -> None:
        super().__init__(spec, renderer, sampler, info)
        self._options, self._agent = options, agent
        # This settles the template, so that the warm-up and the saved result write tools alike.
        self._protocol = ToolProtocol(renderer, self.stop.ids, spec.reasoning_tag)
        self.stop = replace(self.stop, ids=self._protocol.stop_ids)
        self._codec = Codec(spec, renderer, info)
        (self._stand_in,) = renderer.encode([Problem("")])
        self._has_checked_rows = False
        self.first_calls: list[Call] = []
        """Those that `survey` saw."""

    def survey(
        self, problems: Sequence[Problem], sizes: NDArray[np.int64], budget: int, progress: Progress
    ) -> tuple[Sequence[Problem], list[Prompt], int]:
        """Run the agent on a few rows as far as its first call, and return those calls' prompts."""
        self._check_rows(problems)
        largest = [problems[place] for place in np.argsort(-sizes, kind="stable")[:SURVEYED]]
        first, *rest = self._encode([*fixed_subset(problems, SURVEYED), *largest])
        params = GroupParams(budget)
        # One goes alone, so that the later workers share all that its call has imported.
        groups = [*self._play([first], params, progress, 0), *self._play(rest, params, progress, 0)]
        self._refuse_if_never_called(groups)
        prompts = []
        for prompt, (episode,) in zip([first, *rest], groups, strict=True):
            if seen := episode.recorder.first:
                self.first_calls.append(seen[0])
                prompts.append(replace(prompt, ids=seen[1].ids, media=seen[1].media))
        self._check_memory()
        return problems, prompts, 0

    def _check_memory(self) -> None:
        needed = self._agent.worker_memory() * self._agent.most_workers
        if needed > (free := psutil.virtual_memory().available):
            raise UsageError(
                f"{self._agent.most_workers} processes of the agent need {gigabytes(needed)}, but "
                f"only {gigabytes(free)} is free. Lower agent_processes."
            )

    def _encode(self, problems: Sequence[Problem]) -> list[Prompt]:
        self._check_rows(problems)
        self._check_images(problems)
        return [replace(self._stand_in, problem=problem) for problem in problems]

    def _check_rows(self, problems: Sequence[Problem]) -> None:
        """Refuse the first rows that it is given if the agent cannot take them."""
        if self._has_checked_rows or not (rows := list(islice(problems, CHECKED_ROWS))):
            return
        self._has_checked_rows = True
        if any(row.task for row in rows):
            raise UsageError("A task writes the prompt, and so does an agent. Give one of them.")
        columns = {str(name) for row in rows for name in row.columns} - {"prompt"}
        columns |= {"prompt"} if any(row.prompt for row in rows) else set()
        for name in sorted(set(self._agent.needed_columns) - columns):
            raise UsageError(
                f"The agent takes {name!r}, which is not a column of the data."
                f"{suggestion(name, columns)} It can take: {', '.join(sorted(columns))}, seed. Or "
                f"name the column that it means, as in --columns {name}=NAME."
            )

    def start(self, prompts: Sequence[Prompt], params: GroupParams) -> PendingGroups:
        return partial(self._collect, prompts, params)

    def _collect(
        self, prompts: Sequence[Prompt], params: GroupParams, progress: Progress
    ) -> list[Group]:
        self._begin_batch(params)
        groups = self._play(prompts, params, progress, self._options.max_turns)
        self._refuse_if_never_called(groups)
        warn_once = self._agent.warn_once
        for recorder in (episode.recorder for group in groups for episode in group):
            if asked := ", ".join(f"{name}={value}" for name, value in recorder.overruled.items()):
                warn_once("The agent asks for %s, but Groupwise's sampling settings hold.", asked)
            if recorder.invalid:
                warn_once("A call of the agent's was refused: %s", recorder.invalid)
        for prompt, group in zip(prompts, groups, strict=True):
            answered = [episode.recorder for episode in group if episode.recorder.exchanges]
            if prompt.problem.images and answered and not any(r.images() for r in answered):
                warn_once(
                    "%s has an image, but the agent sent none to the model. Have it take the "
                    "row's image column, and put that in a call.",
                    prompt.problem.where,
                )
        return [
            self._group(prompt, episodes, params.policy_version)
            for prompt, episodes in zip(prompts, groups, strict=True)
        ]

    def _play(
        self, prompts: Sequence[Prompt], params: GroupParams, progress: Progress, max_turns: int
    ) -> list[list[AgentEpisode]]:
        """Return each prompt's finished episodes. With no turns, each ends at its first call."""

        def episode(prompt: Prompt, number: int, index: int) -> AgentEpisode:
            sampling = self._sampling_params(prompt, params, number, index)
            return AgentEpisode(
                self._agent,
                prompt.problem,
                group_seed(self._spec.seed, params, number),
                partial(Recorder, self._codec, self._protocol, sampling, max_turns),
                self._options.tool_timeout,
                MOST_LOST_CALLS if max_turns else 1,
            )

        groups = [
            [episode(prompt, number, index) for index in range(params.count)]
            for number, prompt in enumerate(prompts)
        ]
        episodes = [episode for group in groups for episode in group]
        at_once = min(self._agent.most_workers, self._sampler.episode_limit or len(episodes))
        self._agent.start_workers(min(at_once, len(episodes)))
        playing = [episode.play(self._sampler) for episode in episodes]
        play_together(playing, self._sampler, progress, at_once)
        self._sampler.release()  # Only here is it known that no turn will be continued.
        self._agent.stop_leaks()
        return groups

    def _refuse_if_never_called(self, groups: Sequence[Sequence[AgentEpisode]]) -> None:
        """An agent that has yet to work on any row is broken. Later, only an episode is lost."""
        episodes = [episode for group in groups for episode in group]
        self._agent.has_called |= any(episode.recorder.first for episode in episodes)
        if episodes and not self._agent.has_called:
            failure = episodes[0].transcript().failure or ""
            is_elsewhere = re.search("Connection|Authentication|Timeout", failure)
            advice = f" {USE_OUR_ADDRESS}" if is_elsewhere else ""
            raise UsageError(f"The model has had no call that it could take. {failure}{advice}")

    def _group(self, stand_in: Prompt, episodes: Sequence[AgentEpisode], version: int) -> Group:
        """Return episodes as a group, whose prompt is the prefix that their first calls share."""
        trajectories = [episode.recorder.trajectory() for episode in episodes]
        first, *others = [t.calls[0].input for t in trajectories if t.calls] or [stand_in.input]
        length = min((common_length(first.keys, other.keys) for other in others), default=0)
        shared = first.prefix(length) if length else first
        completions = []
        for episode, trajectory in zip(episodes, trajectories, strict=True):
            transcript = episode.transcript()
            completions.append(
                replace(
                    trajectory.completion(shared, version),
                    finish_reason="length" if transcript.ending == "length" else "stop",
                    text=episode.text(),
                    transcript=transcript,
                )
            )
        return Group(stand_in.problem, shared.ids, tuple(completions), media=shared.media)
