"""The official SDKs against a real socket. Text and log-probabilities are transformers' own."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
import torch

from tests.helpers import episodes, tiny
from tests.helpers.serving import served

HELLO = [{"role": "user", "content": "Hello"}]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"name": "add", "description": "Add.", "parameters": PARAMETERS}
TOKENIZER, PLAIN_MODEL = tiny.tokenizer(episodes.TEMPLATE), tiny.model()

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of Completions.
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def api():
    with served(tiny.config(tokenizer=TOKENIZER, temperature=0, dtype="float32")) as running:
        yield running


def prompt_of(messages):
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def greedy(prompt, count):
    written = PLAIN_MODEL.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return TOKENIZER.decode(written[0, len(prompt) :], skip_special_tokens=True)


def chat(api, stream, **request):
    if not stream:
        return api.openai.chat.completions.create(model="any", **request)
    usage = {"include_usage": True}
    with api.openai.chat.completions.stream(model="any", stream_options=usage, **request) as events:
        return events.until_done().current_completion_snapshot


def response(api, stream, **request):
    if not stream:
        return api.openai.responses.create(model="any", **request)
    with api.openai.responses.stream(model="any", **request) as streamed:
        events = list(streamed)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final = events[-1].response
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == final.output_text
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in final.output]
    return final


def message(api, stream, **request):
    if not stream:
        return api.anthropic.messages.create(model="any", **request)
    with api.anthropic.messages.stream(model="any", **request) as events:
        return events.get_final_message()


@both_ways
def test_every_api_writes_what_transformers_does(api, stream):
    prompt = prompt_of([{"role": "system", "content": "Be brief."}, *HELLO])
    expected = greedy(prompt, 20)
    assert len(expected) > 10

    parts = [{"type": "text", "text": "Be brief."}]
    messages = [{"role": "developer", "content": parts}, *HELLO]
    made = chat(api, stream, messages=messages, max_completion_tokens=20)
    assert (made.choices[0].message.content, made.choices[0].finish_reason) == (expected, "length")
    assert (made.usage.prompt_tokens, made.usage.total_tokens) == (len(prompt), len(prompt) + 20)

    made = response(api, stream, instructions="Be brief.", input="Hello", max_output_tokens=20)
    assert (made.output_text, made.incomplete_details.reason) == (expected, "max_output_tokens")
    assert (made.usage.input_tokens, made.usage.output_tokens) == (len(prompt), 20)

    made = message(api, stream, system=parts, messages=HELLO, max_tokens=20)
    assert ([block.text for block in made.content], made.stop_reason) == ([expected], "max_tokens")
    assert (made.usage.input_tokens, made.usage.output_tokens) == (len(prompt), 20)
    counted = api.anthropic.messages.count_tokens(model="any", system="Be brief.", messages=HELLO)
    assert counted.input_tokens == len(prompt)

    # The SDK's type has no room for the null finish reason of a piece, which OpenAI sends too.
    lenient = openai.OpenAI(base_url=f"{api.url}/v1", api_key="any")
    for given, ids in (("Once", TOKENIZER.encode("Once")), (prompt, prompt)):
        made = lenient.completions.create(model="any", prompt=given, max_tokens=9, stream=stream)
        pieces = list(made) if stream else [made]
        assert "".join(piece.choices[0].text for piece in pieces) == greedy(ids, 9)


@both_ways
def test_choices_differ_follow_their_seed_and_have_the_models_logprobs(api, stream):
    request = {"messages": HELLO, "n": 3, "temperature": 0.7, "logprobs": True, "max_tokens": 12}
    made, again, other = (chat(api, stream, seed=seed, **request) for seed in (1, 1, 2))
    texts = [[choice.message.content for choice in c.choices] for c in (made, again, other)]
    assert texts[0] == texts[1]
    assert len({*texts[0], *texts[2]}) == 6
    for choice in made.choices:
        ids = TOKENIZER.convert_tokens_to_ids([token.token for token in choice.logprobs.content])
        assert TOKENIZER.decode(ids, skip_special_tokens=True) == choice.message.content
        expected = tiny.own_logprobs(PLAIN_MODEL, prompt_of(HELLO), ids, 0.7).tolist()
        assert [t.logprob for t in choice.logprobs.content] == pytest.approx(expected, abs=1e-4)


def test_a_greedy_server_samples_for_a_call_that_needs_it_to(api):
    made = api.openai.completions.create(model="any", prompt="Hi", n=3, max_tokens=9, logprobs=0)
    assert len({choice.text for choice in made.choices}) == 3
    ids = TOKENIZER.convert_tokens_to_ids(made.choices[0].logprobs.tokens)
    expected = tiny.own_logprobs(PLAIN_MODEL, TOKENIZER.encode("Hi"), ids).tolist()
    assert made.choices[0].logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)
    best = greedy(prompt_of(HELLO), 9)
    for only_best in ({"top_k": 1}, {"top_p": 0}, {"temperature": 1e-40}):
        made = chat(api, False, messages=HELLO, max_tokens=9, extra_body=only_best)
        assert made.choices[0].message.content == best


@both_ways
def test_a_stop_string_ends_a_reply_and_is_left_out(api, stream):
    whole = greedy(prompt_of(HELLO), 20)
    stop = whole[6:9]
    choice = chat(api, stream, messages=HELLO, stop=stop, max_tokens=20).choices[0]
    assert (choice.message.content, choice.finish_reason) == (whole.partition(stop)[0], "stop")
    made = message(api, stream, messages=HELLO, stop_sequences=["never", stop], max_tokens=20)
    assert (made.stop_reason, made.stop_sequence) == ("stop_sequence", stop)


def test_calls_share_a_batch_and_each_gets_its_own_reply(api, monkeypatch):
    runner, widths = api.sampler.scheduler.runner, []
    decode = runner.decode
    monkeypatch.setattr(runner, "decode", lambda r, n: widths.append(len(r)) or decode(r, n))
    asked = [[{"role": "user", "content": "Say " + "x" * n}] for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        made = list(pool.map(lambda m: chat(api, False, messages=m, max_tokens=30), asked))
    assert [c.choices[0].message.content for c in made] == [greedy(prompt_of(m), 30) for m in asked]
    assert max(widths) > 1


@pytest.fixture
def read(monkeypatch):
    """The model thinks and calls twice, and then answers. This is the list of its prompts."""
    prompts = []

    def say(text, index):
        prompts.append(text)
        calls = episodes.call("add", a=2, b=3) + episodes.call("add", a=1, b=1)
        return (
            f"Got {episodes.results(text)}" if "Result" in text else f"<think>Hm</think>So{calls}"
        )

    episodes.script(monkeypatch, say, TOKENIZER)
    return prompts


LAST_PROMPT = (
    f"s:You can call these tools:\n{json.dumps(ADD)}\n"
    'To call one, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call></s>\n'
    "u:Hello</s>\n"
    f"a:<think>Hm</think>So{episodes.call('add', a=2, b=3)}{episodes.call('add', a=1, b=1)}</s>\n"
    "u:Result: 5\nResult: 2</s>\na:"
)
ANSWER = "Got ['5', '2']"


@both_ways
def test_tools_in_chat_completions(api, read, stream):
    request = {"tools": [{"type": "function", "function": ADD}], "max_tokens": 200}
    (choice,) = chat(api, stream, messages=HELLO, **request).choices
    said, calls = choice.message, choice.message.tool_calls
    assert (said.reasoning_content, said.content, choice.finish_reason) == (
        "Hm",
        "So",
        "tool_calls",
    )
    sums = [sum(json.loads(call.function.arguments).values()) for call in calls]
    assert len({call.id for call in calls}) == 2
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": str(value)}
        for call, value in zip(calls, sums, strict=True)
    ]
    (choice,) = chat(api, stream, messages=[*HELLO, said.to_dict(), *results], **request).choices
    assert (choice.message.content, choice.finish_reason, read[-1]) == (ANSWER, "stop", LAST_PROMPT)

    (choice,) = chat(api, stream, messages=HELLO, parallel_tool_calls=False, **request).choices
    assert len(choice.message.tool_calls) == 1
    (choice,) = chat(api, stream, messages=HELLO, tool_choice="none", **request).choices
    assert (choice.message.tool_calls, read[-1]) == (None, "u:Hello</s>\na:")


@both_ways
def test_tools_in_responses(api, read, stream):
    tools = [{"type": "function", "strict": False, **ADD}]
    made = response(api, stream, input=HELLO, tools=tools)
    assert [item.type for item in made.output] == ["reasoning", "message", *["function_call"] * 2]
    assert made.usage.output_tokens_details.reasoning_tokens == 2
    results = [
        {"type": "function_call_output", "call_id": call.call_id}
        | {"output": str(sum(json.loads(call.arguments).values()))}
        for call in made.output[2:]
    ]
    said = [item.to_dict(warnings=False) for item in made.output]
    made = response(api, stream, input=[*HELLO, *said, *results], tools=tools)
    assert (made.output_text, made.status, read[-1]) == (ANSWER, "completed", LAST_PROMPT)


@both_ways
def test_tools_in_messages(api, read, stream):
    tool = {"name": "add", "description": "Add.", "input_schema": PARAMETERS}
    made = message(api, stream, messages=HELLO, tools=[tool], max_tokens=200)
    assert [block.type for block in made.content] == ["thinking", "text", *["tool_use"] * 2]
    assert made.stop_reason == "tool_use"
    results = [
        {"type": "tool_result", "tool_use_id": use.id, "content": str(sum(use.input.values()))}
        for use in made.content[2:]
    ]
    turns = [{"role": "assistant", "content": made.content}, {"role": "user", "content": results}]
    made = message(api, stream, messages=[*HELLO, *turns], tools=[tool], max_tokens=200)
    assert (made.content[0].text, made.stop_reason, read[-1]) == (ANSWER, "end_turn", LAST_PROMPT)


def test_both_sdks_list_the_model(api):
    assert [model.id for model in api.openai.models.list()] == ["tiny"]
    assert api.openai.models.retrieve("gpt-4o").id == "tiny"
    assert [model.id for model in api.anthropic.models.list()] == ["tiny"]


@pytest.mark.parametrize(
    ("name", "idle", "active"),
    [
        ("frequency_penalty", 0.0, 0.5),
        ("logit_bias", {}, {"5": 100}),
        ("top_logprobs", 0, 2),
        ("modalities", ["text"], ["audio"]),
        ("min_p", None, 0.1),
    ],
)
def test_an_unsupported_parameter_is_refused_by_name_unless_it_does_nothing(
    api, name, idle, active
):
    chat(api, False, messages=HELLO, max_tokens=1, user="me", extra_body={name: idle})
    with pytest.raises(openai.BadRequestError, match=f"{name} is not supported") as refused:
        chat(api, False, messages=HELLO, extra_body={name: active})
    assert (refused.value.param, refused.value.type) == (name, "invalid_request_error")


@both_ways
def test_each_sdk_gets_errors_in_its_own_shape(api, stream):
    long = [{"role": "user", "content": "x" * 2000}]
    with pytest.raises(openai.BadRequestError, match="2006 tokens") as refused:
        chat(api, stream, messages=long)
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="previous_response_id is not supported"):
        response(api, stream, input="Hello", previous_response_id="resp_1")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refused:
        message(api, stream, messages=long, max_tokens=5)
    assert refused.value.body["type"] == "error"
    assert refused.value.body["error"]["type"] == "invalid_request_error"


def test_max_tokens_past_the_context_ends_at_the_context(api):
    made = api.openai.completions.create(model="any", prompt=[5] * 1021, max_tokens=4096)
    assert (made.usage.total_tokens, made.choices[0].finish_reason) == (1024, "length")


class Verdict(pydantic.BaseModel):
    label: Literal["spam", "ham"]
    is_sure: bool


FORMAT = {"type": "json_schema", "schema": Verdict.model_json_schema()}


def test_every_sdk_parses_a_formatted_reply_and_gets_a_forced_call():
    tokenizer = tiny.byte_tokenizer(episodes.TEMPLATE)
    with served(tiny.config(tiny.model(vocab_size=len(tokenizer)), tokenizer=tokenizer)) as api:
        ask = {"model": "any", "messages": HELLO, "max_tokens": 200}
        made = api.openai.chat.completions.parse(**ask, response_format=Verdict, n=4)
        parsed = [choice.message.parsed for choice in made.choices]
        parsed += [
            api.openai.responses.parse(model="any", input="Hi", text_format=Verdict).output_parsed,
            api.anthropic.messages.create(**ask, output_config={"format": FORMAT}).content[0].text,
        ]
        assert all(isinstance(verdict, Verdict) for verdict in parsed[:-1])
        Verdict.model_validate_json(parsed[-1])

        tools = [openai.pydantic_function_tool(Verdict, name=name) for name in ("other", "Verdict")]
        choice = {"type": "function", "function": {"name": "Verdict"}}
        made = api.openai.chat.completions.parse(**ask, tools=tools, tool_choice=choice)
        (call,) = made.choices[0].message.tool_calls
        assert (call.function.name, type(call.function.parsed_arguments)) == ("Verdict", Verdict)
        tool = {"name": "judge", "input_schema": FORMAT["schema"]}
        made = api.anthropic.messages.create(**ask, tools=[tool], tool_choice={"type": "any"})
        Verdict.model_validate(made.content[0].input)

        bad = {"type": "json_schema", "json_schema": {"name": "bad", "schema": {"type": "sock"}}}
        with pytest.raises(openai.BadRequestError, match="response_format is not supported"):
            api.openai.chat.completions.create(**ask, response_format=bad)
