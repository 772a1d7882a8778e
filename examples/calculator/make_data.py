"""Write demonstrations of the calculator to data/calculator.jsonl."""

import json
from pathlib import Path

import reasoning_gym

# Far from the seeds that Groupwise trains and evaluates on.
items = reasoning_gym.create_dataset("chain_sum", size=200, seed=10**6, min_digits=3, max_terms=4)
rows = []
for item in items:
    function = {"name": "calculator", "arguments": {"expression": item["metadata"]["expression"]}}
    messages = [
        {"role": "user", "content": item["question"]},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]},
        {"role": "tool", "name": "calculator", "content": item["answer"]},
        {"role": "assistant", "content": item["answer"]},
    ]
    rows.append(json.dumps({"messages": messages}) + "\n")
Path("data").mkdir(exist_ok=True)
Path("data/calculator.jsonl").write_text("".join(rows))
