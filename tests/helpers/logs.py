"""A run's folder with logs that are written by hand, so that a test knows what is in them."""

import json
from dataclasses import replace
from pathlib import Path

from groupwise.runs.evaluation import score_totals
from tests import ROOT
from tests.helpers.records import record

STORED = ROOT / "tests/data/released/56301a2/lora"


def sample(step, group, prompt, completion, reward, **more):
    usual = {"prefill": "", "extracted": None, "gold": "7", "correct": float(reward >= 1)}
    usual |= {"reward": reward, "rewards": {"accuracy": reward}, "tokens": len(completion)}
    usual |= {"finish_reason": "stop", "custom": {}}
    return {"step": step, "group": group, "prompt": prompt, "completion": completion} | usual | more


class Logs:
    def __init__(self, path="run"):
        self.path = Path(path)
        self.path.mkdir(parents=True)
        for name in ("run.json", "config.yaml"):
            (self.path / name).write_bytes((STORED / name).read_bytes())

    def append(self, log, rows):
        with (self.path / f"{log}.jsonl").open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def step(self, step, groups):
        """`groups` has each prompt's replies, as (text, reward) or (text, reward, more fields)."""
        for number, (prompt, replies) in enumerate(groups.items()):
            rewards = [reply[1] for reply in replies]
            rows = [
                sample(step, number, prompt, text, reward)
                | {"advantage": reward - sum(rewards) / len(rewards)}
                | {"flat": len(set(rewards)) == 1}
                | dict(*more)
                for text, reward, *more in replies
            ]
            self.append("samples", rows)
        self.append("metrics", [_first_line("metrics") | {"step": step}])

    def evaluation(self, step, replies, columns=None, **changes):
        """`replies` has (text, 1 or 0) for each prompt, and `columns` its row's other columns."""
        rows = [
            sample(step, number, prompt, text, right, columns=(columns or {}).get(prompt, {}))
            for number, (prompt, (text, right)) in enumerate(replies.items())
        ]
        self.append("eval_samples", rows)
        made = record({prompt: right for prompt, (_, right) in replies.items()}, step=step)
        scores = score_totals(list(made.problems.values()), "accuracy")
        made = replace(made, totals={**made.totals, **scores, "completion_length": 3}, **changes)
        self.append("evaluations", [made.to_line()])


def _first_line(log):
    return json.loads((STORED / f"{log}.jsonl").read_text().partition("\n")[0])
