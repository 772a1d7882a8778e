"""The `Sampler` of several ranks. Rank 0 holds the requests, and each step is one call to all."""

from collections.abc import Sequence
from dataclasses import replace

from groupwise.backends.sampler import BatchSampler, Request, groups_of
from groupwise.distributed.group import WorkerGroup
from groupwise.system.placement import partition
from groupwise.system.signals import signals_held
from groupwise.types import EpisodeId, ModelInput, Progress, SamplingParams, no_progress

SPARE_INPUT = ModelInput((0,))
"""For a rank with no work of its own, which must still take part in the collectives."""


class PartitionedSampler(BatchSampler):
    """Each rank writes whole groups. An episode's later turns go where its earlier are cached."""

    applies_masks = True

    def __init__(self, workers: WorkerGroup, episodes_per_rank: int | None = None) -> None:
        super().__init__()
        self._workers = workers
        self.episode_limit = episodes_per_rank and episodes_per_rank * workers.place.size
        self._ranks: dict[EpisodeId, int] = {}
        """Where each episode that is under way has its turns."""

    def end_episode(self, episode: EpisodeId) -> None:
        """Its rank is not told. That lets go of the episodes that have waited longest."""
        self._ranks.pop(episode, None)

    def release(self) -> None:
        self._ranks.clear()
        self._workers.broadcast("release_cache")

    def _write(self, requests: Sequence[Request], progress: Progress) -> None:
        shares = self._share_out(requests)
        spare = [(SPARE_INPUT, SamplingParams(max_tokens=1))]
        arguments = [(list(map(_sent, share)) or spare,) for share in shares]
        written = self._workers.call("sample", arguments, progress)
        for share, outputs in zip(shares, written, strict=True):
            for request, output in zip(share, outputs, strict=False):
                request.deliver(output)

    def _share_out(self, requests: Sequence[Request]) -> list[list[Request]]:
        shares: list[list[Request]] = [[] for _ in range(self._workers.place.size)]
        unplaced = []
        for request in requests:
            if request.params.is_later_turn and request.params.episode in self._ranks:
                shares[self._ranks[request.params.episode]].append(request)
            else:
                unplaced.append(request)
        groups = groups_of(unplaced)
        costs = [len(group[0].input) + sum(r.room for r in group) for group in groups]
        for rank, numbers in enumerate(partition(costs, len(shares))):
            placed = [request for number in numbers for request in groups[number]]
            shares[rank] += placed
            self._ranks |= {r.params.episode: rank for r in placed if r.params.may_continue}
        return shares


class MirroredSampler(BatchSampler):
    """Every host is given all requests, since the framework itself splits the work."""

    def __init__(self, workers: WorkerGroup) -> None:
        super().__init__()
        self._workers = workers

    def _write(self, requests: Sequence[Request], progress: Progress) -> None:
        with signals_held():  # A host that stopped would leave the others within a collective.
            written = self._workers.broadcast("sample", list(map(_sent, requests)), no_progress)
        for request, output in zip(requests, written[0], strict=True):
            request.deliver(output)


def _sent(request: Request) -> tuple[ModelInput, SamplingParams]:
    """Without the stop rule's and the constraint's tokenizer, of which each rank has its own.

    Groups are partitioned again for learning, so what a rank kept for that would seldom be of use.
    """
    params = request.params
    stop = replace(params.stop, decode=None)
    constraint = params.constraint and replace(params.constraint, start=None)
    return request.input, replace(params, stop=stop, constraint=constraint, to_learn=False)
