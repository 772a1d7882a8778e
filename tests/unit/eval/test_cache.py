"""An evaluation's folder: which chunks are made again, and which folders are refused."""

from pathlib import Path

import pytest

from groupwise import UsageError
from groupwise.eval.cache import ResultCache


def fill(failing=(), settings=None):
    """Returns the rows' values, and the chunks that had to be made."""
    made = []

    def work(chunk):
        made.append(chunk)
        return [{"value": 2 * chunk + n, "failure": chunk in failing or None} for n in (0, 1)]

    rows = ResultCache(Path("out"), settings or {"seed": 0}).fill([2, 2, 2], work)
    return [row["value"] for row in rows], made


def test_only_chunks_that_failed_or_were_cut_short_are_made_again():
    whole = list(range(6))
    assert fill(failing={1}) == (whole, [0, 1, 2])
    assert fill() == (whole, [1])
    assert fill() == (whole, [])
    saved = Path("out/attempts.jsonl")
    saved.write_bytes(saved.read_bytes()[:-3])
    assert fill() == (whole, [2])


def test_other_settings_and_other_files_are_refused():
    fill()
    with pytest.raises(UsageError, match="differs in seed"):
        fill(settings={"seed": 1})
    for added in ("agent", "response_format"):  # Earlier releases saved neither.
        assert fill(settings={"seed": 0, added: None})[1] == []
        Path("out/eval.json").write_text('{"format_version": 1, "settings": {"seed": 0}}')
        with pytest.raises(UsageError, match=f"differs in {added}"):
            fill(settings={"seed": 0, added: "set"})
    Path("out/eval.json").unlink()
    with pytest.raises(UsageError, match="in use by other files"):
        fill()
