"""An agent on the OpenAI Agents SDK, which uses the Responses API."""

from agents import Agent, Runner, function_tool


@function_tool
def add(a: int, b: int) -> int:
    """Add."""
    return a + b


adder = Agent(name="Adder", instructions="Be brief.", tools=[add])


async def run(prompt):
    return (await Runner.run(adder, prompt)).final_output
