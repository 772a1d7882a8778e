"""Find a row's prompt, reply, tools and template variables, wherever its layout puts them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from groupwise.data.ambiguity import refuse
from groupwise.data.columns import (
    CONVERSATION_COLUMNS,
    HIDDEN,
    PROMPT_COLUMNS,
    answer_column,
    find_column,
    find_filled,
    from_cell,
)
from groupwise.data.images.markers import column_tags, placed
from groupwise.data.messages import (
    JSON_OBJECTS,
    as_weight,
    as_word,
    is_turn,
    plain,
    to_messages,
    weight_of,
)
from groupwise.data.tool_calls import to_schemas, without_nulls
from groupwise.types import Message, Schema

WHOLE_COLUMNS = ("messages", *CONVERSATION_COLUMNS)
"""The columns that hold a whole conversation, with its reply."""
REPLY_COLUMNS = ("completion", "response")
_PREFERRED_COLUMNS = ("chosen", "chosen_messages", "preferred_output")
_PROMPT_COLUMNS = (*PROMPT_COLUMNS, *CONVERSATION_COLUMNS)

Columns = Mapping[str, Any]
Prompt = str | list[Message]


@dataclass(frozen=True)
class Exchange:
    """What a row asks, and any reply that it gives word for word."""

    prompt: Prompt | None
    reply: list[Message] = field(default_factory=list)
    """The turns that follow the prompt."""
    is_whole: bool = False
    """Whether the row is a whole conversation, so that the prompt's assistant turns are learned."""
    is_bad: bool = False
    """Whether the row marks its reply as one not to imitate."""
    final: Message | None = None
    """The reply that stands for the answer where the row has no other."""

    @property
    def gold(self) -> str | None:
        final = self.final
        is_answer = final and weight_of(final) and "tool_calls" not in final and not self.is_bad
        return final["content"] if final and is_answer else None


def read_exchange(columns: Columns, where: str = "", *, ignored: Collection[str] = ()) -> Exchange:
    """Return a row's prompt and reply. `where` is as for `to_messages`.

    `ignored` names the columns that the user puts to another use.
    """
    name, given = find_filled(columns, _PROMPT_COLUMNS)
    prompt = _messages(given, where) if name in WHOLE_COLUMNS else plain(given)
    if isinstance(prompt, list) and name not in WHOLE_COLUMNS:
        prompt = to_messages(prompt, where)
    reply_name, reply = find_filled(columns, (*REPLY_COLUMNS, *_PREFERRED_COLUMNS))
    is_sampled = "finish_reason" in columns and isinstance(reply, str)  # So it is only text.
    turns = [{"role": "assistant", "content": reply}] if is_sampled else _reply(reply, where)
    final, is_whole = None, False

    if name in WHOLE_COLUMNS and isinstance(prompt, list):
        # A whole conversation ends with the reply, which the model must not be shown.
        if is_whole := len(prompt) > 1 and prompt[-1]["role"] == "assistant":
            final = prompt.pop()
            turns = turns if turns and reply_name in REPLY_COLUMNS else [final]
    elif name is None and (pair := _implicit_prompt(columns, where)):
        prompt, turns = pair[0], turns if reply_name in REPLY_COLUMNS else pair[1]
    elif name is None:
        prompt, output = _instruction(columns, where, ignored), _output(columns, where)
        # A `completion` beside the output is a reply to grade or to learn, but never the gold.
        turns, final = turns or output, output[-1] if output and prompt else None
    elif turns:
        prompt, turns = _without_repeat(prompt, turns) or (prompt, turns)
    elif isinstance(prompt, str) and (beside := find_filled(columns, WHOLE_COLUMNS)[1]) is not None:
        prompt, turns = _without_repeat(prompt, _reply(beside, where)) or (prompt, [])

    if isinstance(prompt, str) and "history" not in ignored and (history := _history(columns)):
        prompt = [*to_messages(history, where), {"role": "user", "content": prompt}]
        is_whole = reply_name not in _PREFERRED_COLUMNS
    is_bad = bool(turns) and (_is_marked_bad(columns) or not row_weight(columns))
    if not isinstance(prompt, str | list):
        return Exchange(None, turns, is_whole, is_bad, final)
    return Exchange(*_with_images(prompt, turns, columns, where), is_whole, is_bad, final)


def _with_images(
    prompt: Prompt, turns: list[Message], columns: Columns, where: str
) -> tuple[Prompt, list[Message]]:
    """Return a prompt and the turns after it, with the image column's tags in their places."""
    if isinstance(prompt, list):
        whole = placed([*prompt, *turns], columns, where)
        return whole[: len(prompt)], whole[len(prompt) :]
    if not turns[1:] and column_tags(columns) is None:  # As in most rows, so be quick.
        return prompt, turns
    asked, *turns = placed([{"role": "user", "content": prompt}, *turns], columns, where)
    return asked["content"], turns


def _messages(value: Any, where: str) -> Any:
    """Return a list of turns, or a cell with its JSON, as messages, and all else as it is."""
    if isinstance(value := plain(value), str) and JSON_OBJECTS.match(value):
        if (items := from_cell(value.strip())) is None and where:
            refuse("conversation", f"{where} has messages that are not valid JSON. Correct them.")
        value = items or value
    return to_messages(value, where) if isinstance(value, list) else value


def _reply(value: Any, where: str) -> list[Message]:
    """Return a reply that is text, a message or a list of messages. Anything else is no reply."""
    items = value = plain(value)
    if isinstance(value, str):
        items = from_cell(value.strip()) if JSON_OBJECTS.match(value) else None
    items = items if isinstance(items, list) else [items]
    if any(map(is_turn, items)):
        return to_messages(items, where)
    return [{"role": "assistant", "content": value}] if isinstance(value, str) else []


