"""report.html: the verdict, the curves and some answers, in one page that needs no network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from jinja2 import Environment, StrictUndefined

from groupwise.runs import atomic
from groupwise.runs.folder import Run, read_log
from groupwise.runs.summary import describe_evaluation

EXAMPLES = 8

_STEP_CURVES = {
    "reward": "Reward",
    "accuracy": "Accuracy of training samples",
    "flat_groups": "Flat groups",
    "truncated": "Completions cut off",
    "completion_length": "Tokens in a completion",
    "entropy": "Entropy",
    "kl": "KL to the reference",
}
_SHARES = {"accuracy", "flat_groups", "truncated"}


@dataclass(frozen=True)
class Curve:
    title: str
    points: list[tuple[float, float]]
    """Each coordinate from 0 to 1."""
    low: str
    high: str


def write_report(run: Run) -> None:
    summary, metrics = run.summary, run.metrics
    steps = max(summary["steps"], 1)
    curves = [_curve("Held-out accuracy", "accuracy", run.evaluations, steps)]
    curves += [_curve(title, key, metrics, steps) for key, title in _STEP_CURVES.items()]

    answers: dict[int, list[dict[str, Any]]] = {}
    for sample in read_log(run, "eval_samples"):
        if sample["group"] < EXAMPLES:
            answers.setdefault(sample["group"], []).append(sample)

    template = resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    page = Environment(autoescape=True, undefined=StrictUndefined).from_string(template)
    text = page.render(
        name=run.path.resolve().name,
        summary=summary,
        describe=describe_evaluation,
        curves=[curve for curve in curves if curve],
        examples=[(samples[0], samples[-1]) for samples in answers.values()],
        recipe=(run.path / "config.yaml").read_text("utf-8"),
    )
    atomic.write_file(run.path / "report.html", text)


def _curve(title: str, key: str, records: Sequence[Mapping[str, Any]], steps: int) -> Curve | None:
    values = {record["step"]: record[key] for record in records if record[key] is not None}
    if not values:
        return None
    low = min(0, *values.values())
    high = 1 if key in _SHARES else max(0, *values.values())
    points = [(step / steps, (value - low) / (high - low or 1)) for step, value in values.items()]
    style = ".0%" if key in _SHARES else ".3g"
    return Curve(title, points, format(low, style), format(high, style))
