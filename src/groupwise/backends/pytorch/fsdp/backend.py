"""The `Model` under FSDP2: load and probe in main memory, then shard."""

from collections.abc import Iterable
from dataclasses import replace

from torch import nn

from groupwise.backends.common.local_samplers import PagedSampler
from groupwise.backends.pytorch import device, probe
from groupwise.backends.pytorch.backend import TorchModel
from groupwise.backends.pytorch.fsdp.policy import ShardedPolicy
from groupwise.backends.pytorch.fsdp.scorer import ShardedScorer
from groupwise.backends.pytorch.generate.runner import TorchRunner
from groupwise.backends.pytorch.learn.scorer import ExtraOutputs
from groupwise.backends.pytorch.model.linear import Linears
from groupwise.backends.pytorch.model.prefix_reuse import PrefixReuse
from groupwise.errors import UsageError


class _SharedMemory(device.DeviceMemory):
    def ran_out(self, error: Exception) -> bool:
        """Never a cause to try again: the other ranks are halfway through the same pass."""
        return False


class ShardedModel(TorchModel):
    policy: ShardedPolicy

    def _assemble(self) -> None:
        spec = self._spec
        target = device.choose_device(spec)
        dtype = str(device.choose_dtype(spec, target)).removeprefix("torch.")
        model = self._load(spec.replace(device="cpu", dtype=dtype))
        policy = ShardedPolicy(model, training=bool(self._training), keep_reference=False)
        self.policy, self.fast = policy, True
        try:
            probe.check_fast_path(policy, Linears(policy), spec)
        except probe.Unsupported as reason:
            raise UsageError(
                f"sharding=fsdp needs the fast path, which {type(policy.causal_lm).__name__} "
                f"cannot take: {reason}. Leave sharding unset."
            ) from reason
        block, gathered = probe.block_bytes_per_token(policy, {}), gathered_bytes(policy)
        policy.shard(target, keep_reference=self._keeps_reference)

        linears = Linears(policy)  # Empty now: a sharded layer keeps its own forward.
        entropies = bool(self._training and self._training.entropy_bonus)
        self.scorer = ShardedScorer(policy, spec.temperature, ExtraOutputs(entropies))
        self._logprob_scorer = replace(self.scorer, wanted=ExtraOutputs())
        self._memory = _SharedMemory(target)
        cost = self._memory_model(linears, block)
        # The reference's pass sets the policy's shares aside.
        aside = sum(share.nbytes for share in policy.reference.values())
        resident, unallocated = (n + gathered + aside for n in (cost.resident, cost.unallocated))
        self._plan_for(replace(cost, resident=resident, unallocated=unallocated, sampling_copy=0))
        runner = TorchRunner(policy, linears, PrefixReuse(policy))
        self.sampler = PagedSampler(runner, self.planner, policy.sampling)

    def _why_no_images(self) -> str | None:
        return "sharding=fsdp reads only text. Leave sharding unset."


def gathered_bytes(policy: ShardedPolicy) -> int:
    """Return the most bytes gathered at once: embeddings, head, two blocks and their gradients."""

    def cost(weights: Iterable[nn.Parameter]) -> int:
        size = policy.dtype.itemsize  # A gradient is also copied to float32, to be summed.
        return sum(w.numel() * (2 * size + 4 if w.requires_grad else size) for w in weights)

    blocks = [cost(block.parameters()) for block in policy.blocks]
    return cost(policy.causal_lm.parameters()) - sum(blocks) + 2 * max(blocks)
