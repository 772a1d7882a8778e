"""The PyTorch `Model`: load, probe, plan, and pick the fast or the plain path."""

import gc
import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from groupwise.backends.common.image_formats import FAMILY_NAMES, image_format
from groupwise.backends.common.local_samplers import GeneratorSampler, PagedSampler
from groupwise.backends.common.memory_model import FLOAT32, ImageCosts, MemoryModel
from groupwise.backends.common.model import LocalModel, keeps_reference
from groupwise.backends.common.model_config import stop_ids
from groupwise.backends.common.planner import LearningPlan, Planner, usable
from groupwise.backends.pytorch import device, probe
from groupwise.backends.pytorch.generate.runner import TorchRunner
from groupwise.backends.pytorch.generate.sampling_copy import copy_bytes
from groupwise.backends.pytorch.kernels.cpu import Cpu, detect_cpu
from groupwise.backends.pytorch.kernels.cuda.checks import require_usable
from groupwise.backends.pytorch.learn.fast_scorer import FastScorer
from groupwise.backends.pytorch.learn.optimizer import moment_bytes, state_bytes
from groupwise.backends.pytorch.learn.scorer import ExtraOutputs, Scorer, logprobs_of
from groupwise.backends.pytorch.model.linear import Linears
from groupwise.backends.pytorch.model.multimodal import is_multimodal
from groupwise.backends.pytorch.model.policy import Policy, overriding
from groupwise.backends.pytorch.model.precision import Compact, choose_compact
from groupwise.backends.pytorch.model.prefix_reuse import PrefixReuse
from groupwise.backends.pytorch.model.pretrained import load_model
from groupwise.backends.pytorch.model.storage import is_compact, stored_weight
from groupwise.backends.pytorch.model.trainable import describe_training, make_trainable
from groupwise.backends.pytorch.model.vision import Vision
from groupwise.backends.pytorch.plain import PlainGenerator, PlainScorer
from groupwise.config import LearnerSpec, ModelSpec
from groupwise.errors import UsageError
from groupwise.types import Logprobs, ModelInfo, TokenGroup

log = logging.getLogger(__name__)

ALLOCATOR_SLACK = 0.25
"""In main memory `Planner.watch` holds the allocator to this. For a GPU's it is assumed."""


