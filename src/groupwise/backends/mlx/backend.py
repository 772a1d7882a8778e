"""Put the MLX back end together: load, tune, probe and plan."""

from collections.abc import Sequence
from functools import cached_property, partial

import mlx.core as mx

from groupwise.backends.common.learning import Measures
from groupwise.backends.common.packing import shape_of_targets
from groupwise.backends.common.planner import DeviceLimits, Planner, usable
from groupwise.backends.common.references import check_reference, reference_config
from groupwise.backends.common.sampler import LocalSampler
from groupwise.backends.mlx import probe
from groupwise.backends.mlx.generator import MlxGenerator
from groupwise.backends.mlx.learner import MlxLearner
from groupwise.backends.mlx.loading import is_quantized, load_model
from groupwise.backends.mlx.memory import MlxMemory, memory_model
from groupwise.backends.mlx.policy import Policy
from groupwise.backends.mlx.scoring import Scorer, prompt_pairs
from groupwise.backends.mlx.trainable import tune
from groupwise.config import Config
from groupwise.types import Logprobs, Shape, TargetGroup

GPU_BURST = 8
GPU_LIMITS = DeviceLimits(decode_width=128, micro_batch_tokens=4096, head_chunk=2**24)
CPU_LIMITS = DeviceLimits(decode_width=64, micro_batch_tokens=1024, head_chunk=2**22)


class MlxBackend:
    policy: Policy

    def __init__(self, config: Config, *, training: bool) -> None:
        # First, so that the memory it holds is counted.
        separate = reference_config(config) if training else None
        self._reference = separate and MlxBackend(separate, training=False)
        self._config, loaded = config, load_model(config)
        if self._reference:
            check_reference(self._reference.policy.loaded.vocabulary, loaded.vocabulary)
        slots = tune(loaded, config, training=training)
        keep_reference = config.uses_reference and not self._reference
        self.policy = policy = Policy(loaded, slots, keep_reference=keep_reference)
        probe.check_model(policy, config)
        self._scorer = Scorer(policy, config.temperature or 1.0)

        self._memory = memory = MlxMemory()
        cost = memory_model(policy, memory, prompt_pairs(policy, (0, 0)))
        limit = config.memory_limit or usable(memory)
        limits = GPU_LIMITS if memory.on_gpu else CPU_LIMITS
        self.planner = Planner(cost, limits, limit, config, memory)
        if memory.on_gpu:  # Left alone, MLX keeps a freed buffer of every size that it has seen.
            mx.set_cache_limit(max(0, limit - cost.resident) // 8)
        generator = MlxGenerator(policy, GPU_BURST if memory.on_gpu else 1)
        self.sampler = LocalSampler(policy, generator, self.planner)

    @cached_property
    def learner(self) -> MlxLearner:
        measures = Measures(self.logprobs, self._reference_logprobs, reference_apart=True)
        return MlxLearner(self._scorer, self.planner, measures, self._config)

    def logprobs(self, groups: Sequence[TargetGroup]) -> Logprobs:
        return self._measure(self._scorer, groups)

    def _reference_logprobs(self, groups: Sequence[TargetGroup]) -> Logprobs:
        if self._reference:
            return self._measure(self._reference._scorer, groups)
        with self.policy.holding(self.policy.reference):
            return self.logprobs(groups)

    def _measure(self, scorer: Scorer, groups: Sequence[TargetGroup]) -> Logprobs:
        if not groups:
            return {}
        work = partial(scorer.measure, groups)
        return self.planner.attempt(self.planner.learning, shape_of_targets(groups), work)

    @cached_property
    def context_length(self) -> int | None:
        config = self.policy.loaded.config
        limits = [config.get("max_position_embeddings"), probe.ignored_window(self.policy)]
        rope = config.get("rope_scaling") or {}
        if {"longrope", "su"} & {rope.get("rope_type"), rope.get("type")}:
            limits.append((config | rope).get("original_max_position_embeddings"))
        limits.append(self._reference and self._reference.context_length)
        return min(filter(None, limits), default=None)

    @property
    def stop_ids(self) -> frozenset[int]:
        return self.policy.loaded.stop_ids

    @property
    def dtype(self) -> str:
        return self.policy.loaded.dtype_name

    def describe(self) -> str:
        device = "the GPU" if self._memory.on_gpu else "the CPU"
        quantised = ", quantised" * is_quantized(self.policy.model)
        return f"MLX on {device}, {self.dtype}{quantised}"

    def plan(self, training: Shape, evaluation: Shape | None = None) -> str:
        return self.planner.describe(training, evaluation)

    def peak_memory(self) -> int:
        return self._memory.peak()
