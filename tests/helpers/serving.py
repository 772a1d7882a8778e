"""`groupwise serve`'s parts in this process, on a real socket, and the official clients."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import openai

from groupwise.rollout.collector import load_with_renderer
from groupwise.serve.codec import Codec
from groupwise.serve.server import Server
from groupwise.serve.service import Service


def clients(url, key="any"):
    """They check each response against the SDK's own types."""
    settings = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
    return SimpleNamespace(
        url=url,
        openai=openai.OpenAI(base_url=f"{url}/v1", **settings),
        anthropic=anthropic.Anthropic(base_url=url, **settings),
    )


@contextmanager
def served(config):
    model, renderer = load_with_renderer(config)
    service = Service(config, Codec(config, renderer, model.info), model.sampler)
    thread = threading.Thread(target=service.run, daemon=True)
    thread.start()
    try:
        with Server(lambda key: service, "tiny") as server:
            yield SimpleNamespace(
                **vars(clients(server.url)), service=service, sampler=model.sampler
            )
    finally:
        service.stop()
        thread.join()
