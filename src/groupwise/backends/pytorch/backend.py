"""Put the PyTorch back end together: load, probe, plan, and pick the fast or the plain path."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, cast

from groupwise.backends.common.learning import Measures
from groupwise.backends.common.planner import MemoryModel, Planner, usable
from groupwise.backends.common.references import check_reference, reference_config
from groupwise.backends.common.sampler import Generator, LocalSampler
from groupwise.backends.pytorch import device, probe
from groupwise.backends.pytorch.generate.generator import CudaGraphs, FastGenerator
from groupwise.backends.pytorch.generate.kv_cache import CacheShape
from groupwise.backends.pytorch.generate.sampling_copy import copy_bytes
from groupwise.backends.pytorch.kernels.choosing import Cpu, detect_cpu
from groupwise.backends.pytorch.learn.fast_scorer import FastScorer
from groupwise.backends.pytorch.learn.learner import TorchLearner
from groupwise.backends.pytorch.learn.optimizer import state_bytes
from groupwise.backends.pytorch.learn.scoring import Scorer, Wanted, measure
from groupwise.backends.pytorch.model.linear import Linears
from groupwise.backends.pytorch.model.loading import load_model
from groupwise.backends.pytorch.model.policy import Policy
from groupwise.backends.pytorch.model.precision import Compact, choose_compact
from groupwise.backends.pytorch.model.prefix_reuse import PrefixReuse
from groupwise.backends.pytorch.model.storage import is_compact, stored_weight
from groupwise.backends.pytorch.model.trainable import make_trainable
from groupwise.backends.pytorch.plain import PlainGenerator, PlainScorer
from groupwise.config import Config
from groupwise.errors import UsageError
from groupwise.types import Logprobs, Shape, TargetGroup

log = logging.getLogger(__name__)

GPU_BURST = 8
ALLOCATOR_SLACK = 0.25
"""Measured with glibc's allocator, and assumed for the GPUs'."""


class TorchBackend:
    policy: Policy
    learner_class: ClassVar[Any] = TorchLearner

    def __init__(self, config: Config, *, training: bool) -> None:
        # First, so that the memory it holds is counted.
        separate = reference_config(config) if training else None
        self._reference = separate and type(self)(separate, training=False)
        self._config, self._training = config, training
        self._keeps_reference = config.uses_reference and self._reference is None
        self._assemble()
        if self._reference:
            check_reference(self._reference.policy.config.vocab_size, self.policy.config.vocab_size)

    def _assemble(self) -> None:
        config = self._config
        cpu = compact = None
        if config.fast_path and device.destination(config).type == "cpu":
            cpu = detect_cpu(compile_kernels=config.cpu_kernels)
            compact = choose_compact(config, cpu, training=self._training)
        linears = self._load_policy(cpu, compact)
        cache_shape = self._check_fast_path(linears) if config.fast_path else None
        if compact and cache_shape is None:  # The plain path would widen each matrix at each use.
            del linears, self.policy
            gc.collect()
            linears = self._load_policy(None, None)
        policy = self.policy
        self.fast = cache_shape is not None

        wanted = Wanted(config.entropy_bonus > 0, config.kl_in_loss and bool(policy.reference))
        self.scorer: Scorer = PlainScorer(policy, config.temperature, wanted)
        self._measurer: Scorer = PlainScorer(policy, config.temperature, Wanted())
        generator: Generator = PlainGenerator(policy)
        if cache_shape is not None:
            prefix_reuse = PrefixReuse(policy)
            self.scorer = FastScorer(policy, linears, config.temperature, prefix_reuse, wanted)
            self._measurer = replace(self.scorer, prefix_reuse=PrefixReuse(policy), wanted=Wanted())
            burst = 1 if policy.device.type == "cpu" else GPU_BURST
            recorder = CudaGraphs(policy.device) if policy.device.type == "cuda" else None
            generator = FastGenerator(policy, linears, cache_shape, prefix_reuse, burst, recorder)

        self._memory = device.DeviceMemory(policy.device)
        block = probe.block_bytes_per_token(policy, linears.learning if self.fast else None)
        self._plan_for(self._memory_model(linears, cache_shape, block), generator)

    def _load_policy(self, cpu: Cpu | None, compact: Compact | None) -> Linears:
        self.policy = policy = Policy(
            self._load(self._config, compact),
            training=self._training,
            keep_reference=self._keeps_reference,
            cpu=cpu,
            products=compact.products if compact else None,
        )
        if policy.device.type not in device.DEVICE_LIMITS:
            raise UsageError(f"The model is on {policy.device}. Move it to the CPU, CUDA or MPS.")
        return Linears(policy)

    def _load(self, options: Config, compact: Compact | None = None) -> Any:
        model = load_model(options, compact)
        return make_trainable(model, options, options.seed) if self._training else model

    def _plan_for(self, memory_model: MemoryModel, generator: Generator) -> None:
        limits = device.DEVICE_LIMITS[self.policy.device.type]
        limit = self._config.memory_limit or usable(self._memory)
        self.planner = Planner(memory_model, limits, limit, self._config, self._memory)
        self.sampler = LocalSampler(self.policy, generator, self.planner)

    @cached_property
    def learner(self) -> TorchLearner:
        apart = not self.scorer.wanted.reference
        measures = Measures(self.logprobs, self._reference_logprobs, apart)
        parts = self.policy, self.scorer, self.planner, measures, self._config
        return cast(TorchLearner, self.learner_class(*parts))

    def logprobs(self, groups: Sequence[TargetGroup]) -> Logprobs:
        self.policy.switch_off_dropout()
        return measure(self._measurer, self.planner, groups)

    def _reference_logprobs(self, groups: Sequence[TargetGroup]) -> Logprobs:
        if self._reference:
            # Our planner knows what is held now. The reference's own was made before that.
            self._reference.policy.switch_off_dropout()
            return measure(self._reference._measurer, self.planner, groups)
        with self.policy.as_reference():
            return self.logprobs(groups)

    @property
    def context_length(self) -> int | None:
        references = self._reference.context_length if self._reference else None
        return min(filter(None, (self._own_context_length, references)), default=None)

    @property
    def _own_context_length(self) -> int | None:
        config = self.policy.config
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this, every position's encoding changes, so sampler and learner would disagree.
            return int(rope["original_max_position_embeddings"])
        length = getattr(config, "max_position_embeddings", None)
        return length if isinstance(length, int) and length > 0 else None

    @property
    def stop_ids(self) -> frozenset[int]:
        ids: set[int] = set()
        for source in (self.policy.config, self.policy.causal_lm.generation_config):
            found = getattr(source, "eos_token_id", None)
            ids.update([found] if isinstance(found, int) else found or ())
        return frozenset(ids)

    @property
    def dtype(self) -> str:
        return str(self.policy.products).removeprefix("torch.")

    def describe(self) -> str:
        policy, dtype = self.policy, self.dtype
        if any(map(is_compact, policy.causal_lm.modules())):
            dtype += " on bfloat16 weights" if dtype == "float32" else " with float32 sums"
        kernels = policy.kernels.description and f" with {policy.kernels.description}"
        path = f"fast path{kernels}" if self.fast else "plain path"
        return f"PyTorch on {policy.device}, {dtype}, {path}"

    def plan(self, training: Shape, evaluation: Shape | None = None) -> str:
        return self.planner.describe(training, evaluation)

    def peak_memory(self) -> int:
        return self._memory.peak()

    def _check_fast_path(self, linears: Linears) -> CacheShape | None:
        try:
            return probe.check_fast_path(self.policy, linears, self._config)
        except probe.Unsupported as reason:
            log.warning(
                "Using the plain path, which is slower and takes more memory. %s cannot take the "
                "fast one: %s.",
                type(self.policy.causal_lm).__name__,
                reason,
            )
            return None

    def _memory_model(
        self, linears: Linears, cache_shape: CacheShape | None, block: int
    ) -> MemoryModel:
        policy = self.policy
        vocabulary, width = stored_weight(policy.causal_lm.get_input_embeddings()).shape
        if cache_shape is None:  # A full set of heads in every block is the most it can be.
            cached = 2 * width
        else:
            cached = cache_shape.heads * (cache_shape.key_dim + cache_shape.value_dim)
        # A head that trains gets a gradient of its own size from each micro-batch.
        head = stored_weight(policy.causal_lm.get_output_embeddings())
        passing = head.nbytes * (self._training and head.requires_grad)
        self._memory.release()
        return MemoryModel(
            resident=self._memory.held() + state_bytes(policy.trainable) + passing,
            sampling_copy=copy_bytes(policy, linears) if self.fast else 0,
            cache_per_token=cached * len(policy.blocks) * policy.dtype.itemsize,
            block_per_token=block,
            hidden_per_token=width * policy.dtype.itemsize,
            trained_blocks=len(policy.blocks) - policy.frozen_blocks,
            vocabulary=vocabulary,
            shares_prompts=self.fast,
            slack=ALLOCATOR_SLACK,
        )
