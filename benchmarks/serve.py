"""Tokens a second from `groupwise serve` and `transformers serve`: `python -m benchmarks.serve`.

Each client streams a greedy reply to a prompt of its own. A round is timed from the first request
to the last token, and its tokens are those that the server's `usage` counts. A server gets one
short round to warm up, and only one runs at a time. `transformers serve` needs
`pip install fastapi`.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count

import httpx

from benchmarks.workloads import MODEL
from groupwise.system.ports import LOOPBACK, free_ports

CLIENTS = 16
_TOPICS = [
    "rivers",
    "bread",
    "chess",
    "comets",
    "railways",
    "bees",
    "glass",
    "opera",
    "deserts",
    "maps",
    "clocks",
    "wool",
    "bridges",
    "tea",
    "volcanoes",
    "paper",
]
_BATCHING = (
    "--continuous-batching --cb-block-size 32 --cb-num-blocks 256 --cb-max-batch-tokens 1024"
)
RIVAL_SETTINGS = {
    "batching-bfloat16": f"--dtype bfloat16 {_BATCHING}",
    "batching-float32": f"--dtype float32 {_BATCHING}",
    "batching-large-pages": "--dtype float32 --continuous-batching --cb-num-blocks 64",
    "sequential": "",
}
_prompts = count()


async def reply_tokens(client: httpx.AsyncClient, model: str, length: int) -> int:
    number = next(_prompts)  # No two prompts are the same, so no round finds another's cached.
    question = f"Essay {number}: write a long essay on the history of {_TOPICS[number % CLIENTS]}."
    body = {
        "model": model,
        "messages": [{"role": "user", "content": question}],
        "max_tokens": length,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with client.stream("POST", "/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        last = [line async for line in response.aiter_lines() if "completion_tokens" in line][-1]
    return int(json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"])


async def rate(url: str, model: str, clients: int, length: int) -> float:
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        start = time.perf_counter()
        counts = await asyncio.gather(
            *(reply_tokens(client, model, length) for _ in range(clients))
        )
        return sum(counts) / (time.perf_counter() - start)


@contextmanager
def server(arguments: Sequence[str], ready: str) -> Iterator[str]:
    """Run a Python module that serves, and yield its URL once the path `ready` answers."""
    (port,) = free_ports(1)
    url = f"http://{LOOPBACK}:{port}"
    argv = [sys.executable, "-m", *arguments, "--host", LOOPBACK, "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(argv, stdout=log, stderr=log) as process,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(url + ready, trust_env=False).is_success:
                        break
                time.sleep(0.2)
            else:
                log.seek(0)
                raise SystemExit(f"{' '.join(argv)} has failed:\n{log.read()[-2000:]}")
            yield url
        finally:
            process.kill()


def measure(name: str, url: str, clients: int, flags: argparse.Namespace) -> float:
    asyncio.run(rate(url, flags.model, clients, 4))
    rates = [
        asyncio.run(rate(url, flags.model, clients, flags.length)) for _ in range(flags.rounds)
    ]
    middle, spread = statistics.median(rates), f"{min(rates):.0f} to {max(rates):.0f}"
    print(f"{name}, {clients} at once: {middle:.0f} tokens a second ({spread})", flush=True)
    return middle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--length", type=int, default=128, help="The most tokens in a reply.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rival", nargs="+", choices=RIVAL_SETTINGS, default=list(RIVAL_SETTINGS))
    flags = parser.parse_args()

    with server(["groupwise", "serve", "--model", flags.model], "/v1/models") as url:
        one, many = (measure("groupwise serve", url, n, flags) for n in (1, CLIENTS))
    rivals = []
    for name in flags.rival:
        command = ["transformers.cli.transformers", "serve", flags.model]
        with server([*command, *RIVAL_SETTINGS[name].split()], "/health") as url:
            rivals.append(measure(f"transformers serve ({name})", url, CLIENTS, flags))
    print(f"{many / one:.2f} times one client, {many / max(rivals):.2f} times transformers serve")


if __name__ == "__main__":
    main()
