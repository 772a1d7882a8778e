"""A shop's help desk. It finds the order that a message is about, and answers from its record.

python examples/agent/agent.py "I am customer 5242. When will order 1663 arrive?"
"""

import json
import sys
from pathlib import Path

from openai import OpenAI

client = OpenAI()
ORDERS = json.loads(Path("data/agent/orders.json").read_text())

FIND = [
    {"role": "system", "content": "Find the order number."},
    {"role": "user", "content": "I live at number 12. Has order 5530 left?"},
    {"role": "assistant", "content": "5530"},
]
ANSWER = [
    {"role": "system", "content": "Answer from the record."},
    {"role": "user", "content": "Record: status: packed, weight: 2 kg\nHow heavy is order 5530?"},
    {"role": "assistant", "content": "2 kg"},
]


def ask(messages: list[dict], text: str) -> str:
    """Add a user's turn and the model's reply to the messages, and return the reply."""
    messages.append({"role": "user", "content": text})
    response = client.chat.completions.create(model="gpt-4o-mini", messages=messages, max_tokens=8)
    reply = response.choices[0].message.content or ""
    messages.append({"role": "assistant", "content": reply})
    return reply.strip()


def help_desk(prompt: str) -> str:
    search = [*FIND]
    number = ask(search, prompt)
    if number not in ORDERS:
        number = ask(search, "There is no such order. Try again.")
    if number not in ORDERS:
        return "Sorry, I cannot find that order."
    record = ", ".join(f"{name}: {value}" for name, value in ORDERS[number].items())
    return ask([*ANSWER], f"Record: {record}\n{prompt}")


if __name__ == "__main__":
    for message in sys.argv[1:]:
        print(help_desk(message))
