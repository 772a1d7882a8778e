"""A policy that says what a test tells it to, and tools and environments for it."""

import json
import random
import re
from importlib.resources import files

from groupwise.backends.pytorch.generate.generator import FastGenerator
from tests.helpers import tiny

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def published(name):
    """A model's own template, from the copy that TRL ships."""
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def script(monkeypatch, say, tokenizer=None):
    """`say(text so far, index in the group)` gives each turn."""
    tokenizer = tokenizer or tiny.tokenizer()

    def generate(self, sequences, plan, progress, real=FastGenerator.generate):
        if not sequences[0][0].sampling.on_turn:  # The start-up probe.
            return real(self, sequences, plan, progress)
        every = [each for group in sequences for each in group]
        while active := [each for each in every if not each.finish_reason]:
            for each in active:
                text = say(tokenizer.decode([*each.request.prompt_ids, *each.ids]), each.index)
                for token in [*tokenizer.encode(text, add_special_tokens=False), tiny.EOS]:
                    each.append(token, -1.0)
            for each in filter(lambda each: each.interlude, active):
                each.wake(None)
        return None

    monkeypatch.setattr(FastGenerator, "generate", generate)


def results(text):
    return re.findall(r"Result: (.*?)(?=</s>|\nResult)", text, re.DOTALL)


def add(a: int, b: int) -> int:
    """Add.

    Args:
        a: One.
        b: Another.
    """
    return a + b


class Talker:
    """Draws its own problem, and answers any turn. A random model can play it."""

    def reset(self, **_):
        self.heard = ""
        return f"Say {random.randrange(1000)}"

    def user_turn(self, message):
        self.heard += message
        return "More" + "!" * len(message)

    def get_reward(self):
        return sum(map(str.isdigit, self.heard))
