"""An evaluation's figures as lines of text."""

from collections.abc import Iterator

from groupwise.runs.evidence import Record
from groupwise.runs.summary import describe_change, describe_evaluation


def describe_metrics(figures: Record) -> Iterator[str]:
    yield describe_evaluation(figures)
    shares = {f"pass@{k}": share for k, share in figures.get("pass_at", {}).items()}
    shares |= {"majority": figures.get("majority"), "best by reward": figures.get("best_of_n")}
    for name, share in shares.items():
        if share:
            yield _line(name, share["mean"], share["interval"])
    if figures["partial_accuracy"] is not None:
        yield _line("within 10%", figures["partial_accuracy"])
    if figures["format_asked"] and figures["format_accuracy"] is not None:
        yield _line("well formed", figures["format_accuracy"])
    for kind in ("task", "level", "subject"):
        for label, part in figures.get(f"by_{kind}", {}).items():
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


def describe_steps(figures: Record) -> Iterator[str]:
    steps = ", ".join(f"step {step}: {count}" for step, count in figures["wrong_steps"].items())
    yield (
        f"Of {figures['n']} solutions, {figures['right_answers']} reach the answer, and "
        f"{figures['undecided']} are undecided. First wrong steps: {steps or 'none'}."
    )
    if figures["compared"]:
        yield f"That agrees with {figures['accuracy']:.1%} of {figures['compared']} labels."


def _line(name: str, share: float, interval: tuple[float, float] | None = None) -> str:
    return f"  {name:<32} {share:6.1%}" + (
        f" ({interval[0]:.1%} to {interval[1]:.1%})" if interval else ""
    )
