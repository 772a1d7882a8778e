"""What a run's prompt options make of a problem. None of it needs a tokenizer."""

from collections.abc import Sequence

from groupwise.config import PromptOptions
from groupwise.data.images.markers import within_template
from groupwise.data.layouts import row_tools
from groupwise.data.templates import names_columns
from groupwise.errors import UsageError
from groupwise.types import Message, Problem, Schema

PLAIN_NEXT_TURN = "\nUser:"


def conversation(problem: Problem, options: PromptOptions) -> list[Message]:
    """Return the problem's messages, with the system prompt and `prompt_template` applied."""
    messages, template = problem.messages, options.prompt_template
    if template:
        around = problem.around or template.split("{prompt}")
        for index in [i for i, m in enumerate(messages) if m["role"] == "user"][-1:]:
            asked, pieces = messages[index]["content"], around if around[1:] else ("", "")
            content = (
                within_template(asked, pieces, problem.where)
                if problem.images
                else asked.join(pieces)
            )
            messages[index] = messages[index] | {"content": content}
    system = problem.system or options.system_prompt
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def own_tools(problem: Problem, options: PromptOptions) -> list[Schema]:
    """Return the row's tools, unless its prompt already lists them."""
    tools = row_tools(problem.columns)
    if (
        not tools
        or problem.marker
        or names_columns(options.prompt_template, ["tools", "functions"])
    ):
        return []
    first = conversation(problem, options)[0]
    words = ["parameters", *(tool["function"]["name"] for tool in tools)]
    is_listed = first["role"] == "system" and all(word in first["content"] for word in words)
    return [] if is_listed else tools


def as_rendered(problem: Problem, options: PromptOptions) -> str:
    """Return the text of a prompt to which a chat template has already been applied."""
    if problem.system or options.system_prompt or options.prompt_template:
        raise UsageError(
            f"The prompt {problem.prompt!r:.60} already holds a chat template, so no system prompt "
            "or prompt_template can go into it. Leave those out, or give prompts as plain text."
        )
    return str(problem.messages[0]["content"])


def transcript(messages: Sequence[Message], prompt_format: str) -> str:
    """Return messages as text in the raw or the plain format. Neither needs a tokenizer."""
    if prompt_format == "raw":
        return "\n\n".join(message["content"] for message in messages)
    turns = [
        m["content"] + "\n" if m["role"] == "system" else f"{m['role'].title()}: {m['content']}"
        for m in messages
    ]
    return "\n".join(turns if messages[-1]["role"] == "assistant" else [*turns, "Assistant:"])
