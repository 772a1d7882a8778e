"""Replies whose reasoning is a channel, marked by special tokens, rewritten with a reasoning tag.

Hiding those tokens as other special ones are would run the thought and the answer together.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

HARMONY = ("<|channel|>", "<|message|>", "<|start|>", "<|end|>")
"""gpt-oss's."""
GEMMA = ("<|channel>", "<channel|>")

_HARMONY_MESSAGE = re.compile(
    r"<\|channel\|>\s*(\w*)(?:(?!<\|channel\|>).)*?<\|message\|>"
    r"(.*?)(?=<\|end\|>|<\|start\|>|<\|channel\|>|\Z)",
    re.DOTALL,
)
_GEMMA_OPENING = re.compile(r"<\|channel>(?:thought\n?)?")


@dataclass(frozen=True)
class Channels:
    markers: tuple[str, ...]
    tag: str

    @classmethod
    def of(cls, added_tokens: Collection[str], tag: str) -> "Channels | None":
        known = (each for each in (HARMONY, GEMMA) if set(each) <= set(added_tokens))
        return next((cls(markers, tag) for markers in known), None)

    def opens(self, prompt: str) -> bool:
        """Whether a prompt ends inside the thought."""
        return self.markers == GEMMA and prompt.rstrip().endswith("<|channel>thought")

    def tagged(self, text: str, *, inside: bool = False) -> str:
        """A thought that the model never leaves stays open, and so has no answer."""
        thought, answer = self.split(text, inside=inside)
        if answer is None:
            return f"<{self.tag}>{thought}"
        return f"<{self.tag}>{thought}</{self.tag}>{answer}" if thought.strip() else answer

    def split(self, text: str, *, inside: bool = False) -> tuple[str, str | None]:
        """The thought, and any answer. `inside` is for a text whose prompt `opens` the thought."""
        if self.markers == HARMONY and HARMONY[0] in text:
            messages = _HARMONY_MESSAGE.findall(text)
            thought = "\n".join(body for channel, body in messages if channel != "final")
            answer = next((body for channel, body in messages if channel == "final"), None)
        else:
            thought, closed, answer = text.rpartition(GEMMA[1])
            if (inside and not closed) or GEMMA[0] in answer:
                thought, answer = text, None
        thought = self._bare(_GEMMA_OPENING.sub("", thought), tags=False)
        return thought, answer and self._bare(answer, tags=True)

    def _bare(self, text: str, *, tags: bool) -> str:
        """A thought that wrote the closing tag itself must not pass for an answer."""
        hidden = [*self.markers, *[f"</{self.tag}>", f"<{self.tag}>"] * (not tags)]
        pattern, count = re.compile("|".join(map(re.escape, hidden))), 1
        while count:
            text, count = pattern.subn("", text)
        return text
