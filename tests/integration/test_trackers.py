"""Weights & Biases offline and TensorBoard, each written and read back by its own library."""

import importlib.util
import json
from html import unescape
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.util.tensor_util import make_ndarray

from groupwise import UsageError
from groupwise.runs.folder import read_log
from groupwise.runs.trackers.to_tensorboard import TensorBoardTracker

MARKUP = "**a** | [b](c)\n\n# <b>d</b> `e` _f_"


def wandb_history(file):
    """The records of W&B's transaction log: blocks of 32 KiB, holding pieces with 7-byte heads."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, piece, rows = file.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if (left := -at % 32768) in range(1, 7):
            at += left
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        piece, at = piece + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # A whole record, or a record's last piece.
            items, piece = Record.FromString(piece).history.item, b""
            rows.append({".".join(i.nested_key) or i.key: json.loads(i.value_json) for i in items})
    return [row for row in rows if row]


def test_wandb(train, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    run = train(trackers="wandb", wandb_project="mine", steps=3)

    (file,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    steps = [row for row in wandb_history(file) if "train/reward" in row]
    assert [(row["step"], row["train/rewards/digits"]) for row in steps] == [
        (step["step"], step["rewards"]["digits"]) for step in run.metrics
    ]
    assert sum(steps[0]["train/histograms/advantage.values"]) == 8
    assert [row["step"] for row in wandb_history(file) if "eval/accuracy" in row] == [0, 3]
    table = json.loads((file.parent / "files" / steps[0]["train/samples.path"]).read_text())
    column = table["columns"].index("completion")
    written = [sample["completion"] for sample in read_log(run, "samples") if sample["step"] == 1]
    assert [row[column] for row in table["data"]] == written

    train(trackers="wandb", wandb_project="mine", steps=4, resume=True)
    assert {path.name for path in Path("run/wandb").glob("offline-run-*/*.wandb")} == {file.name}
    importlib.import_module("wandb").teardown()


def test_tensorboard(train):
    options = {"trackers": "tensorboard", "data": [MARKUP, "Hi"], "rewards": "finished"}
    train(**options, save_every=2)
    Path("run/checkpoints/step-000004/logs.json").unlink()  # So that steps 3 and 4 come twice.
    run = train(**options, steps=5, resume=True)
    events = EventAccumulator("run/tensorboard", size_guidance={"tensors": 0}).Reload()

    def read(tag):
        return [(event.step, make_ndarray(event.tensor_proto)) for event in events.Tensors(tag)]

    assert [step for step, _ in read("train/entropy")] == [1, 2, 3, 4, 5]
    entropies = [step["entropy"] for step in run.metrics]
    assert [float(value) for _, value in read("train/entropy")] == pytest.approx(entropies)
    assert [step for step, _ in read("eval/accuracy")] == [0, 5]
    assert read("train/histograms/rewards/finished")[0][1][:, 2].sum() == 8
    shown = markdown_to_safe_html(read("train/samples")[0][1].item())
    assert MARKUP in unescape(shown.replace("<br>", "\n"))
    assert "<b>" not in shown


def test_a_tracker_that_fails_does_not_end_the_run(train, monkeypatch, caplog):
    monkeypatch.setattr(TensorBoardTracker, "log", lambda *_: 1 / 0)
    assert len(train(trackers="tensorboard").metrics) == 4
    assert caplog.text.count("Logging to tensorboard failed") == 1


@pytest.mark.parametrize("options", [{"trackers": "wandb"}, {"quantization": "4bit"}])
def test_a_missing_extra_is_named_before_anything_is_written(train, monkeypatch, options):
    find = importlib.util.find_spec
    missing = ("wandb", "bitsandbytes")
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n in missing else find(n, *a)
    )
    with pytest.raises(UsageError, match="extra: pip install"):
        train(**options)
    assert not Path("run").exists()
