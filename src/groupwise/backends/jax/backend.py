"""The JAX `Model`: load, lay out, check and plan."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from groupwise.backends.common.learner import logprobs_by_group
from groupwise.backends.common.local_samplers import GeneratorSampler
from groupwise.backends.common.model import LocalModel, keeps_reference
from groupwise.backends.common.planner import DeviceLimits, LearningPlan, usable
from groupwise.backends.jax import devices
from groupwise.backends.jax.attention import Tree
from groupwise.backends.jax.generator import JaxGenerator
from groupwise.backends.jax.lowering import check_lowering, load_policy
from groupwise.backends.jax.memory import XlaMemoryModel, XlaPlanner
from groupwise.backends.jax.network import Network, Weights, to_numpy
from groupwise.backends.jax.packing import MicroBatch, micro_batches
from groupwise.backends.pytorch.backend import ALLOCATOR_SLACK, model_info
from groupwise.backends.pytorch.model.trainable import describe_training
from groupwise.backends.pytorch.probe import block_bytes_per_token
from groupwise.config import LearnerSpec, ModelSpec
from groupwise.types import Logprobs, TokenGroup

LIMITS = DeviceLimits(decode_width=64, micro_batch_tokens=8192, head_chunk=2**24)


class Scoring(NamedTuple):
    """What a pass is compiled for, beside its shapes."""

    temperature: float
    head_chunk: int
    checkpointing: bool = False


class JaxModel(LocalModel):
    def __init__(self, spec: ModelSpec, training: LearnerSpec | None) -> None:
        devices.keep_compilations()
        self._temperature, policy = spec.temperature or 1.0, load_policy(spec, training)
        self.network = network = Network(policy)
        self.place, self._sampler_place = devices.placements(training)
        arrays = {name: to_numpy(tensor) for name, tensor in network.tensors.items()}
        self.trained: Weights = {
            name: self.place.put_weight(arrays.pop(name).astype("float32"))
            for name in policy.trainable
        }
        """The float32 masters."""
        self.frozen: Weights = {name: self.place.put_weight(x) for name, x in arrays.items()}
        self.reference = self.trained if keeps_reference(training) else {}
        self._frozen_for_sampling = self._for_sampler(self.frozen)
        with self.precision():
            check_lowering(network, self.frozen | self.trained, self.place, spec)

        generator = JaxGenerator(
            network,
            self._sampler_place,
            lambda: self._frozen_for_sampling | self._for_sampler(self.trained),
        )
        self.compiled_scores = jax.jit(
            lambda weights, rows, how: self.outputs(weights, rows, how)[0], static_argnums=2
        )
        memory = devices.DeviceMemory()
        limit = devices.agreed_least(spec.memory_limit or usable(memory))
        self.planner = XlaPlanner(self._memory_model(memory), LIMITS, limit, spec, memory)
        self.sampler = GeneratorSampler(generator, self.planner, self.precision)
        where = str(self.place)
        if self._sampler_place is not self.place:
            where += f", sampling on {self._sampler_place}"
        trains = describe_training(policy.model, training) if training else ""
        dtype = str(policy.dtype).removeprefix("torch.")
        info = model_info(policy, f"JAX on {where}, {dtype}", trains, caches_turns=False)
        only_text = "the JAX back end reads only text. Use backend=pytorch."
        self.info = replace(info, refuses_images=only_text)

    def score(self, groups: Sequence[TokenGroup], plan: LearningPlan) -> Logprobs:
        weights, how = self.frozen | self.trained, Scoring(self._temperature, plan.head_chunk)
        with self.precision():
            parts = [
                (batch, self.compiled_scores(weights, self.place.put_rows(batch.rows), how))
                for batch in self.micro_batches(groups, plan)
            ]
        return gathered(groups, parts)

    @contextmanager
    def starting_weights(self) -> Iterator[None]:
        current, self.trained = self.trained, self.reference
        try:
            yield
        finally:
            self.trained = current

    def precision(self) -> AbstractContextManager[None]:
        """Left alone, a TPU would round float32 products to bfloat16."""
        is_exact = self.network.policy.dtype.itemsize == 4
        chosen: AbstractContextManager[None]
        chosen = jax.default_matmul_precision("highest" if is_exact else "default")
        return chosen

    def micro_batches(
        self, groups: Sequence[TokenGroup], plan: LearningPlan
    ) -> Iterator[MicroBatch]:
        return micro_batches(groups, plan.micro_batch_tokens, self.place.mesh.size)

    def outputs(self, weights: Weights, rows: Any, how: Scoring) -> tuple[jax.Array, jax.Array]:
        """Return the log-probabilities and entropies [rows, tokens]. The caller jits this."""
        network, weights = self.network, self.network.narrowed(weights)
        layout = Tree(rows.positions, rows.reach)
        hidden = network.hidden(
            weights, rows.ids, rows.positions, layout, checkpointing=how.checkpointing
        )
        hidden = jax.lax.with_sharding_constraint(hidden, self.place.rows)
        fitting = max(1, how.head_chunk // network.policy.config.vocab_size)
        size = min(rows.ids.shape[1], 1 << fitting.bit_length() - 1)
        return network.scores(weights, hidden, rows.targets, how.temperature, size)

    def _for_sampler(self, weights: Weights) -> Weights:
        if (place := self._sampler_place) is self.place:
            return weights
        return {name: jax.device_put(x, place.of_weight(x.shape)) for name, x in weights.items()}

    def _memory_model(self, memory: devices.DeviceMemory) -> XlaMemoryModel:
        """Return one device's costs. Activations are counted as PyTorch's, an upper bound."""
        policy = self.network.policy
        share = sum(x.addressable_shards[0].data.nbytes for x in self.trained.values())
        block = block_bytes_per_token(policy, {})
        memory.release()
        held = -devices.agreed_least(-memory.held())
        return XlaMemoryModel(
            # The gradient and two moments, and the update's new weights and moments beside the old.
            # The starting weights stay too, as the reference or in PyTorch's copy of the model.
            resident=held + 7 * share,
            unallocated=4 * share,
            blocks=len(policy.blocks),
            sampling_copy=0,
            cache_per_token=policy.states.cached_per_token * policy.dtype.itemsize,
            block_per_token=block,
            hidden_per_token=policy.config.hidden_size * policy.dtype.itemsize,
            trained_blocks=len(policy.blocks) - policy.frozen_blocks,
            vocabulary=policy.config.vocab_size,
            shares_prompts=True,
            slack=ALLOCATOR_SLACK,
            rows_copy_prompts=True,
            block_per_pair=policy.config.num_attention_heads * 8,
            head_copies=4,
        )


def gathered(
    groups: Sequence[TokenGroup], parts: Sequence[tuple[MicroBatch, jax.Array]]
) -> Logprobs:
    micro_batches = ((b.indices, devices.fetch(values).ravel()[b.places]) for b, values in parts)
    return logprobs_by_group(groups, micro_batches)
