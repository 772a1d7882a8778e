"""The tutorial, the guides and the notebook, as they are written, on a tiny model."""

from pathlib import Path

import pytest

import groupwise
from tests import ROOT
from tests.docs.pages import SHORT_RUN, USUAL_MODEL, Reader, publish_tiny

pytestmark = pytest.mark.docs

PAGES = [ROOT / "docs/start/tutorial.md", *sorted(ROOT.glob("docs/guides/*.md"))]
JUDGED_BY_REWARD = {"sql", "rubric"}
"""The guides that say that their metric is the reward. In the others it is accuracy."""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_can_be_followed_to_a_verdict(page, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Reader(page.read_text("utf-8")) as reader:
        reader.follow()
    summaries = [groupwise.Run(folder).summary for folder in Path("runs").iterdir()]
    assert summaries
    for summary in summaries:
        assert summary["after"]["score"] is not None
        assert summary["metric"] == ("reward" if page.stem in JUDGED_BY_REWARD else "accuracy")


def test_a_page_with_a_stale_flag_fails():
    with pytest.raises(AssertionError), Reader("```sh\ngroupwise eval --gone\n```\n") as reader:
        reader.follow()


def test_the_notebook_runs_in_jupyter():
    import nbclient
    import nbformat

    publish_tiny(USUAL_MODEL)
    notebook = nbformat.read(ROOT / "docs/start/groupwise.ipynb", as_version=4)
    shorten = (
        "import groupwise\n"
        "whole = groupwise.train\n"
        f"groupwise.train = lambda **options: whole(**options | {SHORT_RUN})"
    )
    notebook.cells.insert(0, nbformat.v4.new_code_cell(shorten))
    nbclient.NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("<iframe" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert Path("todo-model/config.json").is_file()
