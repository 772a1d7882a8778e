"""The model that the sampler and the learner share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from groupwise.backends.pytorch.kernels import Kernels
from groupwise.backends.pytorch.kernels.cpu import Cpu, cpu_kernels
from groupwise.backends.pytorch.kernels.cuda import cuda_kernels
from groupwise.backends.pytorch.model.experts import can_capture_experts
from groupwise.backends.pytorch.model.pretrained import find_blocks
from groupwise.backends.pytorch.model.states import States
from groupwise.backends.pytorch.model.storage import activation_dtype
from groupwise.backends.pytorch.model.vision import Vision

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def overriding(forwards: Forwards) -> Iterator[None]:
    """Replace the modules' `forward` functions inside the block.

    Every speed-up is applied this way, so between calls the model is a stock PEFT model.
    """
    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, previous in before.items():
            if previous is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = previous


class Policy:
    """A transformers model, its parts, and the reference that it started as."""

    may_cut_short = True
    """Whether a forward pass may end inside a block, once it has all that it was run for."""

    def __init__(
        self,
        model: Any,
        *,
        training: bool,
        keep_reference: bool,
        cpu: Cpu | None = None,
        products: torch.dtype | None = None,
    ) -> None:
        """Wrap a loaded model. Without `cpu`, it runs on PyTorch's operators.

        `products` is needed only for a model that stores bfloat16 matrices and computes in float32.
        """
        self.model = model
        self.switch_off_dropout()
        self.causal_lm = model.get_base_model() if isinstance(model, PeftModel) else model
        self.config = self.causal_lm.config.get_text_config()
        self.blocks = list(find_blocks(self.causal_lm)[1])
        self.device: torch.device = self.causal_lm.device
        self.dtype = activation_dtype(self.causal_lm)
        """The type of the activations."""
        self.products = products or self.dtype
        """The type that the inputs of the large matrix products are rounded to."""
        self.kernels = Kernels()
        if cpu and self.device.type == "cpu":
            self.kernels = cpu_kernels(cpu, self.dtype, self.products)
        elif self.device.type == "cuda":
            capability = torch.cuda.get_device_capability(self.device)
            can_capture = can_capture_experts(self.causal_lm, capability)
            self.kernels = cuda_kernels(self.device, can_capture=can_capture)
        self.patched = any("forward" in vars(module) for module in self.causal_lm.modules())
        """Whether the model's owner has given some module another forward."""
        self.trainable: dict[str, nn.Parameter] = {
            name: parameter
            for name, parameter in model.named_parameters()
            if training and parameter.requires_grad
        }
        self.reference: dict[str, Tensor] = {
            name: parameter.detach().clone()
            for name, parameter in self.trainable.items()
            if keep_reference
        }
        """The starting values of what trains. With the frozen weights, they are the reference."""
        self.frozen_blocks = self._count_frozen_blocks()
        self.states = States()
        """What each layer keeps of earlier tokens. Empty until the start-up probe has run."""
        self.vision: Vision | None = None
        """Set once the model is on the fast path, if it reads images."""
        self.watch_memory: Callable[[], None] | None = None
        """Called around each block, under `watched`."""

    def learn_states(self, states: States) -> None:
        self.states = states
        # A block whose keys and values a later block shares has to run in every pass.
        self.frozen_blocks = min([self.frozen_blocks, *states.lenders.values()])

    def _count_frozen_blocks(self) -> int:
        """Return how many of the first blocks are the same in the policy and the reference."""
        counts = [sum(p.requires_grad for p in block.parameters()) for block in self.blocks]
        if sum(counts) != len(self.trainable):  # An embedding, say, changes every block's input.
            return 0
        return next((index for index, count in enumerate(counts) if count), 0)

    def weights_stamp(self) -> list[float]:
        """Return a value that changes when the weights do, so that stale caches can be dropped.

        The user's code may write to the weights too. A write through `.data` does not advance a
        tensor's version, and shows only in the norm.
        """
        norm = torch.nn.utils.get_total_norm([w.detach() for w in self.trainable.values()])
        return [float(norm), *(w._version for w in self.model.parameters() if not w.is_inference())]

    def switch_off_dropout(self) -> None:
        """Put the model in eval mode, since two passes over the same tokens must agree."""
        self.model.eval()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        self.switch_off_dropout()
        with torch.inference_mode():
            yield

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Call `watch_memory` after each block's forward pass, and before its backward pass."""
        watch = self.watch_memory

        def after(_: nn.Module, __: Any, output: Any) -> None:
            assert watch
            watch()
            hidden = output[0] if isinstance(output, tuple) else output
            if hidden.requires_grad:
                hidden.register_hook(lambda _: watch())

        with ExitStack() as hooks:
            for block in self.blocks if watch else ():
                hooks.enter_context(block.register_forward_hook(after))
            yield

    def tensor(self, values: Any, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.as_tensor(values, dtype=dtype, device=self.device)

    @contextmanager
    def holding(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Swap these values in for the named trainable weights, inside the block."""
        current = {name: self.trainable[name].data for name in values}
        try:
            for name, value in values.items():
                self.trainable[name].data = value
            yield
        finally:
            for name, value in current.items():
                self.trainable[name].data = value

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Run the model as it was before training, without gradients."""
        with self.holding(self.reference), torch.no_grad():
            yield

    def checkpointed_blocks(self) -> Forwards:
        """Return forwards that recompute the trained blocks' activations in the backward pass.

        The last block is left out, since its activations are needed at once. So is the block in
        which a prompt's pass ends early, since it could not be run again.
        """
        ends = self.blocks[self.states.last_layer] if self.states.lenders else None
        return {
            block: partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
            for block in self.blocks[self.frozen_blocks : -1]
            if block is not ends
        }
