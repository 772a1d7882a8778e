"""The data that the page's script browses: training groups, and held-out replies in pairs."""

import json
import math
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import Any

from groupwise.runs.logs import Record, image_origin, mean_of, prompt_text
from groupwise.runs.samples import Evaluated, Pair, Samples, pair_replies, why_incomparable
from groupwise.runs.wording import describe_left_out, describe_reply, describe_rewards

LONGEST_TEXT = 20_000
SHORTEST_CUT = 200
"""However many held-out problems there are, a text keeps this many characters."""
FEW_VALUES = 12
RANGES = 5
"""A column with more than `FEW_VALUES` numbers is broken down into this many ranges."""

Json = dict[str, Any]


def shortened(text: str, longest: int = LONGEST_TEXT) -> str:
    """Return both ends of a long text: the answer is at the end."""
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def _reply(sample: Record, metric: str, longest: int = LONGEST_TEXT) -> list[Any]:
    """Return what report.js reads as [text, note, correct, advantage], and then any images."""
    advantage = sample.get("advantage")
    return [
        shortened(describe_reply(sample), longest),
        shortened(describe_rewards(sample, metric), longest),
        sample["correct"] if metric == "accuracy" else None,
        advantage and round(advantage, 3),
        *_images(sample, of_row=False).values(),
    ]


def _images(sample: Record, *, of_row: bool) -> Json:
    """Return the digest and caption of each image of a sample's prompt, or else of its episode."""
    images = [
        [image["digest"], f"{number}: {os.path.basename(image_origin(image))}"]
        for number, image in enumerate(sample.get("images", ()), 1)
        if bool(image["row"]) == of_row
    ]
    return {"images": images} if images else {}


class GroupSelection:
    """The training groups that fit in about `budget` characters.

    If all do not, it keeps every second step, or every fourth and so on, and always the latest.
    """

    def __init__(self, steps: Sequence[int], metric: str, budget: int) -> None:
        """`steps` are those that sampled a batch."""
        self._places = {step: place for place, step in enumerate(steps)}
        self._metric, self._budget, self._stride = metric, budget, 1
        self._groups: dict[int, list[Json]] = {}
        self._sizes, self._size = Counter[int](), 0
        self.total = 0
        """How many groups it was offered."""

    @property
    def groups(self) -> list[Json]:
        return [group for groups in self._groups.values() for group in groups]

    def add(self, samples: Samples) -> None:
        self.total += 1
        first, step = samples[0], samples[0]["step"]
        # The first and the latest step always stay, so neither may take over half.
        if not self._keeps(step) or self._sizes[step] > self._budget // 2:
            return
        best_first = sorted(samples, key=lambda s: -(s["advantage"] or 0))
        group = {
            "step": step,
            "number": first["group"],
            "prompt": shortened(prompt_text(first)),
            **_images(first, of_row=True),
            "task": first.get("task"),
            "flat": first["flat"],
            "reward": mean_of(samples, "reward"),
            "tokens": max(sample["tokens"] for sample in samples),
            "cut": sum(sample["finish_reason"] == "length" for sample in samples),
            "replies": [_reply(sample, self._metric) for sample in best_first],
        }
        self._groups.setdefault(step, []).append(group)
        size = len(json.dumps(group, ensure_ascii=False, separators=(",", ":")))
        self._sizes[step] += size
        self._size += size
        while self._size > self._budget and self._stride < len(self._places):
            self._stride *= 2
            for dropped in [step for step in self._groups if not self._keeps(step)]:
                del self._groups[dropped]
                self._size -= self._sizes.pop(dropped)

    def _keeps(self, step: int) -> bool:
        place = self._places.get(step, 0)
        return place % self._stride == 0 or place == len(self._places) - 1


