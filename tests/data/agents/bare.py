"""Agents with no SDK, which start quickly. Most of them go wrong in some way."""

import asyncio
import base64
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import Request, urlopen

KEY = os.environ["OPENAI_API_KEY"]


def user(text):
    return {"role": "user", "content": text}


def call(messages, timeout=None, **settings):
    request = Request(
        f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
        json.dumps({"model": "any", "messages": messages, **settings}).encode(),
        {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"},
    )
    with urlopen(request, timeout=timeout) as response:
        return json.load(response)["choices"][0]["message"]


def ask(prompt):
    return call([user(prompt)], max_tokens=4)["content"]


def twice(prompt):
    first = call([user(prompt)], max_tokens=3)
    return call([user(prompt), first, user("More")], max_tokens=3)["content"]


def shown(path):
    url = f"data:image/png;base64,{base64.b64encode(Path(path).read_bytes()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def reading(prompt, image):
    return ask([shown(image), {"type": "text", "text": prompt}])


def showing(prompt):
    """An image, a turn of text, and then another image."""
    messages = []
    for content in (
        [shown("first.png"), {"type": "text", "text": prompt}],
        "More",
        [shown("second.png")],
    ):
        messages += [user(content), call([*messages, user(content)], max_tokens=4)]
    return messages[-1]["content"]


def branching(prompt):
    """Two turns, a retry of the second, a sub-agent, and a turn after a summary."""
    said = []

    def turn(messages):
        said.append(call(messages, max_tokens=12))
        return said[-1]

    history = [user(prompt), turn([user(prompt)]), user("Go on")]
    turn(history)
    history.append(turn(history))
    helped = turn([{"role": "system", "content": "Help."}, user(history[-1]["content"])])
    turn([*history, user(helped["content"] + "?")])
    turn([user(f"So far: {said[0]['content'][:3]}")])
    return [message["content"] for message in said]


def impatient(prompt):
    with suppress(TimeoutError):
        call([user("Slowly")], timeout=0.2)
    return ask(prompt)


def obedient(prompt):
    """Does as the model's first reply says."""
    match order := call([user(prompt)])["content"]:
        case "raise":
            json.loads(order)
        case "hang":
            time.sleep(60)
        case "crash":
            os.kill(os.getpid(), 9)
        case "disconnect":
            raise ConnectionResetError
        case "flood":
            print("x" * 10**7, file=sys.stderr)
            return "x" * 10**7
        case "loop":
            while True:
                with suppress(OSError):
                    call([user(prompt)])
        case "leak":
            os.system("sleep 60 & echo $! >> leaked")
            with Path("leaked").open("a") as file:
                print(subprocess.Popen(["sleep", "60"], start_new_session=True).pid, file=file)
    return order


def environment(prompt):
    ask(prompt)
    return {**os.environ, "has_torch": "torch" in sys.modules}


def formatted(prompt):
    """Two turns under a schema, and then two replies to one call."""
    schema = {"type": "object", "properties": {"n": {"enum": [1, 22, 333]}}, "required": ["n"]}
    wanted = {"name": "count", "schema": schema | {"additionalProperties": False}}
    settings = {"response_format": {"type": "json_schema", "json_schema": wanted}}
    first = call([user(prompt)], **settings)
    second = call([user(prompt), first, user("Again")], **settings)
    call([user(prompt)], n=2, max_tokens=3)
    return [json.loads(reply["content"])["n"] for reply in (first, second)]


def leaves_a_thread(prompt):
    def later():
        time.sleep(0.1)
        ask(f"Left by {prompt}")

    ask(prompt)
    time.sleep(0.2)
    threading.Thread(target=later).start()


async def leaves_a_task(prompt):
    async def later():
        await asyncio.sleep(0.1)
        ask(f"Left by {prompt}")

    ask(prompt)
    await asyncio.sleep(0.2)
    return id(asyncio.create_task(later()))


def unthinking(prompt):
    first = call([user(prompt)], reasoning_effort="none")
    return call([user(prompt), first, user("More")], reasoning_effort="none")["content"]


def invalid(prompt):
    ask(prompt)
    return call([{"role": "user", "content": 7}])


def stopping(prompt):
    first = call([user(prompt)], stop=["Seen:"])
    return call([user(prompt), first, user("Seen: 7")])["content"]


def by_columns(city, seed, unit="C"):
    return {"said": ask(city), "city": city, "unit": unit, "seed": seed}


def silent(prompt):
    return prompt


def broken(prompt):
    return prompt.missing


def picky(prompt):
    assert prompt != "Odd"
    return ask(prompt)


if __name__ == "__main__":
    print(obedient(json.load(sys.stdin)["prompt"]))
