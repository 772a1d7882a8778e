"""A scripted judge for judge_rank, which likes digits."""

import re


def shown(body):
    return re.findall(r"Reply \d+:\n> (.*)", body["text"])


def by_digits(body):
    marks = [min(10, sum(map(str.isdigit, text))) for text in shown(body)]
    return "\n".join(f"Reply {n}: {mark}" for n, mark in enumerate(marks, 1))
