"""Write made-up complaints to data/rubric. They have no answers: a judge marks the replies."""

import json
from pathlib import Path

COMPLAINTS = [
    "My {} arrived broken.",
    "I was charged twice for my {}.",
    "My {} is two weeks late.",
    "You sent me the wrong {}.",
]
ITEMS = {
    "train": ["lamp", "kettle", "printer", "radio", "toaster", "camera", "heater", "blender"],
    "test": ["monitor", "chair", "clock", "jacket", "phone", "mirror"],
}

folder = Path("data/rubric")
folder.mkdir(parents=True, exist_ok=True)
for split, items in ITEMS.items():
    rows = [{"prompt": text.format(item)} for item in items for text in COMPLAINTS]
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
