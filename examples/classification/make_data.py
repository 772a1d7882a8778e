"""Write made-up support tickets to data/classification. No held-out wording is trained on."""

import itertools
import json
import random
from pathlib import Path

TICKETS = {
    "billing": [
        "I was charged twice for the {item}.",
        "The invoice for my {item} shows the wrong amount.",
        "Why is there an extra fee on the bill for my {item}?",
        "My card payment for the {item} was declined.",
        "You took too much money for the {item}.",
        "The price that I paid for the {item} is higher than the one you listed.",
        "There is a second charge for the {item} on my statement.",
        "Please correct the tax on the invoice for my {item}.",
    ],
    "shipping": [
        "My {item} has not arrived yet.",
        "Where is the parcel with my {item}?",
        "The {item} went to the wrong address.",
        "When will the {item} be delivered?",
        "The tracking for my {item} has not moved in a week.",
        "The courier never came with my {item}.",
        "I am still waiting for the package with the {item}.",
        "Can you deliver the {item} a day earlier?",
    ],
    "login": [
        "I forgot my password, so I cannot order the {item}.",
        "My account is locked, and I wanted to buy the {item}.",
        "I cannot sign in to look at the {item}.",
        "The site rejects my username when I try to get the {item}.",
        "The code to verify my account never works, and I need the {item}.",
        "I get signed out each time I open the page of the {item}.",
        "How do I reset my password before I buy the {item}?",
        "I lost access to the account where I saved the {item}.",
    ],
    "defect": [
        "The {item} stopped working after a day.",
        "There is a crack in my {item}.",
        "My {item} does not turn on.",
        "The {item} is broken.",
        "The {item} makes a loud noise and smells of smoke.",
        "A part has fallen off the {item}.",
        "My new {item} is faulty and keeps switching off.",
        "The button on the {item} has snapped.",
    ],
}
ITEMS = ["lamp", "kettle", "printer", "radio", "toaster", "camera", "heater", "blender", "monitor"]
OPENINGS = ["", "Hello. ", "Please help. "]


def rows(wordings: slice) -> list[dict[str, str]]:
    made = [
        {"prompt": opening + text.format(item=item), "answer": label}
        for label, texts in TICKETS.items()
        for text, item, opening in itertools.product(texts[wordings], ITEMS, OPENINGS)
    ]
    return random.Random(0).sample(made, len(made))


folder = Path("data/classification")
folder.mkdir(parents=True, exist_ok=True)
for split, wordings in {"train": slice(6), "test": slice(6, None)}.items():
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows(wordings)))
