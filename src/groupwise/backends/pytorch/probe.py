"""Try a model on a few tokens: can it take the fast path, and what does a token cost?"""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from groupwise.backends.packing import Segment
from groupwise.backends.planner import LearningPlan
from groupwise.backends.pytorch.attention import Variant, grouped_attention, run_blocks
from groupwise.backends.pytorch.cache import CacheShape
from groupwise.backends.pytorch.device import is_out_of_memory
from groupwise.backends.pytorch.fast_scorer import FastScorer
from groupwise.backends.pytorch.handover import Handover
from groupwise.backends.pytorch.head import Head
from groupwise.backends.pytorch.linear import Linears
from groupwise.backends.pytorch.packed import hidden_states
from groupwise.backends.pytorch.plain import PlainScorer
from groupwise.backends.pytorch.policy import Forwards, Policy, overriding
from groupwise.backends.pytorch.scoring import Scorer, Wanted
from groupwise.errors import first_line
from groupwise.records import Target, TargetGroup

_ONE_PASS = LearningPlan(micro_batch_tokens=1024, head_chunk=2**20, checkpointing=False)


class Unsupported(Exception):
    """Why a model cannot take the fast path."""


def check_fast_path(policy: Policy, linears: Linears) -> CacheShape:
    """The layers' cache shape, if the fast path equals the model's own forward pass."""
    _check_structure(policy)
    try:
        with torch.no_grad():
            shape = _survey_attention(policy)
            _check_head(policy)
            _check_logprobs(policy, linears)
    except Unsupported:
        raise
    except Exception as error:  # Unknown model code can refuse a packed row in any way.
        if is_out_of_memory(error):
            raise
        raise Unsupported(f"its code does not take packed rows: {first_line(error)}") from error
    return shape


def _check_structure(policy: Policy) -> None:
    """Rule out what a few tokens would not reveal."""
    kinds = set(getattr(policy.config, "layer_types", None) or ())
    if others := sorted(kinds - {"full_attention", "sliding_attention", "attention"}):
        raise Unsupported(f"it has {' and '.join(others)} layers")
    if any(isinstance(m, nn.Conv1d) for block in policy.blocks for m in block.modules()):
        raise Unsupported("it has convolutional or recurrent layers")
    rope = getattr(policy.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic":
        raise Unsupported("its position encoding changes with the length of the batch")
    head = policy.causal_lm.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise Unsupported("its output head is not a plain linear layer")


class _Survey:
    """A layout that only takes notes."""

    def __init__(self) -> None:
        self.layers: list[int] = []
        self.shapes: set[CacheShape] = set()
        self.windowed = False

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant
    ) -> Tensor:
        self.layers.append(layer)
        self.shapes.add(CacheShape(key.shape[1], key.shape[3], value.shape[3]))
        self.windowed |= variant.window is not None
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])


def _survey_attention(policy: Policy) -> CacheShape:
    survey, two = _Survey(), policy.tensor([0, 1])
    with grouped_attention(policy):
        run_blocks(policy, two, two, survey)
    if survey.layers != list(range(len(policy.blocks))):
        raise Unsupported("its blocks do not each call transformers' attention interface once")
    kinds = getattr(policy.config, "layer_types", None)
    slides = "sliding_attention" in kinds if kinds else getattr(policy.config, "sliding_window", 0)
    if slides and not survey.windowed:
        raise Unsupported("its sliding window is not passed to the attention function")
    if len(survey.shapes) > 1:
        raise Unsupported("its layers' keys and values differ in shape")
    return survey.shapes.pop()


def _check_head(policy: Policy) -> None:
    """Feed large logits through the model's last steps, where a cap or a scale will show."""
    head = Head.of(policy)
    ramp = torch.linspace(-200, 200, head.linear.out_features, device=policy.device)
    with overriding({head.linear: lambda x: ramp.expand(*x.shape[:-1], -1).clone()}):
        expected = policy.causal_lm(input_ids=policy.tensor([[0]]), use_cache=False).logits[0]
        actual = head.logits(ramp[None])
    if actual.shape != expected.shape or not torch.allclose(actual, expected.float(), 1e-2, 1e-3):
        raise Unsupported("it transforms its logits in a way that Groupwise does not know")


def _check_logprobs(policy: Policy, linears: Linears) -> None:
    def target(*ids: int) -> Target:
        return Target(ids, advantages=(), weights=())

    groups = [  # Each group's targets are in the order that the fast path sorts them into.
        TargetGroup((3, 4, 5, 6, 7), (target(5, 4, 7, 6), target(5, 9, 3))),
        TargetGroup((3, 4, 9, 8), (target(6, 3),)),
    ]
    fast = _logprobs(FastScorer(policy, linears, 1.0, Handover(policy), Wanted()), groups)
    plain = PlainScorer(policy, 1.0, Wanted())
    own = torch.cat([plain.scores(group.prompt_ids, group.targets).logprobs for group in groups])
    gap = float((fast - own).abs().mean())
    # int8 layers round their inputs, which magnifies the last bit as bfloat16 does.
    coarse = policy.dtype != torch.float32 or getattr(policy.causal_lm, "is_loaded_in_8bit", False)
    if not gap <= (0.25 if coarse else 1e-3):
        raise Unsupported(f"its log-probabilities differ by {gap:.2g} when prompts are shared")


def _logprobs(scorer: Scorer, groups: Sequence[TargetGroup]) -> Tensor:
    parts: list[Tensor] = []
    scorer.score(groups, _ONE_PASS, lambda _, scores: parts.append(scores.logprobs))
    return torch.cat(parts)


class _Measured(Exception):
    """Ends a measuring pass early."""


def block_bytes_per_token(policy: Policy, forwards: Forwards | None) -> int:
    """What the last block keeps for its backward pass, from the growth between two lengths.

    `forwards` are the fast path's, or None for the plain path.
    """
    block = policy.blocks[-1]
    forward = block.forward

    def kept(length: int) -> int:
        sizes: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
            return tensor.detach()

        def measure(hidden: Tensor, *args: object, **kwargs: object) -> None:
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
                forward(hidden.detach().requires_grad_(), *args, **kwargs)
            raise _Measured

        with torch.no_grad(), overriding({block: measure}), suppress(_Measured):
            if forwards is None:
                policy.causal_lm(input_ids=policy.tensor([[0] * length]), use_cache=False)
            else:
                with grouped_attention(policy), overriding(forwards):
                    hidden_states(policy, [Segment((0,) * length, None, [range(length)])], {})
        return sum(sizes.values())

    return (kept(8) - kept(4)) // 4
