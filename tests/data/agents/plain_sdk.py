"""An agent on the plain SDK. As a command, it reads its row from standard input."""

import json
import sys

from openai import OpenAI

client = OpenAI()
NUMBERS = {"a": {"type": "integer"}, "b": {"type": "integer"}}
ADD = {
    "name": "add",
    "description": "Add.",
    "parameters": {"type": "object", "properties": NUMBERS},
}


def run(prompt):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
    while True:
        response = client.chat.completions.create(
            model="gpt-4o",
            messages=messages,
            tools=[{"type": "function", "function": ADD}],
            temperature=0,
        )
        messages.append(reply := response.choices[0].message)
        if not reply.tool_calls:
            return reply.content
        for call in reply.tool_calls:
            total = sum(json.loads(call.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})


if __name__ == "__main__":
    print(run(json.load(sys.stdin)["prompt"]))
