"""Try a model on a few tokens: does it compute the same with Groupwise's caches as with none?"""

import mlx.core as mx
import numpy as np

from groupwise.backends.choosing import Unsuited
from groupwise.backends.mlx.caches import Continuation
from groupwise.backends.mlx.policy import Policy
from groupwise.backends.mlx.scoring import Scorer
from groupwise.backends.mlx.writer import MlxWriter
from groupwise.backends.planner import LearningPlan, SamplingPlan
from groupwise.backends.scheduling import start_drafts
from groupwise.errors import UsageError, first_line
from groupwise.protocols import no_progress
from groupwise.records import Request, Sampling, Target, TargetGroup

_PROMPTS = ((3, 4, 5, 6, 7), (9, 8), (5, 3, 4))


def check_model(policy: Policy) -> None:
    kind = policy.loaded.config["model_type"]
    try:
        gap = _largest_gap(policy)
    except UsageError:
        raise
    except Exception as error:  # Unknown model code can refuse such a cache in any way.
        raise Unsuited(f"mlx-lm's {kind} cannot batch rows: {first_line(error)}") from error
    if not gap <= (1e-3 if policy.loaded.dtype == mx.float32 else 0.25):
        raise Unsuited(f"mlx-lm's {kind} differs by {gap:.2g} when prompts are shared")


def _largest_gap(policy: Policy) -> float:
    """Between the model's own log-probabilities and, on average, the sampler's or the learner's."""
    requests = [Request(prompt, 3, (0,)) for prompt in _PROMPTS]
    drafts = start_drafts(requests, Sampling(1, 1.0, lambda _: False))
    MlxWriter(policy).write(drafts, SamplingPlan(3, 3, 64, merged=False), no_progress)
    rows = {(row.request.prompt_ids, tuple(row.ids)): row.logprobs for (row,) in drafts}
    groups = [TargetGroup(prompt, (Target(ids, (), ()),) * 2) for prompt, ids in rows]
    learned = Scorer(policy, 1.0).measure(groups, LearningPlan(64, 2**22, checkpointing=False))

    own = []
    for prompt, ids in rows:
        logits = policy.model(mx.array([prompt + ids[:-1]]))[0, -len(ids) :].astype(mx.float32)
        own.append(np.array(logits[mx.arange(len(ids)), mx.array(ids)] - logits.logsumexp(-1)))
    gaps = [np.abs(np.subtract([found[key] for key in rows], own)) for found in (rows, learned)]
    return float(np.max([gap.mean() for gap in gaps]))


def ignored_window(policy: Policy) -> int | None:
    """The model's sliding window, if mlx-lm leaves it out. Up to there it is still right."""
    config, caches = policy.loaded.config, [Continuation() for _ in policy.blocks]
    policy.hidden(mx.array([[0, 0]]), caches)
    slides = "sliding_attention" in config.get("layer_types", ["sliding_attention"])
    if not slides or config.get("use_sliding_window") is False or any(c.windowed for c in caches):
        return None
    window: int | None = config.get("sliding_window")
    return window