def held_out_view(
    before: Evaluated | None, after: Evaluated, labels: tuple[str, str], budget: int
) -> Json:
    """Return the problems that the verdict counts, with both evaluations' replies to each.

    `labels` name the two evaluations. Texts are shortened to fit in about `budget` characters.
    """
    every = pair_replies(before, after)
    pairs, metric = [pair for pair in every if not pair.left_out], after.record.metric
    texts = sum(1 + len(pair.before) + len(pair.after) for pair in pairs)
    longest = min(LONGEST_TEXT, max(SHORTEST_CUT, budget // max(1, texts)))
    left_out = describe_left_out(Counter(pair.left_out for pair in every if pair.left_out))
    mismatch = before and why_incomparable(before, after)
    return {
        "labels": labels,
        "metric": metric,
        "headline": _headline(pairs, metric, labels),
        "note": f"Gains and losses are not known: {mismatch}. {left_out}" if mismatch else left_out,
        "columns": list(_columns(pairs).items()),
        "problems": [
            {
                "id": pair.problem_id,
                "prompt": shortened(prompt_text(pair.after[0]), longest),
                **_images(pair.after[0], of_row=True),
                "gold": shortened(str(pair.after[0]["gold"] or ""), SHORTEST_CUT),
                "before": [_reply(sample, metric, longest) for sample in pair.before],
                "after": [_reply(sample, metric, longest) for sample in pair.after],
                "scoreBefore": pair.score_before,
                "score": pair.score,
            }
            for pair in pairs
        ],
    }


def _headline(pairs: Sequence[Pair], metric: str, labels: tuple[str, str]) -> str:
    text = f"{labels[1]}: {len(pairs):,} held-out problems, scored by {metric}."
    if metric == "accuracy":
        wrong = sum(pair.score is not None and pair.score < 1 for pair in pairs)
        how = " in at least one attempt" if any(pair.after[1:] for pair in pairs) else ""
        text = f"{labels[1]}: wrong{how} on {wrong:,} of {len(pairs):,} held-out problems."
    if changes := [pair.change for pair in pairs if pair.change is not None]:
        gained, lost = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
        text += f" It gained {gained:,} and lost {lost:,}."
    return text


def _columns(pairs: Sequence[Pair]) -> dict[str, list[str]]:
    """Return each problem's value in each column, with the columns that group best first."""
    samples = [pair.after[0] for pair in pairs]
    names = dict.fromkeys(name for sample in samples for name in sample["columns"])
    columns = {name: [sample["columns"].get(name) for sample in samples] for name in names}
    derived = {
        "(task)": [sample.get("task") for sample in samples],
        "(gold answer)": [sample["gold"] for sample in samples],
        "(characters in the prompt)": [len(prompt_text(sample)) for sample in samples],
        "(how the reply ended)": list(map(_ending, samples)),
    }
    columns |= {name: values for name, values in derived.items() if any(values)}
    labelled = {name: value_labels(values) for name, values in columns.items()}

    def rank(name: str) -> tuple[bool, bool]:
        distinct = len(set(labelled[name]))
        has_ranges = distinct < len(set(map(str, columns[name])))
        return not 1 < distinct <= max(FEW_VALUES, len(samples) // 3), has_ranges

    return {name: labelled[name] for name in sorted(labelled, key=rank)}


def _ending(sample: Record) -> str:
    if sample["finish_reason"] == "length":
        return "cut off"
    is_unread = sample["correct"] == 0 and sample["gold"] and sample["extracted"] is None
    return sample.get("ending") or ("no answer could be read" if is_unread else "finished")


def value_labels(values: Sequence[Any]) -> list[str]:
    """Return each value as text or, in a column of many numbers, the range that it falls in."""
    texts = ["" if value is None else shortened(str(value).strip(), 200) for value in values]
    try:
        numbers = {text: float(text) for text in texts if text}
    except ValueError:
        numbers = {}
    ranges: dict[str, str] = {}
    if len(numbers) > FEW_VALUES and all(map(math.isfinite, numbers.values())):
        ordered = sorted(filter(None, texts), key=numbers.__getitem__)
        starts = [numbers[ordered[len(ordered) * part // RANGES]] for part in range(RANGES)]
        parts: dict[int, list[str]] = {}
        for text in ordered:
            parts.setdefault(bisect_right(starts, numbers[text]), []).append(text)
        for part in parts.values():
            ranges |= dict.fromkeys(part, " to ".join(dict.fromkeys((part[0], part[-1]))))
    return [ranges.get(text, text) or "(blank)" for text in texts]
