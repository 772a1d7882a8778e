"""The two promises: what a release stored still opens, and what it offered is still there."""

import json
import os
import shutil
from pathlib import Path

import pytest

import groupwise
from groupwise.runs.folder import read_log
from tests.data.released import make

RELEASES = sorted(path.parent for path in Path(make.__file__).parent.glob("*/surface.json"))


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda path: path.name)
def _work_in_a_copy(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        file.write_bytes(file.read_bytes().replace(make.HERE.encode(), os.fsencode(tmp_path)))
    make.date_weights()


def stored(name):
    return json.loads(Path(name).read_text())


@pytest.mark.parametrize("name", make.RUNS)
def test_a_run_opens_and_goes_on_as_its_own_release_would(name, cli):
    assert cli("report", name).status == 0
    assert groupwise.Run(name).summary["verdict"] in Path(name, "report.html").read_text()
    # In two parts, so that a checkpoint of today's is made from the old one, and read.
    for steps in (5, 8):
        run = groupwise.train(f"{name}/config.yaml", steps=steps, resume=True)

    later = stored(f"{name}.later.json")
    samples = [[s["step"], s["prompt"][-6:], s["completion"]] for s in read_log(run, "samples")]
    assert samples == later["samples"]
    for step, expected in zip(run.metrics, later["metrics"], strict=True):
        for key, value in expected.items():
            is_rounded = isinstance(value, float)
            assert step[key] == (pytest.approx(value, rel=1e-3, abs=1e-6) if is_rounded else value)


@pytest.mark.parametrize("name", ["lora", "full"])
def test_a_checkpoint_exports(name, cli):
    assert cli("export", name, "--checkpoint", "latest", "--output", "merged").status == 0


def test_an_evaluation_is_reused_whole_and_finished_if_cut_short(cli):
    attempts, results = Path("evaluation/attempts.jsonl"), stored("evaluation/results.json")
    before, written = attempts.read_text(), attempts.stat().st_mtime_ns
    assert results.items() <= json.loads(cli(*make.EVAL.split()).out).items()
    assert attempts.stat().st_mtime_ns == written

    attempts.write_text(before[: len(before) // 2])
    assert results.items() <= json.loads(cli(*make.EVAL.split()).out).items()
    for old, new in zip(before.splitlines(), attempts.read_text().splitlines(), strict=True):
        assert json.loads(old).items() <= json.loads(new).items()


def test_an_export_answers_as_it_did(cli):
    reply = cli("generate", "--model", "export", "--stop", "zz", "Hello").out
    assert reply == Path("export.reply.txt").read_text()


def test_names_parameters_options_and_flags_remain():
    then, now = stored("surface.json"), make.surface()
    for name, parameters in then["names"].items():
        assert set(parameters) <= set(now["names"][name]), name
        by_position = [each for each in parameters if "POSITIONAL" in each]
        assert now["names"][name][: len(by_position)] == by_position, name
    assert then["options"].items() <= now["options"].items()
    for command, flags in then["flags"].items():
        assert set(flags) <= set(now["flags"][command]), command
