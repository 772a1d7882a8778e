"""Find the thought that a prompt has already opened, which belongs to the reply."""

import re
from collections.abc import Iterable

_TURN_MARKER = (
    r"<[|\uff5c][^<>\s]+[|\uff5c]>|<(?:start|end)_of_turn>|\[/INST\]|\n(?:User|Assistant):"
)


class OpenThoughts:
    def __init__(self, tag: str, control_tokens: Iterable[str]) -> None:
        self.tags = self._opening, self._closing = f"<{tag}>", f"</{tag}>"
        self._boundary = re.compile("|".join([_TURN_MARKER, *map(re.escape, control_tokens)]))

    def in_turn(self, text: str) -> str:
        """Return an assistant's text from the reasoning tag that it leaves open, or ""."""
        _, opening, thought = text.rpartition(self._opening)
        return opening + thought if opening and self._closing not in thought else ""

    def at_end(self, prompt: str) -> str:
        """Return the bare opening tag with which a prompt ends, or ""."""
        opened = self.in_turn(prompt)
        return opened if opened.rstrip() == self._opening else ""

    def is_skipped(self, prompt: str) -> bool:
        """Return whether a prompt ends by closing the thought, as when thinking is turned off."""
        return prompt.rstrip().endswith(self._closing)

    def restored(self, content: str, written: str) -> str:
        """Return a turn as the template wrote it, with any thought that it cut from `content`."""
        thought, closing, _ = content.partition(self._closing)
        is_lost = closing and thought.rpartition(self._opening)[2].strip() not in written
        return thought + closing + written if is_lost else written

    def in_rendered(self, prompt: str) -> str:
        """Return the open thought in a prompt that is only text, or "".

        A question may mention the tag. So the thought must be in the last turn, and must begin
        that turn or a line.
        """
        opened = self.in_turn(prompt)
        if not opened or self._boundary.search(opened):
            return ""
        before = self._boundary.split(prompt.removesuffix(opened))[-1].rpartition("\n")[2]
        return opened if before.strip() in ("", "Assistant:") else self.at_end(prompt)

    def continuation(self, opened: str, reply: str) -> str:
        """Return a whole reply as it must go on from `opened`, whose thought it has to close."""
        if opened.rstrip() != self._opening and reply.startswith(opened):
            return reply.removeprefix(opened)
        if self._closing not in reply:
            return f"{self._closing}\n\n{reply.lstrip()}"
        if opened.rstrip() == self._opening or reply.lstrip().startswith(self._opening):
            return reply.lstrip().removeprefix(self._opening).lstrip()
        return reply