def _implicit_prompt(columns: Columns, where: str) -> tuple[Prompt, list[Message]] | None:
    """Return the prompt and the reply, if the preferred one of a pair is a whole conversation."""
    turns = _reply(find_filled(columns, _PREFERRED_COLUMNS)[1], where)
    ends = [end for end, turn in enumerate(turns, 1) if turn["role"] == "user"]
    return (turns[: ends[-1]], turns[ends[-1] :]) if ends else None


def _instruction(columns: Columns, where: str, ignored: Collection[str]) -> Prompt | None:
    """Return Alpaca's instruction and input, ms-swift's query, or OpenAI's input messages."""
    name, asked = find_filled(columns, [n for n in ("instruction", "query") if n not in ignored])
    given = None if "input" in ignored else find_filled(columns, ("input",))[1]
    if isinstance(given, Mapping) and given.get("messages") is not None:
        return to_messages(given["messages"], where)
    if name is None and isinstance(given := plain(given), list) and any(map(is_turn, given)):
        return to_messages(given, where)
    if name is None and find_column(columns, ("instruction", "output"))[0] is None:
        return None
    pieces = [piece for piece in (asked, given) if isinstance(piece, str | int | float)]
    return "\n".join(map(str, pieces)) or None


def _output(columns: Columns, where: str) -> list[Message]:
    """Return ms-swift's response or Alpaca's output, unless the user has named it the answer."""
    _, output = find_filled(columns, ("response", "output"))
    if isinstance(output, str | int | float) and output == answer_column(columns)[1]:
        return []
    return _reply(str(output) if isinstance(output, int | float) else output, where)


def _without_repeat(prompt: Any, turns: list[Message]) -> tuple[Prompt, list[Message]] | None:
    """Split a whole conversation after the turn that the prompt repeats, or return None."""
    if (
        not (prompt and turns)
        or turns[0]["role"] == "assistant"
        or turns[-1]["role"] != "assistant"
    ):
        return None
    if isinstance(prompt, list):
        return (prompt, turns[len(prompt) :]) if turns[: len(prompt)] == prompt else None
    for end, turn in enumerate(turns, 1):
        if turn["role"] == "user" and turn["content"].strip() == str(prompt).strip():
            return turns[:end] if end > 1 else prompt, turns[end:]
    return None


def _history(columns: Columns) -> list[Any]:
    """Return the turns in `history`: pairs of a question and its reply, or messages."""
    items = _cell(columns, "history")
    if not isinstance(items, list) or all(map(is_turn, items)):
        return items if isinstance(items, list) else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in items):
        return []
    return [{"user": question, "assistant": reply} for question, reply in items]


def _cell(columns: Columns, name: str) -> Any:
    """Return a column's value, parsed if it is JSON, or None if the user has hidden the column."""
    _, value = find_filled(columns, (name,))
    if value is None or f"{HIDDEN}{name}" in columns:
        return None
    return plain(from_cell(value.strip()) if isinstance(value, str) else value)


def truth_value(value: Any) -> bool | None:
    """Return a boolean, or a table's text for one, as a bool. A number is not one."""
    if isinstance(value := plain(value), str):
        return {"true": True, "false": False}.get(as_word(value))
    return value if isinstance(value, bool) else None


def label_of(columns: Columns) -> Any:
    return None if f"{HIDDEN}label" in columns else find_filled(columns, ("label",))[1]


def _is_marked_bad(columns: Columns) -> bool:
    """A `label` or `correct` that is a number may be a class or a choice, so it marks nothing."""
    _, mark = find_filled(columns, ("kto_tag", "is_correct"))
    marks = (label_of(columns), find_filled(columns, ("correct",))[1])
    return as_weight(plain(mark)) == 0 or False in map(truth_value, marks)


def row_weight(columns: Columns) -> float:
    """Return the factor on all the turns of a whole conversation."""
    is_whole = find_filled(columns, _PROMPT_COLUMNS)[0] in WHOLE_COLUMNS
    weight = as_weight(_cell(columns, "weight")) if is_whole else None
    return 1.0 if weight is None else weight


def row_tools(columns: Columns, where: str = "") -> list[Schema]:
    """Return the schemas of the tools that a row offers. `where` is as for `to_messages`."""
    name, given = find_filled(columns, ("tools", "functions"))
    if f"{HIDDEN}{name}" in columns:
        return []
    if given is None:
        nested = (find_column(columns, ("input",))[1], _cell(columns, "chat_template_kwargs"))
        given = next((v["tools"] for v in nested if isinstance(v, Mapping) and "tools" in v), None)
    if given is None:
        return []
    schemas = to_schemas(plain(given))
    if schemas is None and where and name == "tools" and "{" in str(given):
        refuse(
            "tools",
            f"{where} has tools that are not JSON schemas, each with a name. Correct them or, to "
            f"keep them from the model, add {HIDDEN}tools=tools to columns.",
        )
    return schemas or []


def row_template_kwargs(columns: Columns, where: str = "") -> dict[str, Any]:
    """Return a row's variables for the chat template: TRL's column, and verl's enable_thinking."""
    name, given = find_filled(columns, ("chat_template_kwargs",))
    kwargs = {}
    if name and isinstance(parsed := _cell(columns, name), dict):
        kwargs = {key: value for key, value in without_nulls(parsed).items() if key != "tools"}
    elif name and where and f"{HIDDEN}{name}" not in columns:
        refuse(name, f"{where} has the {name} {given!r:.40}. Write them as a JSON object.")
    _, thinks = find_filled(columns, ("enable_thinking",))
    if (is_on := as_weight(plain(thinks))) is not None:
        kwargs["enable_thinking"] = bool(is_on)
    return kwargs
