"""Cut GSM8K's short solutions down to their sums: `python terse_solutions.py IN.jsonl OUT.jsonl`.

Warmed up on whole solutions, a 135M model learns to ramble, and RL has nothing to start from.
"""

import json
import re
import sys
from pathlib import Path

source, target = map(Path, sys.argv[1:])
rows = []
for row in map(json.loads, source.read_bytes().splitlines()):
    answer = row["answer"].rpartition("#### ")[2]
    sums = [re.sub(r"([-+*/=])", r" \1 ", each) for each in re.findall(r"<<(.*?)>>", row["answer"])]
    if 1 <= len(sums) <= 2 and sums[-1].endswith(f"= {answer}"):
        solution = "\n".join([*sums, f"#### {answer}"])
        rows.append({"question": row["question"], "answer": answer, "solution": solution})
target.write_text("".join(json.dumps(row) + "\n" for row in rows))
