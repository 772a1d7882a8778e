"""The ranks' learners and models, seen from rank 0 as one back end."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from groupwise.backends.protocols import Backend
from groupwise.config import Config
from groupwise.distributed.data_parallel import data_parallel
from groupwise.types import (
    Backward,
    LossSums,
    ModelInfo,
    ModelInput,
    Sample,
    SampleGroup,
    Shape,
)


class Rank:
    """Its loss is the sum of the policy weights, and a token's log-probability is minus its id."""

    def __init__(self, seconds=0.0, *, has_logprobs=True):
        self._seconds, self._has_logprobs = seconds, has_logprobs
        self.groups, self.step, self.calls = None, None, []

    def logprobs(self, groups):
        return [[tuple(-token for token in ids) for ids in group.completions] for group in groups]

    def forward_backward(self, groups, step, progress):
        self.groups, self.step = groups, step
        loss = sum(sum(sample.policy_weights) for group in groups for sample in group.samples)
        logprobs = self.logprobs([group.tokens for group in groups]) if self._has_logprobs else None
        return Backward(LossSums(loss, kl=2 * loss), self._seconds, logprobs)

    def describe_plan(self, training, evaluation, samples):
        return f"{training.prompts} and {evaluation.prompts} prompts"

    def copy_leader(self):
        self.calls.append("copy_leader")

    def load_state(self, folder):
        self.calls.append("load_state")


@pytest.fixture
def backend_of(join):
    def make(*ranks, **options):
        info = ModelInfo("Stand-in", "float32", 100, None, frozenset())
        local = Backend(info, None, None, SimpleNamespace(episode_limit=None), None, None)
        return data_parallel(local, join(*ranks), Config(**options))[0]

    return make


def group_of(*ids, **fields):
    ones = (1.0,) * len(ids)
    return SampleGroup(ModelInput((9,)), (Sample(ids, ones, ones, ones, ones, **fields),))


def test_the_ranks_sums_add_up_and_logprobs_keep_the_groups_order(backend_of):
    ranks = Rank(seconds=1.0), Rank(seconds=3.0)
    groups = [group_of(1), group_of(2, 3, 4, 5), group_of(6, 7)]
    backward = backend_of(*ranks).learner.forward_backward(groups, step=11)
    assert [rank.groups for rank in ranks] == [[groups[1]], [groups[0], groups[2]]]
    assert [rank.step for rank in ranks] == [11, 11]
    assert backward.sums == LossSums(7.0, kl=14.0)
    assert backward.reference_seconds == 3.0  # The ranks work at the same time.
    assert backward.logprobs == [[(-1,)], [(-2, -3, -4, -5)], [(-6, -7)]]


@pytest.mark.parametrize("is_supervised", [False, True])
@pytest.mark.parametrize("ratio_from", [None, "old_logprobs", "sampler_logprobs"])
def test_the_spare_has_no_weight_but_calls_for_the_same_passes(
    backend_of, is_supervised, ratio_from
):
    fields = {ratio_from: (-0.5, -0.25)} if ratio_from else {}
    group, idle = group_of(1, 2, **fields)._replace(is_supervised=is_supervised), Rank()
    backward = backend_of(Rank(), idle).learner.forward_backward([group])
    assert (backward.sums.loss, backward.logprobs) == (2.0, [[(-1, -2)]])

    ((_, (spare,), spare_is_supervised, _),) = idle.groups
    assert spare.policy_weights == spare.kl_weights == spare.cross_entropy_weights == (0.0,)
    assert spare_is_supervised == is_supervised
    for name in ("old_logprobs", "sampler_logprobs"):
        assert len(getattr(spare, name) or ()) == (name == ratio_from)


def test_a_step_with_no_groups_reaches_every_rank_and_needs_no_spare(backend_of):
    ranks = Rank(), Rank()
    assert backend_of(*ranks).learner.forward_backward([]) == Backward(LossSums(), 0.0, [])
    assert [rank.groups for rank in ranks] == [[], []]


def test_logprobs_are_withheld_if_any_rank_has_none(backend_of):
    learner = backend_of(Rank(), Rank(has_logprobs=False)).learner
    assert learner.forward_backward([group_of(1), group_of(2)]).logprobs is None


def test_scoring_leaves_out_the_idle_ranks_spare(backend_of):
    model = backend_of(Rank(), Rank(), Rank()).model
    assert model.logprobs([group_of(1).tokens, group_of(2, 3).tokens]) == [[(-1,)], [(-2, -3)]]


@pytest.mark.parametrize(
    ("sharding", "leader", "follower"),
    [
        ("none", ["copy_leader", "load_state", "copy_leader"], ["copy_leader", "copy_leader"]),
        ("fsdp", ["load_state"], ["load_state"]),
    ],
)
def test_replicas_copy_rank_0_and_shards_read_the_checkpoint(
    backend_of, sharding, leader, follower
):
    ranks = Rank(), Rank()
    backend_of(*ranks, sharding=sharding).learner.load_state(Path("checkpoint"))
    assert [rank.calls for rank in ranks] == [leader, follower]


def test_memory_is_planned_for_the_largest_share(backend_of):
    shape = Shape(prompts=5, group_size=2, prompt_length=3, completion_length=4)
    plan = backend_of(Rank(), Rank()).planner.describe(shape, replace(shape, prompts=8), True)
    assert plan == "on each rank, 3 and 4 prompts"
