"""Compile a response format into a `Constraint` on one model's tokens, with llguidance."""

import json
import re
import threading
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from groupwise.errors import UsageError, first_line
from groupwise.rollout.channels import HARMONY
from groupwise.rollout.rendering import Renderer
from groupwise.rollout.response_formats import reply_rule
from groupwise.types import Constraint, ResponseFormat, TokenMask

KEPT_GRAMMARS = 32
KEPT_MASKS = 1024
_PROBE = '{"a b": [1.5, "c_d"]}'
_ANY_TEXT = "/(?s:.*)/"
_AFTER_THOUGHT = r"/[ \n]{0,2}/"


class Constraints:
    """Compiles formats for a renderer's tokenizer. Any thread may use it."""

    def __init__(self, renderer: Renderer, model_stop_ids: Collection[int]) -> None:
        self._renderer, self._stop_ids = renderer, renderer.stop_rule(model_stop_ids, ()).ids
        self._lock = threading.Lock()
        self._compiled = lru_cache(KEPT_GRAMMARS)(self._compile)

    def compile(
        self, response_format: ResponseFormat, prompt_ids: Sequence[int] = (), prefill: str = ""
    ) -> Constraint:
        """Return the constraint for a reply to a prompt. `prefill` is that prompt's open thought.

        Raises `UsageError` if the format or the tokenizer is not supported.
        """
        return self.compile_any([(response_format, ("", ""))], prompt_ids, prefill)

    def compile_any(
        self,
        choices: Sequence[tuple[ResponseFormat, tuple[str, str]]],
        prompt_ids: Sequence[int] = (),
        prefill: str = "",
    ) -> Constraint:
        """Like `compile`, for a reply in any of several formats.

        Each has the text that must come before and after it, such as a tool call's tags.
        """
        replies = []
        with self._lock:
            opening, rules = self._opening(prompt_ids, prefill)
            for number, (response_format, (before, after)) in enumerate(choices):
                name, rule = reply_rule(response_format, number)
                replies.append(f"{self._literal(before)} {name} {self._literal(after)}")
                rules += f"\n{name}: {rule}"
        return self.of_grammar(f"start: {opening} ({' | '.join(replies)})\n{rules}")

    def allows_thought(self, prompt_ids: Sequence[int], prefill: str) -> bool:
        """Return whether a reply to the prompt may reason before its format applies."""
        with self._lock:
            return bool(self._opening(prompt_ids, prefill)[1])

    def of_grammar(self, grammar: str) -> Constraint:
        """Return the constraint that has this `grammar`, such as one that another rank has sent."""
        with self._lock:
            return self._compiled(grammar)

    def _compile(self, grammar: str) -> Constraint:
        limits = LLParserLimits(verbose_errors=False)
        first = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        first.compute_bitmask()  # Every copy then starts with the lexer's first states.
        if faults := [first.get_error()] if first.is_error() else first.get_grammar_warnings():
            raise UsageError(f"response_format is not supported: {_reason(faults[0])}. Change it.")
        return Constraint(grammar, partial(_Matcher, first, self._end))

    @cached_property
    def _end(self) -> int:
        return self._renderer.end_of_turn(self._stop_ids)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer  # It imports transformers, which takes seconds.

        ours = self._renderer.tokenizer
        ends = [self._end, *sorted(i for i in self._stop_ids - {self._end} if i < len(ours))]
        try:
            tokenizer = from_tokenizer(ours, eos_token=ends)
            if self._renderer.decode(tokenizer.tokenize_str(_PROBE)) != _PROBE:
                raise ValueError("its tokens do not decode to the text that they were made from")
        except ValueError as error:
            raise UsageError(
                f"response_format cannot be used with the tokenizer "
                f"{ours.name_or_path or type(ours).__name__}: {first_line(error)}. It needs a "
                "byte-level or byte-fallback tokenizer.json."
            ) from error
        return tokenizer

    def _opening(self, prompt_ids: Sequence[int], prefill: str) -> tuple[str, str]:
        """Return the grammar of all that comes before the reply, and the rule that it refers to."""
        renderer, channels = self._renderer, self._renderer.channels
        if channels and channels.markers == HARMONY:
            channel, message, start, end = map(self._marker, HARMONY)
            thought = f'{channel} "analysis" {message} {_ANY_TEXT} {end} {start} "assistant"'
            return f'thought? {channel} "final" {message}', f"thought: {thought}"
        opening, closing = channels.markers if channels else renderer.thoughts.tags
        marker = self._marker(closing)
        lazy = "" if marker.startswith("<[") else "[lazy]"  # The first closing tag ends a thought.
        rule = f"thought{lazy}: {_ANY_TEXT} {marker}"
        tail = renderer.tokenizer.decode(list(prompt_ids[-16:])).rstrip()
        if prefill or tail.endswith(opening) or (channels and channels.opens(tail)):
            return f"thought {_AFTER_THOUGHT}", rule
        space = '" "' if renderer.format == "plain" else ""
        # Only a model that has a token for opening a thought is taken to be a reasoning model.
        if opening in self._added and not tail.endswith(closing):
            return f"{space} ({self._marker(opening)} thought {_AFTER_THOUGHT})?", rule
        return space, ""

    def _literal(self, text: str) -> str:
        markers = [re.escape(marker) for marker in self._added if text and marker in text]
        parts = re.split(f"({'|'.join(markers)})", text) if markers else [text]
        return " ".join(self._marker(part) for part in parts if part)

    def _marker(self, text: str) -> str:
        """Return a marker as a grammar has to name it: a special token by its id, or as text."""
        token = self._added.get(text)
        is_special = token is not None and self._tokenizer.is_special_token(token)
        return f"<[{token}]>" if is_special else json.dumps(text, ensure_ascii=False)

    @cached_property
    def _added(self) -> dict[str, int]:
        return dict(self._renderer.tokenizer.get_added_vocab())


class _Matcher:
    def __init__(self, first: LLMatcher, end: int) -> None:
        self._matcher, self._end = first.deep_copy(), end

    def allowed(self) -> TokenMask | int:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = _reason(self._matcher.get_error())
            raise UsageError(f"response_format failed within a reply: {reason}. Simplify it.")
        # A complete reply could end with any stop token, but that choice is not worth a step.
        return self._end if self._matcher.is_stopped() else _interned(mask)

    def consume(self, token: int) -> None:
        self._matcher.consume_token(token)


@lru_cache(KEPT_MASKS)
def _interned(mask: TokenMask) -> TokenMask | int:
    """Return the mask's only token, or else the one copy of the mask that all replies share."""
    bits = int.from_bytes(mask, "little")
    return bits.bit_length() - 1 if bits.bit_count() == 1 else mask


def _reason(error: str) -> str:
    """Return llguidance's error without its place in a grammar that the user has never seen."""
    line = error.strip().partition("\n")[0]
    line = re.sub(r"\. Enable 'coerce_one_of'.*", " where choices may overlap, but anyOf is", line)
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", line).rstrip(".")[:300]