class TorchModel(LocalModel):
    policy: Policy
    scorer: Scorer
    """The learner's scorer, which also computes the entropies and reference that its loss needs."""

    def __init__(self, spec: ModelSpec, training: LearnerSpec | None) -> None:
        self._spec, self._training, self._trains = spec, training, ""
        self._keeps_reference = keeps_reference(training)
        self._assemble()
        self.sampler.applies_masks = True
        info = model_info(self.policy, self._describe(), self._trains, caches_turns=self.fast)
        vision = self.policy.vision
        kept = self.planner.image_cache // vision.costs.features_per_token if vision else 0
        self.info = replace(info, refuses_images=self._why_no_images(), image_tokens_kept=kept)

    def score(self, groups: Sequence[TokenGroup], plan: LearningPlan) -> Logprobs:
        self.policy.switch_off_dropout()
        with self.policy.watched():
            return logprobs_of(self._logprob_scorer, groups, plan)

    def starting_weights(self) -> AbstractContextManager[None]:
        return self.policy.as_reference()

    def _assemble(self) -> None:
        spec, training = self._spec, self._training
        cpu = compact = None
        if spec.fast_path and device.destination(spec).type == "cpu":
            cpu = detect_cpu(compile_kernels=spec.cpu_kernels)
            logging.getLogger("transformers.integrations.hub_kernels").addFilter(_applies_to_cpu)
            compact = None if training and training.tuning == "full" else choose_compact(spec, cpu)
        linears = self._load_policy(cpu, compact)
        self.fast = spec.fast_path and self._passes_probe(linears)
        if self.fast and spec.gpu_kernels:
            linears = self._add_gpu_kernels(linears)
        if compact and not self.fast:  # The plain path would widen each matrix at each use.
            del linears, self.policy
            gc.collect()
            linears = self._load_policy(None, None)
        policy = self.policy
        if self.fast and (images := image_format(policy.causal_lm, spec.max_image_size)):
            fast = partial(overriding, linears.vision)
            policy.vision = Vision(policy.causal_lm, images, policy.dtype, fast)

        wanted = ExtraOutputs()
        if training:
            wanted = ExtraOutputs(
                training.entropy_bonus > 0, training.kl_in_loss and self._keeps_reference
            )
        self.scorer = PlainScorer(policy, spec.temperature, wanted)
        self._logprob_scorer: Scorer = PlainScorer(policy, spec.temperature, ExtraOutputs())
        reuse = PrefixReuse(policy)
        if self.fast:
            self.scorer = FastScorer(policy, linears, spec.temperature, reuse, wanted)
            self._logprob_scorer = replace(
                self.scorer, prefix_reuse=PrefixReuse(policy), wanted=ExtraOutputs()
            )

        self._memory = device.DeviceMemory(policy.device)
        block = probe.block_bytes_per_token(policy, linears.learning if self.fast else None)
        self._plan_for(self._memory_model(linears, block))
        if self.fast:
            runner = TorchRunner(policy, linears, reuse)
            self.sampler = PagedSampler(runner, self.planner, policy.sampling)
        else:
            self.sampler = GeneratorSampler(PlainGenerator(policy), self.planner, policy.sampling)

    def _load_policy(self, cpu: Cpu | None, compact: Compact | None) -> Linears:
        self.policy = policy = Policy(
            self._load(self._spec, compact),
            training=bool(self._training),
            keep_reference=self._keeps_reference,
            cpu=cpu,
            products=compact.products if compact else None,
        )
        if policy.device.type not in device.DEVICE_LIMITS:
            raise UsageError(f"The model is on {policy.device}. Move it to the CPU, CUDA or MPS.")
        return self._linears()

    def _linears(self) -> Linears:
        linears = Linears(self.policy)
        if (training := self._training) and (training.has_warm_up or training.leaves_warm_up):
            linears.reference = {}  # The reference may not stay at zero.
        return linears

    def _load(self, spec: ModelSpec, compact: Compact | None = None) -> Any:
        model = load_model(spec, compact)
        if not self._training:
            return model
        model = make_trainable(model, self._training, spec.seed)
        self._trains = describe_training(model, self._training)
        return model

    def _plan_for(self, memory_model: MemoryModel) -> None:
        limits = device.DEVICE_LIMITS[self.policy.device.type]
        limit = self._spec.memory_limit or usable(self._memory)
        self.planner = Planner(memory_model, limits, limit, self._spec, self._memory)
        if self.policy.vision:
            self.policy.vision.cache_limit = lambda: self.planner.image_cache
        if self._memory.is_host:  # A reference model is later given the policy's planner.
            self.policy.watch_memory = lambda: self.planner.watch()

    def _why_no_images(self) -> str | None:
        if not image_format(self.policy.causal_lm, None):
            name = type(self.policy.causal_lm).__name__
            if is_multimodal(self.policy.causal_lm.config):
                return f"Groupwise gives {name} only text. Use {FAMILY_NAMES}."
            return f"{name} reads only text. Use {FAMILY_NAMES}."
        if not self.fast:
            return "the plain path reads only text. Use the fast path."
        return None

    def _describe(self) -> str:
        policy, dtype = self.policy, str(self.policy.products).removeprefix("torch.")
        if any(map(is_compact, policy.causal_lm.modules())):
            dtype += " with float32 sums" if dtype == "bfloat16" else " on bfloat16 weights"
        kernels = policy.kernels.description and f" with {policy.kernels.description}"
        path = f"fast path{kernels}" if self.fast else "plain path"
        return f"PyTorch on {policy.device}, {dtype}, {path}"

    def _passes_probe(self, linears: Linears) -> bool:
        try:
            probe.check_fast_path(self.policy, linears, self._spec)
        except probe.Unsupported as reason:
            log.warning(
                "Using the plain path, which is slower and takes more memory. %s cannot take the "
                "fast one: %s.",
                type(self.policy.causal_lm).__name__,
                reason,
            )
            return False
        return True

    def _add_gpu_kernels(self, linears: Linears) -> Linears:
        """Take the kernels that pass their own checks, if the model then passes the probe again."""
        policy, operators = self.policy, self.policy.kernels
        policy.kernels = probe.checked_kernels(policy)
        if policy.kernels is operators:
            return linears
        try:
            faster = self._linears()
            probe.check_fast_path(policy, faster, self._spec)
        except probe.Unsupported as reason:
            require_usable(policy.device)
            log.warning(
                "Using PyTorch's operators, which are slower. On the Triton kernels, %s failed its "
                "check: %s.",
                type(policy.causal_lm).__name__,
                reason,
            )
            policy.kernels = operators
            return linears
        return faster

    def _memory_model(self, linears: Linears, block: int) -> MemoryModel:
        policy = self.policy
        vocabulary, width = stored_weight(policy.causal_lm.get_input_embeddings()).shape
        # On the plain path, a full set of heads in every block is the most that it can be.
        cached = policy.states.cached_per_token if self.fast else 2 * width * len(policy.blocks)
        pair_bytes = 0 if self.fast else probe.block_bytes_per_pair(policy)
        has_entropies = bool(self._training and self._training.entropy_bonus)
        for weight in policy.model.parameters():  # The probe reads few embeddings, and few experts.
            device.page_in(weight)
        self._memory.release()
        return MemoryModel(
            resident=self._memory.held() + state_bytes(policy.trainable),
            unallocated=moment_bytes(policy.trainable),
            weight_temporaries=weight_temporaries(policy),
            sampling_copy=copy_bytes(policy, linears) if self.fast else 0,
            cache_per_token=cached * policy.dtype.itemsize,
            block_per_token=block,
            block_per_pair=pair_bytes,
            recomputed_per_pair=_unfused_bytes_per_pair(policy) if self.fast else 0,
            hidden_per_token=width * policy.dtype.itemsize,
            trained_blocks=len(policy.blocks) - policy.frozen_blocks,
            vocabulary=vocabulary,
            shares_prompts=self.fast,
            slack=ALLOCATOR_SLACK,
            # The plain path has whole log-probabilities too, and entropies take three more.
            head_copies=3 if self.fast else 4 + 3 * has_entropies,
            state_per_row=policy.states.recurrent_bytes,
            is_watched=True,
            images=policy.vision.costs if policy.vision else ImageCosts(),
        )


