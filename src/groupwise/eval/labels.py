"""For a classification: accuracy by label, and which labels are taken for which."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from groupwise.eval.evaluate import Row
from groupwise.rewards.golds import Labels

CONFUSIONS = 10


def label_metrics(problems: Sequence[Sequence[Row]], *, is_metric: bool) -> dict[str, Any]:
    """Nothing, unless the golds are few labels and the replies are meant to be labels too."""
    answered = [each for each in problems if each[0]["gold"] is not None]
    if not (labels := Labels([each[0]["gold"] for each in answered])):
        return {}
    pairs = Counter(
        (labels.of(row["gold"]), labels.of(row["gold"] if row["correct"] else row["extracted"]))
        for each in answered
        for row in each
    )
    wanted, given = Counter[Any](), Counter[Any]()
    for (gold, said), count in pairs.items():
        wanted[gold] += count
        given[said] += count
    if not is_metric and 2 * given[None] > given.total():
        return {}
    right = Counter(labels.of(r["gold"]) for each in answered for r in each if r["correct"])
    return {
        "by_label": {
            label: {"n": count, "accuracy": right[label] / count, "given": given[label]}
            for label, count in sorted(wanted.items())
        },
        "confusions": [
            {"gold": gold, "given": said, "count": count}
            for (gold, said), count in pairs.most_common()
            if gold != said
        ][:CONFUSIONS],
    }
