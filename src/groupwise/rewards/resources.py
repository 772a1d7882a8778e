"""What any reward of a run may use. Each is opened once, by the first reward that asks."""

import sys
from functools import cached_property
from typing import TYPE_CHECKING

from groupwise.config import Config, ModelSpec
from groupwise.errors import UsageError
from groupwise.rollout import InferenceClient, open_client

if TYPE_CHECKING:
    from groupwise.sandbox import Sandbox


class Resources:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._clients: dict[tuple[str | None, str | None], InferenceClient] = {}

    @cached_property
    def sandbox(self) -> "Sandbox":
        if sys.platform == "win32":
            raise UsageError(
                "This task runs programs in a sandbox, which Windows lacks. Train in WSL."
            )
        from groupwise.sandbox import Limits, Sandbox  # It needs POSIX, and the rest does not.

        config = self.config
        limits = Limits(seconds=config.program_seconds, memory=config.program_memory)
        return Sandbox(config.sandbox, limits)

    @property
    def judge(self) -> InferenceClient:
        return self._client(self.config.judge_model, self.config.judge_url)

    @property
    def auxiliary(self) -> InferenceClient:
        return self._client(self.config.auxiliary_model, self.config.auxiliary_url)

    def _client(self, model: str | None, url: str | None) -> InferenceClient:
        if (model, url) not in self._clients:  # One model may take both roles.
            config = self.config
            spec = ModelSpec(
                model=model, seed=config.seed, device=config.device, dtype=config.dtype
            )
            self._clients[model, url] = open_client(spec, url, config)
        return self._clients[model, url]
