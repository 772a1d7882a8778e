"""Which texts a compiled response format lets a model write."""

import pytest

from groupwise.backends.sampler import BatchSampler
from groupwise.config import ModelSpec
from groupwise.errors import UsageError
from groupwise.rollout.channels import GEMMA, HARMONY, MISTRAL
from groupwise.rollout.constraints import Constraints
from groupwise.rollout.rendering import Renderer
from groupwise.types import ModelInput, SamplingParams

THINK = ("<think>", "</think>")
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
FINAL = "<|channel|>final<|message|>"


def constraints_for(tokenizer, **options):
    renderer = Renderer(ModelSpec(tokenizer=tokenizer, **options))
    return Constraints(renderer, {2, 3}), renderer


@pytest.fixture
def allows(tiny):
    def check(response_format, text, added=(), prompt="a:", others=(), **options):
        constraints, renderer = constraints_for(tiny.byte_tokenizer(added=added), **options)
        choices = [(response_format, ("", "")), *others]
        matcher = constraints.compile_any(choices, renderer.ids(prompt)).start()
        end = tiny.EOS if options else tiny.TURN
        for token in (*renderer.ids(text), end):
            allowed = matcher.allowed()
            bits = 1 << allowed if isinstance(allowed, int) else int.from_bytes(allowed, "little")
            if not bits >> token & 1:
                return False
            matcher.consume(token)
        return True

    return check


def test_json_has_one_layout_and_only_the_keys_that_are_named(allows):
    assert allows(POINT, '{"x": 12}')
    for text in ('{"x":12}', ' {"x": 1}', '{"x": 1}\n', '{"x": 1, "y": 2}', '{"x": 1', "{}"):
        assert not allows(POINT, text)
    assert allows(POINT | {"additionalProperties": True}, '{"x": 1, "y": 2}')
    assert not allows({"properties": POINT["properties"]}, "12")
    no_arguments = {"type": "object", "properties": {}}
    assert (allows(no_arguments, "{}"), allows(no_arguments, '{"x": 1}')) == (True, False)
    other = {"properties": {"y": {"type": "integer"}}}
    assert allows({"allOf": [POINT, other]}, '{"x": 1, "y": 2}')
    assert not allows(POINT | {"x-guidance": {"whitespace_flexible": True}}, '{"x":  1}')


@pytest.mark.parametrize(
    ("bounds", "allowed", "refused"),
    [
        ({"exclusiveMinimum": 0, "exclusiveMaximum": 0.5}, ["0.0001", "0.49"], ["0", "0.0", "0.5"]),
        ({"exclusiveMinimum": 0, "maximum": 0.001}, ["0.001", "0.00002"], ["0"]),
        ({"exclusiveMinimum": 1, "maximum": 1.5}, ["1.01", "1.5"], ["1", "1.0"]),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, ["-0.5", "-0.001"], ["-0", "0"]),
        ({"minimum": -1.5, "exclusiveMaximum": -1}, ["-1.25"], ["-1"]),
    ],
)
def test_an_exclusive_bound_is_not_allowed(allows, bounds, allowed, refused):
    for text in (*allowed, *refused):
        assert allows({"type": "number"} | bounds, text) == (text in allowed), text


@pytest.mark.parametrize("reply", ['a "b" \\d', "two\nlines", "/.*/", "<[3]>", "😀 é", "%json {}"])
def test_a_reply_is_text_whatever_it_holds(allows, reply):
    assert allows([reply, "other"], reply)
    assert not allows([reply, "other"], reply[:-1])


@pytest.mark.parametrize(
    ("added", "prompt", "allowed", "refused"),
    [
        ((), "a:", ["no"], ["<think>Hm</think>no"]),
        ((), "a:<think>\n", ["Hm, no.\n</think>\n\nno"], ["no", "Hm</think>Hm</think>no"]),
        (THINK, "a:", ["no", "<think>Hm {</think>\n\nno"], ["<think>no", "Hm</think>no"]),
        (THINK, "a:<think>", ["Hm</think>no"], ["no", "Hm</think>\n\n\nno"]),
        (THINK, "a:<think>\n\n</think>\n\n", ["no"], ["<think>Hm</think>no"]),
        (MISTRAL, "a:", ["no", "[THINK]Hm[/THINK]no"], ["[THINK]no"]),
        (GEMMA, "a:", ["no", "<|channel>thought\nHm<channel|>no"], ["<|channel>thought\nno"]),
        (GEMMA, "a:<|channel>thought\n", ["Hm<channel|>no"], ["no"]),
        (
            HARMONY,
            "<|start|>assistant",
            [f"{FINAL}no", f"<|channel|>analysis<|message|>Hm<|end|><|start|>assistant{FINAL}no"],
            ["no", f"{FINAL}Hm"],
        ),
    ],
)
def test_a_thought_comes_before_the_format_and_must_end(allows, added, prompt, allowed, refused):
    for text in (*allowed, *refused):
        assert allows(["yes", "no"], text, added, prompt) == (text in allowed), text


def test_a_reply_may_have_any_of_several_formats_with_text_around_them(allows):
    around, tags = ("<tool_call>\n", "\n</tool_call>"), ("<tool_call>", "</tool_call>")
    others = [(POINT, around), (["a"], ("call ", ""))]
    for text in ("no", '{"x": 1}'.join(around), "call a"):
        assert allows(["no"], text, tags, others=others)
    for text in ("a", '{"x": 1}', "no".join(around)):
        assert not allows(["no"], text, tags, others=others)


def test_a_reply_in_the_plain_format_follows_a_space(allows):
    assert allows(["yes", "no"], " no", prompt="Assistant:", prompt_format="plain")


@pytest.mark.parametrize(
    ("schema", "name"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"$ref": "#/$defs/gone"}, "gone"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ({"type": "object", "properties": [], "required": 3}, "required|properties"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf.*anyOf"),
    ],
)
def test_an_unsupported_schema_is_refused_by_name(tiny, schema, name):
    with pytest.raises(UsageError, match=f"response_format is not supported.*({name})"):
        constraints_for(tiny.byte_tokenizer())[0].compile(schema)


def test_an_unsupported_tokenizer_or_sampler_is_refused(tiny):
    with pytest.raises(UsageError, match="cannot be used with the tokenizer"):
        constraints_for(tiny.tokenizer())[0].compile(POINT)

    class Unmasked(BatchSampler):
        def _write(self, requests, progress): ...

    constraint = constraints_for(tiny.byte_tokenizer())[0].compile(POINT)
    with pytest.raises(UsageError, match="needs PyTorch"):
        Unmasked().submit(ModelInput((1,)), SamplingParams(4, constraint=constraint))
