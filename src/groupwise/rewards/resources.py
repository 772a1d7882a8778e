"""What any reward of a run may use. Each is opened once, by the first reward that asks."""

import sys
from functools import cached_property
from typing import TYPE_CHECKING, Any

from groupwise.config import GraderSpec, ModelSpec
from groupwise.config.keys import refuse_shared_key
from groupwise.errors import UsageError
from groupwise.rollout import InferenceClient, open_client
from groupwise.rollout.episodes.builtin import NAMES

if TYPE_CHECKING:
    from groupwise.sandbox import Sandbox

_OPTIONS = {
    "judge": (
        ("judge_model", "judge_url", "judge_max_length"),
        "a task among the rewards, judge or judge_rank",
    ),
    "rubric": (("rubric",), "the reward judge or judge_rank"),
    "sandbox": (
        ("sandbox", "program_seconds", "program_memory"),
        "a task that runs programs, or code_tests",
    ),
    "auxiliary": (
        ("auxiliary_model", "auxiliary_url", "auxiliary_max_length"),
        "the architect task",
    ),
}


class Resources:
    """The sandbox, judge and auxiliary model, with a record of which of them a reward has used."""

    def __init__(self, options: GraderSpec) -> None:
        refuse_shared_key(options)  # Now, since a held-out set's options name only its own judge.
        self.options = options
        self._clients: dict[tuple[str | None, str | None], InferenceClient] = {}
        self._used: set[str] = (
            {"sandbox"} if any(tool in NAMES for tool in options.tools) else set()
        )

    @cached_property
    def sandbox(self) -> "Sandbox":
        return self.sandbox_with()

    def sandbox_with(self, **limits: Any) -> "Sandbox":
        """Return a new sandbox with these limits, except where the user has set their own."""
        if sys.platform == "win32":
            raise UsageError(
                "These rewards run programs in a sandbox, which Windows lacks. Train in WSL."
            )
        from groupwise.sandbox import Sandbox  # It needs POSIX, and the rest does not.

        options = self.options
        self._used.add("sandbox")
        usual: dict[str, Any] = {
            "seconds": options.program_seconds,
            "memory": options.program_memory,
        }
        given = {
            name: value for name, value in usual.items() if options.differing(f"program_{name}")
        }
        usual |= {"scratch": 0, **limits, **given}
        return Sandbox(options.sandbox, **usual)

    @property
    def has_judge(self) -> bool:
        return bool(self.options.judge_model or self.options.judge_url)

    @property
    def judge(self) -> InferenceClient:
        self._used.add("judge")
        return self._client(self.options.judge_model, self.options.judge_url)

    @property
    def rubric(self) -> str | None:
        self._used.add("rubric")
        return self.options.rubric

    @property
    def auxiliary(self) -> InferenceClient:
        self._used.add("auxiliary")
        return self._client(self.options.auxiliary_model, self.options.auxiliary_url)

    def refuse_idle_options(self) -> None:
        """Refuse options for a resource that no reward has used. Call it once all are loaded."""
        for resource, (names, need) in _OPTIONS.items():
            for name in () if resource in self._used else self.options.differing(*names):
                raise UsageError(f"{name} would do nothing without {need}. Leave it unset.")

    def _client(self, model: str | None, url: str | None) -> InferenceClient:
        if (model, url) not in self._clients:  # One model may take both roles.
            options = self.options
            shared = ("seed", "device", "dtype", "max_image_size")
            spec = ModelSpec(model=model, **{name: getattr(options, name) for name in shared})
            self._clients[model, url] = open_client(spec, url, options)
        return self._clients[model, url]
