"""How models write tool calls, as transformers' response templates; and a format for any model."""

from typing import Any

_CALL = {"type": "function", "function": "{content}"}
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def _template(**calls: Any) -> dict[str, Any]:
    return {
        "defaults": {"role": "assistant"},
        "start_anchor_pattern": r"\A",  # The parser is given no more than the one turn.
        "fields": {"tool_calls": {"repeats": True, **calls}, "content": {"content": "text"}},
    }


RESPONSE_TEMPLATES = (
    # Qwen2.5, Qwen3, and ours.
    _template(open="<tool_call>", close="</tool_call>", content="json", transform=_CALL),
    # Qwen3.5.
    _template(
        open_pattern=r"<tool_call>\s*<function=(?P<name>[^>\s]+)>",
        close="</tool_call>",
        content="xml-inline",
        content_args={"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
        transform=_NAMED_CALL,
    ),
    # Llama 3, whose whole turn is one call.
    _template(
        open_pattern=r'\A\s*(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?'
        r'"name":\s*"(?P<name>[^"]+)",\s*"parameters":',
        close_pattern=r"\}\s*\Z",
        content="json",
        transform=_NAMED_CALL,
    ),
    # Gemma 4.
    _template(
        open_pattern=r"<\|tool_call>call:(?P<name>[^{\s]+)",
        close="<tool_call|>",
        content="json",
        content_args={"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True},
        transform=_NAMED_CALL,
    ),
    # gpt-oss. The template names the tool before the channel, and the model after it.
    _template(
        open_pattern=r"\A.*?\bto=(?:functions\.)?(?P<name>[^<\s]+).*?<\|message\|>",
        close=["<|call|>", "<|end|>"],
        content="json",
        transform=_NAMED_CALL,
    ),
    # Mistral since Small 3.2, which alone writes an id.
    _template(
        open_pattern=r"\[TOOL_CALLS\]\s*(?P<name>[^\[\s]+)\s*(?:\[CALL_ID\])?(?P<id>\w*)\[ARGS\]",
        close_pattern=r"(?=\[TOOL_CALLS\])",
        content="json",
        transform=_NAMED_CALL | {"id": "{id}"},
    ),
    # Mistral 7B v0.3, Nemo and Small 3.1: one list of {"name", "arguments", "id"}.
    _template(open="[TOOL_CALLS]", content="json"),
    # LFM2 and LFM2.5: a list of calls in Python's syntax.
    _template(
        open="<|tool_call_start|>",
        close="<|tool_call_end|>",
        content="python-call-list",
        transform={"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        transform_each=True,
    ),
    # GLM-4.5 and later.
    _template(
        open_pattern=r"<tool_call>(?P<name>[\w.-]+)\s*(?=<arg_key>|</tool_call>)",
        close="</tool_call>",
        content="xml-inline",
        content_args={
            "tag_pattern": r"<arg_key>(?P<key>[^<]+)</arg_key>\s*"
            r"<arg_value>(?P<value>.*?)</arg_value>"
        },
        transform=_NAMED_CALL,
    ),
)
CALL_OPENING = (
    r"<tool_call>|<\|(?:python_tag\||tool_call|tool_call_start\|)>|\[TOOL_CALLS\]"
    r'|\A\s*\{\s*"name":[^\n]*"parameters"'
)
CALL_STOPS = ("<|call|>", "<|tool_response>", "<|observation|>")
"""The tokens with which gpt-oss, Gemma 4 and GLM wait for a result. Not every config lists them."""

# Put before a chat template that pairs results with calls by their ids, this supplies any that are
# missing. Each becomes nine characters long, which Mistral's templates require.
CALL_IDS = r"""{%- set groupwise_ids = namespace(messages=[], calls=[], answered=0) %}
{%- for turn in messages %}
{%- if turn['tool_calls'] %}
{%- set groupwise_ids.calls = [] %}
{%- set groupwise_ids.answered = 0 %}
{%- for call in turn['tool_calls'] %}
{%- set id = ('000000000' ~ (call['id'] or loop.index))[-9:] %}
{%- set groupwise_ids.calls = groupwise_ids.calls + [dict(call, id=id)] %}
{%- endfor %}
{%- set turn = dict(turn, tool_calls=groupwise_ids.calls) %}
{%- elif turn['role'] == 'tool' and groupwise_ids.calls[groupwise_ids.answered:] %}
{%- set id = turn['tool_call_id'] or groupwise_ids.calls[groupwise_ids.answered]['id'] %}
{%- set turn = dict(turn, tool_call_id=('000000000' ~ id)[-9:]) %}
{%- set groupwise_ids.answered = groupwise_ids.answered + 1 %}
{%- endif %}
{%- set groupwise_ids.messages = groupwise_ids.messages + [turn] %}
{%- endfor %}
{%- set messages = groupwise_ids.messages %}
"""

# Put before a chat template that writes calls in Python's syntax but escapes nothing, as LFM2.5's
# first ones do. A warm-up would otherwise teach calls that no parser can read.
ESCAPED_STRINGS = r"""{%- set groupwise_safe = namespace(messages=[], calls=[], arguments=[]) %}
{%- for turn in messages %}
{%- set groupwise_safe.calls = [] %}
{%- for call in turn['tool_calls'] or [] %}
{%- set groupwise_safe.arguments = [] %}
{%- for name, value in call['function']['arguments'].items() %}
{%- set value = (value | tojson)[1:-1] | replace("'", "\\'") if value is string else value %}
{%- set groupwise_safe.arguments = groupwise_safe.arguments + [[name, value]] %}
{%- endfor %}
{%- set function = dict(call['function'], arguments=dict(groupwise_safe.arguments)) %}
{%- set groupwise_safe.calls = groupwise_safe.calls + [dict(call, function=function)] %}
{%- endfor %}
{%- set turn = dict(turn, tool_calls=groupwise_safe.calls) if groupwise_safe.calls else turn %}
{%- set groupwise_safe.messages = groupwise_safe.messages + [turn] %}
{%- endfor %}
{%- set messages = groupwise_safe.messages %}
"""

# Put before a chat template that has no support for tools, this turns schemas, calls and results
# into ordinary messages. It uses only the Jinja that llama.cpp implements.
PLAIN_TOOLS = r"""{%- set groupwise_plain = namespace(messages=[], text='', system='') %}
{%- if tools %}
{%- set groupwise_plain.system = 'You can call these tools:\n' %}
{%- for tool in tools %}
{%- set groupwise_plain.system = groupwise_plain.system + (tool['function'] | tojson) + '\n' %}
{%- endfor %}
{%- set groupwise_plain.system = groupwise_plain.system
    + 'To call one, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>' %}
{%- if messages[0]['role'] != 'system' %}
{%- set groupwise_plain.messages = [{'role': 'system', 'content': groupwise_plain.system}] %}
{%- endif %}
{%- endif %}
{%- for turn in messages %}
{%- if turn['role'] == 'user' and turn['content'] is not string %}
{%- set groupwise_plain.messages = groupwise_plain.messages + [turn] %}
{%- else %}
{%- set groupwise_plain.text = groupwise_plain.text + (turn['content'] or '') %}
{%- if loop.first and tools and turn['role'] == 'system' %}
{%- set groupwise_plain.text = groupwise_plain.text + '\n\n' + groupwise_plain.system %}
{%- endif %}
{%- for call in turn['tool_calls'] or [] %}
{%- set groupwise_plain.text = groupwise_plain.text + '<tool_call>{"name": '
    + (call['function']['name'] | tojson) + ', "arguments": '
    + (call['function']['arguments'] | tojson) + '}</tool_call>' %}
{%- endfor %}
{%- if turn['role'] == 'tool' and not loop.last and messages[loop.index]['role'] == 'tool' %}
{%- set groupwise_plain.text = groupwise_plain.text + '\nResult: ' %}
{%- else %}
{%- set written = {'role': 'user', 'content': 'Result: ' + groupwise_plain.text}
    if turn['role'] == 'tool' else {'role': turn['role'], 'content': groupwise_plain.text} %}
{%- set groupwise_plain.messages = groupwise_plain.messages + [written] %}
{%- set groupwise_plain.text = '' %}
{%- endif %}
{%- endif %}
{%- endfor %}
{%- set messages = groupwise_plain.messages %}
{%- set tools = none %}
"""
