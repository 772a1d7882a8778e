"""An agent on Pydantic AI, whose client is made at import."""

from pydantic_ai import Agent

adder = Agent("openai:gpt-4o", instructions="Be brief.")


@adder.tool_plain
def add(a: int, b: int) -> int:
    """Add."""
    return a + b


def run(prompt):
    return adder.run_sync(prompt).output
