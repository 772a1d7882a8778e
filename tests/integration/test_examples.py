"""The programs in examples/, on tiny models."""

import json
import runpy
from pathlib import Path

import pytest
from peft import PeftModel

from tests import ROOT
from tests.helpers import tiny
from tests.helpers.scoring import totals

EXAMPLES = ROOT / "examples"
REWARDS = ",".join(f"{EXAMPLES}/custom_reward.py:{name}" for name in ("shows_work", "sound_steps"))
UNJUDGED = "52 - 17 - 5 = 30 and 1,000 + 5 = 1005 and 3 + 4 = 7.5"


def test_custom_reward(cli, jsonl, train):
    rows = jsonl(
        "rows.jsonl", [{"completion": text} for text in ("2 + 3 = 5, and 5*2 = 11.", UNJUDGED)]
    )
    lines = cli("score", rows, "--rewards", REWARDS, "--json").out.splitlines()
    assert [json.loads(line)["rewards"] for line in lines] == [
        {"shows_work": 1, "sound_steps": 0.5},
        {"shows_work": 0, "sound_steps": None},
    ]
    assert list(train(rewards=REWARDS).metrics[0]["rewards"]) == ["shows_work", "sound_steps"]


def test_own_loop(model_folder, monkeypatch, capsys):
    tiny.classifier("judge", labels=2)
    flags = ["--model", model_folder, "--reward", "judge:LABEL_1", "--learning-rate", "1e-2"]
    monkeypatch.setattr("sys.argv", ["own_loop.py", *flags, "--epochs", "3"])
    runpy.run_path(str(EXAMPLES / "own_loop.py"), run_name="__main__")
    assert "Epoch 3: " in capsys.readouterr().out
    history = json.loads(Path("runs/cheerful/metrics.json").read_text())
    assert [(step["step"], 0 < step["reward"] < 1) for step in history] == [
        (n, True) for n in (1, 2, 3)
    ]
    adapted = PeftModel.from_pretrained(tiny.model(), "runs/cheerful")
    assert all(p.any() for name, p in adapted.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("name", ["classification", "extraction", "sql", "rubric", "agent"])
def test_a_guides_data_holds_out_no_training_prompt(name):
    """tests/docs/ trains on this data, by the guide's own commands."""
    runpy.run_path(str(EXAMPLES / name / "make_data.py"))
    trained, held_out = (
        {
            json.loads(line)["prompt"]
            for line in Path(f"data/{name}/{split}.jsonl").read_bytes().splitlines()
        }
        for split in ("train", "test")
    )
    assert trained
    assert held_out
    assert not trained & held_out


def test_the_sql_reward_compares_rows():
    runpy.run_path(str(EXAMPLES / "sql/make_data.py"))
    gold = "SELECT COUNT(*) FROM customers WHERE age > 30"
    replies = [gold.replace("> 30", ">= 31"), gold.replace("30", "40"), "DROP TABLE customers"]
    row = {"prompt": "?", "query": gold}
    assert totals([f"{EXAMPLES}/sql/reward.py:same_rows"], *replies, row=row) == [1, 0, 0]
