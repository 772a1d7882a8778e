"""Keep the problems that a run is judged on apart from those that it trains on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from groupwise.config import Config
from groupwise.data.holdout import DEFAULT_SHARE, FEWEST_BY_DEFAULT, held_out_rows
from groupwise.data.mistakes import names_mistakes
from groupwise.data.order import fixed_subset
from groupwise.data.overlap import SOURCE, Fingerprints, Mask, overlap, problem_keys
from groupwise.data.run_data import RunData
from groupwise.data.selection import pass_rate
from groupwise.data.splits import are_kept_rows
from groupwise.data.store import select
from groupwise.errors import UsageError
from groupwise.rewards.golds import is_whole_reply
from groupwise.runs.folder import RunFolder
from groupwise.runs.resuming import resumed_run
from groupwise.runs.trained_on import behind, fingerprints
from groupwise.types import Problem, Progress

LEAST_SHARE_LEFT = 0.1
"""With less of the training data left than this, it was mostly the held-out data itself."""
SAMPLED = 200


@dataclass(frozen=True)
class Separation:
    data: RunData
    """With no held-out problem among the rows to train on, unless `is_as_given`."""
    trained: Fingerprints
    """All that the weights will have been trained on, in this run and the runs before it."""
    held: Fingerprints
    """All that this run and those before it hold out, and that no later one may train on."""
    is_as_given: bool
    """Whether this resumes a run that began with its rows as they were given, and keeps them."""
    is_share: bool
    """Whether the verdict's problems are a share of `data`."""
    removed: int
    """How many rows are not trained on, because this run or an earlier one holds them out."""
    why_unjudged: str | None
    """Why nothing is held out, if nothing is."""
    allows_warm_up: bool
    """Whether one may be chosen. It must not change what a resume holds out, and an evaluation's
    mistakes are too few and too odd to be learned by heart."""


def separate(config: Config, data: RunData, progress: Progress) -> Separation:
    """Hold out a share if no held-out data is named, and take all overlap out of training."""
    fingerprint = partial(Fingerprints.of, options=config, progress=progress)
    resumed = resumed_run(config)
    is_as_given = resumed is not None and resumed.record["rows_as_given"]

    rows = fingerprint(data.train)
    keys = problem_keys(rows)
    is_held, why_unjudged = np.zeros(len(keys), dtype=bool), None
    if None in data.held_out:
        if config.holdout:
            raise UsageError(
                "holdout is set, but the data has a held-out split already. Leave holdout unset, "
                "or give only the training file as data."
            )
    elif config.holdout or not data.held_out:
        why_unjudged = _why_not(config, data.train)
        if not why_unjudged:
            is_held = held_out_rows(keys, config.holdout)
            why_unjudged = None if is_held.any() else _TOO_SMALL
    share = {None: list(select(data.train, is_held))} if is_held.any() else {}
    held_out = share | data.held_out

    judged = [
        fingerprint(problems, options=config.for_set(name) if name else config)
        for name, problems in held_out.items()
        if not is_as_given
    ]

    earlier = Fingerprints.joined([]) if is_as_given else _held_earlier(config, resumed, judged)

    def without_overlap(name: str, side: Fingerprints, keep: Mask) -> Mask:
        given = int(keep.sum())
        for other in (*judged, earlier):
            keep = keep & ~overlap(side, other)[0]
        if (left := int(keep.sum())) < min(given, max(2, LEAST_SHARE_LEFT * given)):
            remedy = "give other held-out data, or give none, and a share of data is held out."
            if len(earlier.table) or are_kept_rows(config.eval_data):
                remedy = f"an earlier round's stay held out, so give other rows as {name}."
            raise UsageError(
                f"{given - left} of the {given} rows of {name} are also held out, which leaves "
                f"{left or 'none'} to train on. A verdict needs problems that the model has not "
                f"seen: {remedy}"
            )
        return keep

    keep, removed, tables = ~is_held, 0, []
    demonstrations = data.demonstrations
    if config.steps or demonstrations is None or demonstrations is data.train:
        keep = without_overlap("data", rows, keep)
        removed += int((~is_held & ~keep).sum())
        tables.append(rows.only(keep).table)
    train = select(data.train, keep)
    if demonstrations is data.train:
        demonstrations = train
    elif demonstrations is not None:
        shown = fingerprint(demonstrations)
        keep = without_overlap("sft_data", shown, np.ones(len(demonstrations), dtype=bool))
        removed += int((~keep).sum())
        tables.append(shown.only(keep).table)
        demonstrations = select(demonstrations, keep)

    tables.append(behind(config.model, config.adapter).table)
    if resumed and not is_as_given:  # The runs before it may since have been deleted.
        tables.append(fingerprints(resumed, "trained_on").table)
    return Separation(
        data=RunData(train, held_out, demonstrations),
        trained=Fingerprints.joined(tables),
        held=Fingerprints.joined([earlier.table, *(side.asked for side in judged)]),
        is_as_given=is_as_given,
        is_share=bool(share),
        removed=removed,
        allows_warm_up=not names_mistakes(config) and _can_be_checked(config, data.train),
        why_unjudged=why_unjudged,
    )


def _held_earlier(
    config: Config, resumed: RunFolder | None, judged: Sequence[Fingerprints]
) -> Fingerprints:
    """Return the problems that earlier rounds held out, apart from the sets that judge this one."""
    tables = [behind(config.model, config.adapter, side="held_out").table]
    if resumed:  # The runs before it may since have been deleted.
        tables.append(fingerprints(resumed, "held_out").table)
    own = np.array([side.table[0, SOURCE] for side in judged], np.uint64)
    earlier = Fingerprints.joined(table[~np.isin(table[:, SOURCE], own)] for table in tables)
    return replace(earlier, columns_are_read=config.hands_over_rows)


_TOO_SMALL = (
    f"the data has fewer than {FEWEST_BY_DEFAULT / DEFAULT_SHARE:.0f} distinct problems, too few "
    "to spare some for a verdict. Give eval_data, or a holdout such as 0.2"
)


def _why_not(config: Config, problems: Sequence[Problem]) -> str | None:
    """Say why no share is held out, if there is a reason other than the data's size."""
    if config.holdout == 0:
        return "holdout is 0. For a verdict, leave it unset or give eval_data"
    if names_mistakes(config) or all(pass_rate(problem) == 0 for problem in problems):
        bias = (
            "these problems were chosen for being answered wrongly, so on a share of them any "
            "change would look like a gain. For a verdict, give eval_data"
        )
        if config.holdout:
            raise UsageError(f"holdout is set, but {bias} in its place.")
        return bias
    if config.holdout:
        return None
    if (config.has_warm_up or config.teacher is not None) and not _can_be_checked(config, problems):
        return "most rows have no short answer to check. For a verdict, give rewards such as judge"
    return None


def _can_be_checked(config: Config, problems: Sequence[Problem]) -> bool:
    """Rows for a warm-up or a teacher need not suit the default reward."""
    golds = [problem.answer for problem in fixed_subset(problems, SAMPLED)]
    uncheckable = sum(gold is None or is_whole_reply(gold) for gold in golds)
    return bool(config.differing("rewards")) or 2 * uncheckable <= len(golds)
