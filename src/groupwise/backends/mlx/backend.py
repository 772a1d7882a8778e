"""The MLX `Model`: load, tune, probe and plan."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import mlx.core as mx

from groupwise.backends.common.local_samplers import PagedSampler
from groupwise.backends.common.model import LocalModel, keeps_reference
from groupwise.backends.common.planner import DeviceLimits, LearningPlan, Planner, usable
from groupwise.backends.mlx import probe
from groupwise.backends.mlx.memory import MlxMemory, memory_model
from groupwise.backends.mlx.policy import Policy
from groupwise.backends.mlx.pretrained import is_quantized, load_model
from groupwise.backends.mlx.runner import MlxRunner
from groupwise.backends.mlx.scoring import Scorer, prompt_pairs
from groupwise.backends.mlx.trainable import describe_training, tune
from groupwise.config import LearnerSpec, ModelSpec
from groupwise.types import Logprobs, ModelInfo, TokenGroup

GPU_BURST = 8
GPU_LIMITS = DeviceLimits(decode_width=128, micro_batch_tokens=4096, head_chunk=2**24)
CPU_LIMITS = DeviceLimits(decode_width=64, micro_batch_tokens=1024, head_chunk=2**22)


class MlxModel(LocalModel):
    def __init__(self, spec: ModelSpec, training: LearnerSpec | None) -> None:
        loaded = load_model(spec)
        slots = tune(loaded, spec, training)
        self.policy = policy = Policy(loaded, slots, keep_reference=keeps_reference(training))
        probe.check_model(policy, spec)
        self.scorer = Scorer(policy, spec.temperature or 1.0)

        memory = MlxMemory()
        memory.wire()
        cost = memory_model(policy, memory, prompt_pairs(policy, (0, 0)))
        limit = spec.memory_limit or usable(memory)
        self.planner = Planner(
            cost, GPU_LIMITS if memory.on_gpu else CPU_LIMITS, limit, spec, memory
        )
        if memory.on_gpu:  # Left alone, MLX keeps a freed buffer of every size that it has seen.
            mx.set_cache_limit(max(0, limit - cost.resident) // 8)
        runner = MlxRunner(policy, GPU_BURST if memory.on_gpu else 1)
        self.sampler = PagedSampler(runner, self.planner, policy.sampling)
        device = "the GPU" if memory.on_gpu else "the CPU"
        quantised = ", quantised" * is_quantized(policy.model)
        self.info = ModelInfo(
            description=f"MLX on {device}, {loaded.dtype_name}{quantised}",
            dtype=loaded.dtype_name,
            vocabulary=loaded.vocabulary,
            context_length=_context_length(policy),
            stop_ids=loaded.stop_ids,
            caches_turns=True,
            trains=describe_training(loaded.model, slots, training) if training else "",
            width=loaded.config["hidden_size"],
            refuses_images="the MLX back end reads only text. Use backend=pytorch.",
        )

    def score(self, groups: Sequence[TokenGroup], plan: LearningPlan) -> Logprobs:
        return self.scorer.logprobs(groups, plan)

    def starting_weights(self) -> AbstractContextManager[None]:
        return self.policy.holding(self.policy.reference)


def _context_length(policy: Policy) -> int | None:
    config = policy.loaded.config
    limits = [config.get("max_position_embeddings"), probe.ignored_window(policy)]
    rope = config.get("rope_scaling") or {}
    if {"longrope", "su"} & {rope.get("rope_type"), rope.get("type")}:
        limits.append((config | rope).get("original_max_position_embeddings"))
    return min(filter(None, limits), default=None)
