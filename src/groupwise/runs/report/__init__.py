"""report.html: one page on one run or several, which needs no network."""

import base64
import hashlib
import html
import time
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from groupwise.runs.folder import RunFolder
from groupwise.runs.logs import prompt_text
from groupwise.runs.report import content
from groupwise.runs.report.browser import shortened
from groupwise.runs.report.thumbnails import page_thumbnails
from groupwise.runs.summary import lost_sets
from groupwise.runs.wording import (
    describe_best,
    describe_change,
    describe_comparisons,
    describe_confusion,
    describe_evaluation,
    describe_reply,
    describe_rewards,
)
from groupwise.system import atomic

MARK = '<meta name="generator" content="Groupwise">'
LIVE_MARK = '<meta name="groupwise" content="live">'
BUDGET = 20_000_000
"""Characters for the training groups. Held-out replies get half as many, and images a quarter."""
NOTEBOOK_BUDGET = 1_000_000
"""A notebook stores what it shows."""


def write_report(runs: Sequence[RunFolder], path: Path, *, is_live: bool = False) -> None:
    """A run that has not finished is shown as far as it has come. A live page reloads itself."""
    atomic.write_file(path, _page(runs, BUDGET, is_live))


def notebook_frame(run: RunFolder) -> str:
    """Return the report in a frame, which keeps its styles and script apart from the notebook's."""
    page = _page([run], NOTEBOOK_BUDGET, False).encode(errors="backslashreplace").decode()
    return (
        '<iframe title="Groupwise report" sandbox="allow-scripts" '
        f'style="border: 0; height: 48rem; width: 100%" srcdoc="{html.escape(page)}"></iframe>'
    )


def has_mark(path: Path, mark: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark.encode() in file.read(1000)


def _page(runs: Sequence[RunFolder], budget: int, is_live: bool) -> str:
    names = [run.path.resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run.path) for run in runs]
    shown = [
        content.ReportedRun.of(run, name, colour, budget // len(runs))
        for colour, (run, name) in enumerate(zip(runs, names, strict=True))
    ]
    views = content.held_out_views(shown, budget // 2)
    groups = [run.selection.groups for run in shown]
    thumbnails = page_thumbnails([run.path for run in runs], views, groups, budget // 4)
    return _template().render(
        runs=shown,
        is_live=is_live and not shown[0].finished,
        held_out_curves=content.held_out_curves(shown),
        curves=content.curves(shown),
        differences=content.differing_options(shown),
        against_first=[content.against(shown[0], run) for run in shown],
        data={"written": time.time(), "views": views, "groups": groups, "thumbnails": thumbnails},
    )


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__name__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {
        "best": describe_best,
        "change": describe_change,
        "comparisons": describe_comparisons,
        "confusion": describe_confusion,
        "evaluation": describe_evaluation,
        "lost_sets": lost_sets,
        "reply": describe_reply,
        "rewards": describe_rewards,
        "prompt": prompt_text,
        "shortened": shortened,
    }
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    # The page's policy allows no script but the one with this digest.
    script = (files(__name__) / "templates" / "report.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return environment.get_template("page.html.jinja", globals={"script": script, "digest": digest})
