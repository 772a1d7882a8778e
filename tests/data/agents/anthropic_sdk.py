"""An agent that streams from Anthropic's Messages API."""

from anthropic import Anthropic

client = Anthropic()
NUMBERS = {"a": {"type": "integer"}, "b": {"type": "integer"}}
ADD = {
    "name": "add",
    "description": "Add.",
    "input_schema": {"type": "object", "properties": NUMBERS},
}


def run(prompt):
    messages = [{"role": "user", "content": prompt}]
    while True:
        with client.messages.stream(
            model="claude", max_tokens=1000, system="Be brief.", messages=messages, tools=[ADD]
        ) as stream:
            reply = stream.get_final_message()
        if reply.stop_reason != "tool_use":
            return reply.content[0].text
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": str(sum(use.input.values()))}
            for use in reply.content
        ]
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]
