"""A `Request` put to a server, and its reply read as in-process sampling would have written it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from groupwise.backends.common.scheduling import TokenSequence
from groupwise.backends.vllm.api import Api
from groupwise.errors import UsageError
from groupwise.system.http import Unavailable
from groupwise.types import Request, Sampling

Watch = Callable[[list[TokenSequence]], None]
"""Shown a request's completions as they grow. It may raise, to abandon them."""

TOKENS_PER_EVENT = 16
"""Reading an event for each token would take the interpreter from a step that overlaps."""


def complete(
    api: Api, model: str, request: Request, sampling: Sampling, watch: Watch
) -> list[TokenSequence]:
    """`sampling.count` finished sequences."""
    if sampling.temperature == 0 and sampling.count > 1:  # vLLM refuses to repeat itself.
        return complete(api, model, request, replace(sampling, count=1), watch) * sampling.count
    sequences = [TokenSequence(0, index, request, sampling) for index in range(sampling.count)]
    for event in api.stream("v1/completions", _body(model, request, sampling)):
        try:
            for choice in event["choices"]:
                _extend(sequences[choice["index"]], choice)
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise api.stranger("sends no token ids with their log-probabilities") from error
        watch(sequences)
    if (count := sum(bool(sequence.ids) for sequence in sequences)) < sampling.count:
        raise api.stranger(f"wrote {count} of the {sampling.count} completions asked for")
    if all(sequence.finish_reason for sequence in sequences):
        return sequences
    if sampling.stop_strings:  # Its text can differ from ours, as by a leading space.
        return complete(api, model, request, replace(sampling, stop_strings=()), watch)
    raise UsageError(
        f"The server at {api.url} ended a completion early, by a limit or a stop token of its own. "
        "Start it with --generation-config vllm."
    )


def _extend(sequence: TokenSequence, choice: dict[str, Any]) -> None:
    if choice.get("finish_reason") in ("abort", "error"):
        raise Unavailable("it gave up a completion")
    tokens = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
    for token, logprob in tokens:  # A sequence applies our stop rule, and drops what follows.
        sequence.append(int(token), math.nan if logprob is None else float(logprob))


def _body(model: str, request: Request, sampling: Sampling) -> dict[str, Any]:
    return {
        "model": model,
        "prompt": request.prompt_ids,
        "max_tokens": request.max_tokens,
        "n": sampling.count,
        # Choice i takes seed + i, so two requests' seeds must lie far apart.
        "seed": int(np.random.default_rng(request.seed).integers(2**62)),
        # The model's generation config would fill in any of these that were left out.
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        # These only save the server work: `is_finished` decides.
        "ignore_eos": True,
        "stop_token_ids": sorted(sampling.stop_ids),
        "stop": sampling.stop_strings,
        "include_stop_str_in_output": True,
        "logprobs": 0,
        "return_token_ids": True,
        "stream": True,
        "stream_interval": TOKENS_PER_EVENT,
    }
