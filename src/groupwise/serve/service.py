"""The `Service`, which answers calls with a model that does nothing else."""

import threading
from dataclasses import replace
from itertools import count

from groupwise.backends.sampler import Request, Sampler
from groupwise.config import ModelSpec
from groupwise.serve.calls import Call, Refusal
from groupwise.serve.codec import Codec
from groupwise.serve.responder import Submission
from groupwise.types import SamplingParams, no_progress

MOST_REQUESTS = 1024
"""Replies that are being sampled, or are waiting for a place in the batch."""


class Service:
    """A `Responder`. Any thread may submit calls, while one thread is in `run`."""

    def __init__(self, spec: ModelSpec, codec: Codec, sampler: Sampler) -> None:
        self.codec, self._spec, self._sampler = codec, spec, sampler
        self._calls = count(1)
        self._changed = threading.Condition()
        self._open: set[Request] = set()
        self._is_stopped = False

    def submit(self, call: Call) -> Submission:
        encoded = self.codec.encode(call)
        params = self.codec.params(call, encoded, self._defaults(call))
        with self._changed:
            if len(self._open) + call.n > MOST_REQUESTS:
                raise Refusal(f"The queue of {MOST_REQUESTS} replies is full. Try later.", 429)
            requests = [
                self._sampler.submit(encoded.input, replace(params, index=index))
                for index in range(call.n)
            ]
            self._open.update(requests)
            self._changed.notify()
        for request in requests:
            request.add_done_callback(self._forget)
        return Submission(encoded, requests)

    def refused(self, refusal: Refusal) -> None:
        """The client is told, and nothing else needs to be."""

    def _defaults(self, call: Call) -> SamplingParams:
        spec = self._spec
        # Greedy decoding would leave these settings with no effect.
        asks_to_sample = call.n > 1 or call.seed is not None or call.top_k or call.top_p
        return SamplingParams(
            max_tokens=spec.answer_budget,
            temperature=spec.temperature or (1.0 if asks_to_sample else 0.0),
            top_k=spec.top_k,
            top_p=spec.top_p,
            seed=(spec.seed, 1, next(self._calls)) if call.seed is None else (call.seed % 2**64,),
        )

    def _forget(self, request: object) -> None:
        with self._changed:
            self._open.discard(request)

    def run(self) -> None:
        """Step the sampler whenever it has work, until `stop`. Its cache stays between calls."""
        while self._has_work():
            try:
                with self._sampler.running() as step:
                    while self._has_work():
                        step(no_progress)
            except Exception as error:  # Each of its clients is told, and later ones are served.
                with self._changed:
                    for request in list(self._open):
                        request.fail(error)

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    def _has_work(self) -> bool:
        """Wait for a request. Return False once the service has been stopped."""
        with self._changed:
            self._changed.wait_for(lambda: self._open or self._is_stopped)
            return not self._is_stopped