def weight_temporaries(policy: Policy) -> int:
    """Return the most bytes that a learning pass holds in arrays of a weight's size."""
    model = policy.causal_lm
    table, head = map(stored_weight, (model.get_input_embeddings(), model.get_output_embeddings()))
    # A gradient exists whole before it is added up. A tied head's waits for the embeddings'.
    gradients = max((weight.nbytes for weight in policy.trainable.values()), default=0)
    if head.requires_grad and policy.trainable:  # Under FSDP2, `trainable` has only a share of it.
        gradients = max(gradients, head.nbytes * (2 if table is head else 1))
    is_dora = any("lora_magnitude" in name for name, _ in policy.model.named_parameters())
    if not (is_dora or getattr(model, "is_quantized", False)):
        return gradients
    # Both widen a block's matrix while they use it. Two 4-bit weights are stored as one element.
    largest = max(weight.numel() for block in policy.blocks for weight in block.parameters())
    return gradients + 2 * largest * FLOAT32


def _unfused_bytes_per_pair(policy: Policy) -> int:
    """No fused kernel has soft caps or sinks, so scores, weights and both gradients are formed."""
    has_sinks = any(hasattr(module, "sinks") for module in policy.causal_lm.modules())
    if not (has_sinks or getattr(policy.config, "attn_logit_softcapping", None)):
        return 0
    return int(4 * policy.config.num_attention_heads * FLOAT32)


def _applies_to_cpu(record: logging.LogRecord) -> bool:
    """Filter out transformers' warning that it lacks its CUDA kernels for hybrid models."""
    return "falling back to its reference PyTorch implementation" not in record.getMessage()


def model_info(policy: Policy, description: str, trains: str, *, caches_turns: bool) -> ModelInfo:
    config, model = policy.config, policy.causal_lm
    configs = config, model.config, model.generation_config
    return ModelInfo(
        description=description,
        dtype=str(policy.products).removeprefix("torch."),
        vocabulary=config.vocab_size,
        context_length=_context_length(config),
        stop_ids=frozenset(
            stop_ids(*(getattr(source, "eos_token_id", None) for source in configs))
        ),
        caches_turns=caches_turns,
        trains=trains,
        width=config.hidden_size,
    )


def _context_length(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this, every position's encoding changes, so sampler and learner would disagree.
        return int(rope["original_max_position_embeddings"])
    length = getattr(config, "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None
