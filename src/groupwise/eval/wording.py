"""An evaluation's metrics as lines of text."""

from collections.abc import Iterator

from groupwise.runs.evidence import Record
from groupwise.runs.summary import describe_change, describe_evaluation


def describe_metrics(metrics: Record) -> Iterator[str]:
    yield describe_evaluation(metrics)
    shares = {f"pass@{k}": share for k, share in metrics.get("pass_at", {}).items()}
    shares |= {"majority": metrics.get("majority"), "best by reward": metrics.get("best_of_n")}
    for name, share in shares.items():
        if share:
            yield _line(name, share["mean"], share["interval"])
    if metrics["partial_accuracy"] is not None:
        yield _line("within 10%", metrics["partial_accuracy"])
    if metrics["format_asked"] and metrics["format_accuracy"] is not None:
        yield _line("well formed", metrics["format_accuracy"])
    for kind in ("task", "level", "subject"):
        for label, part in metrics.get(f"by_{kind}", {}).items():
            if part["accuracy"] is not None:
                yield (
                    _line(f"{kind} {label}", part["accuracy"], part["interval"])
                    + f" of {part['n']}"
                )


def describe_difference(change: Record | None) -> str:
    if not change:
        return "The two models cannot be compared: too few problems were graded for both."
    low, high = change["interval"]
    lead = (
        "The first is better"
        if low > 0
        else "The second is better"
        if high < 0
        else "No clear difference"
    )
    measure = change["measure"]
    return (
        f"{lead}: the first's {measure} differs by {describe_change(change, measure)}. "
        f"It wins {change['wins']} problems, loses {change['losses']} and ties {change['ties']}."
    )


def describe_steps(metrics: Record) -> Iterator[str]:
    steps = ", ".join(f"step {step}: {count}" for step, count in metrics["wrong_steps"].items())
    yield (
        f"Of {metrics['n']} solutions, {metrics['right_answers']} reach the answer, and "
        f"{metrics['undecided']} are undecided. First wrong steps: {steps or 'none'}."
    )
    if metrics["compared"]:
        yield f"That agrees with {metrics['accuracy']:.1%} of {metrics['compared']} labels."


def _line(name: str, share: float, interval: tuple[float, float] | None = None) -> str:
    return f"  {name:<32} {share:6.1%}" + (
        f" ({interval[0]:.1%} to {interval[1]:.1%})" if interval else ""
    )
