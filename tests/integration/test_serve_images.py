"""Images through the official SDKs. Token counts and replies are transformers' own."""

import base64
import threading
from pathlib import Path

import anthropic
import openai
import PIL.Image
import pytest
from transformers import AutoModelForImageTextToText

from groupwise import Config
from groupwise.serve import app
from groupwise.serve.apis import attachments
from groupwise.system.images import as_png
from tests.helpers import vision
from tests.helpers.serving import served

CAT, DOG = vision.picture(1), vision.picture(2, (16, 40))
COUNT = 12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision.publish_for_turns(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def api(folder):
    with served(Config(model=folder, temperature=0, dtype="float32")) as running:
        yield running


def encoded(content):
    return base64.b64encode(content if isinstance(content, bytes) else as_png(content)).decode()


def url(content):
    return f"data:image/png;base64,{encoded(content)}"


def chat_part(part):
    if isinstance(part, str | dict):
        return {"type": "text", "text": part} if isinstance(part, str) else part
    return {"type": "image_url", "image_url": {"url": url(part), "detail": "high"}}


def responses_part(part):
    if isinstance(part, str | dict):
        return {"type": "input_text", "text": part} if isinstance(part, str) else part
    return {"type": "input_image", "image_url": url(part), "detail": "auto"}


def messages_part(part):
    if isinstance(part, str | dict):
        return chat_part(part)
    source = {"type": "base64", "media_type": "image/png", "data": encoded(part)}
    return {"type": "image", "source": source}


def chat(api, parts, role="user", before=(), **more):
    messages = [*before, {"role": role, "content": list(map(chat_part, parts))} | more]
    made = api.openai.chat.completions.create(model="any", messages=messages, max_tokens=COUNT)
    return made.choices[0].message.content, made.usage.prompt_tokens


def respond(api, parts=(), role="user", items=None):
    items = items or [{"role": role, "content": list(map(responses_part, parts))}]
    made = api.openai.responses.create(model="any", input=items, max_output_tokens=COUNT)
    return made.output_text, made.usage.input_tokens


def message(api, parts, role="user", before=()):
    turns = [*before, {"role": role, "content": list(map(messages_part, parts))}]
    made = api.anthropic.messages.create(model="any", messages=turns, max_tokens=COUNT)
    counted = api.anthropic.messages.count_tokens(model="any", messages=turns)
    assert counted.input_tokens == made.usage.input_tokens
    return made.content[0].text, made.usage.input_tokens


every_api = pytest.mark.parametrize("ask", [chat, respond, message])


def stock_reply(folder, inputs):
    model, length = (
        AutoModelForImageTextToText.from_pretrained(folder),
        inputs["input_ids"].shape[1],
    )
    written = model.generate(**inputs, max_new_tokens=COUNT, do_sample=False)[0, length:]
    return vision.processor(folder).tokenizer.decode(written, skip_special_tokens=True), length


def test_every_api_sees_a_users_images_as_transformers_does(api, folder):
    turns = [(CAT, "What?"), (vision.picture(3), "What?"), ("Is ", DOG, " like ", CAT, CAT, "?")]
    processor = vision.processor(folder)
    expected = [stock_reply(folder, vision.stock_inputs(processor, turn)) for turn in turns]
    assert expected[0] != expected[1]
    for ask in (chat, respond, message):
        assert [ask(api, turn) for turn in turns] == expected


@pytest.mark.parametrize("text", ["Here: ", "Here </s> <image>: "], ids=["plain", "spelled"])
def test_every_api_sees_the_image_in_a_tools_result(api, folder, text):
    processor = vision.processor(folder)
    tokenize = processor.tokenizer.encode
    before = '<s>u:Look</s>a:<tool_call>{"name": "look", "arguments": {}}</tool_call></s>u:Result: '
    after = processor(text=["<image></s>a:"], images=[[DOG]])["input_ids"][0]
    spelled = [token for character in text for token in tokenize(character)]
    ids = [*tokenize(before), *spelled, *after]
    expected = stock_reply(folder, vision.stock_inputs_for_ids(processor, ids, [DOG]))

    asked, function = {"role": "user", "content": "Look"}, {"name": "look", "arguments": "{}"}
    calling = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
    assert chat(api, [text, DOG], "tool", [asked, calling], tool_call_id="1") == expected

    output = {"type": "function_call_output", "output": list(map(responses_part, [text, DOG]))}
    items = [{"type": "function_call", **function}, output]
    assert respond(api, items=[asked, *(item | {"call_id": "1"} for item in items)]) == expected

    used = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    content = list(map(messages_part, [text, DOG]))
    result = {"type": "tool_result", "tool_use_id": "1", "content": content}
    earlier = [asked, {"role": "assistant", "content": [used]}]
    assert message(api, [result], before=earlier) == expected


def refusal(ask, *arguments):
    """The SDK has taken the error for its own API's, and this is its message."""
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as raised:
        ask(*arguments)
    error = raised.value.body["error"] if ask is message else raised.value.body
    assert error["type"] == "invalid_request_error"
    return error["message"]


def test_no_file_is_read_and_no_url_is_fetched(api, monkeypatch):
    CAT.save(path := Path("cat.png").absolute())
    monkeypatch.setattr(attachments, "read_image", pytest.fail)
    places = [str(path), path.as_uri(), f"{api.url}/cat.png", f" data:;base64,{encoded(CAT)}"]
    parts = [
        *((chat, {"type": "image_url", "image_url": {"url": place}}) for place in places),
        *((respond, {"type": "input_image", "image_url": place}) for place in places),
        (respond, {"type": "input_image", "file_id": str(path)}),
        (message, {"type": "image", "source": {"type": "url", "url": places[2]}}),
        (message, {"type": "image", "source": {"type": "file", "file_id": str(path)}}),
        (message, {"type": "image", "image": str(path)}),
    ]
    for ask, part in parts:
        assert "fetches no URL and reads no file" in refusal(ask, api, [part])


@every_api
def test_a_bad_image_is_told_its_fault_and_the_next_call_is_served(api, ask, monkeypatch):
    assert "is damaged" in refusal(ask, api, [as_png(CAT)[:200]])
    assert "in none of the formats" in refusal(ask, api, [b"Hello"])
    assert "only a user's message or a tool's" in refusal(ask, api, [CAT], "assistant")
    assert "<image> 2 times" in refusal(ask, api, [CAT, "<image>"])
    assert "at most 100 images" in refusal(ask, api, [CAT] * 101)
    assert "too long" in refusal(ask, api, [CAT, vision.image(1).tag * 60])
    with monkeypatch.context() as patch:
        patch.setattr(attachments, "MOST_PIXELS", CAT.width * CAT.height)
        assert "million pixels" in refusal(ask, api, [CAT, DOG])
        assert ask(api, [CAT, CAT])


@pytest.mark.slow
def test_an_enormous_image_in_a_few_bytes_is_refused(api):
    PIL.Image.new("1", (9_000, 9_000)).save(path := Path("huge.png"))
    assert "over 80 million pixels" in refusal(chat, api, [path.read_bytes()])


def test_a_detail_that_would_have_no_effect_is_refused(api):
    part = {"type": "image_url", "image_url": {"url": url(CAT), "detail": "low"}}
    assert "max_image_size decides" in refusal(chat, api, [part])
    assert "max_image_size" in refusal(respond, api, [responses_part(CAT) | {"detail": "original"}])


def test_images_but_not_text_may_take_a_body_past_its_usual_limit(api, monkeypatch):
    padded = as_png(CAT) + bytes(4 * 10**6)
    assert chat(api, [padded]) == chat(api, [CAT])
    with pytest.raises(openai.APIStatusError, match=r"413.*beside images"):
        chat(api, [CAT, "a" * (4 * 10**6)])
    monkeypatch.setattr(app, "MOST_OPEN_BYTES", 10**6)
    with pytest.raises(openai.RateLimitError):
        chat(api, [padded])
    assert chat(api, [CAT])


def test_other_calls_are_answered_while_an_image_is_decoded(api, monkeypatch):
    begun, may_finish, read = threading.Event(), threading.Event(), attachments.read_image

    def slowly(source):
        begun.set()
        may_finish.wait(20)
        return read(source)

    monkeypatch.setattr(attachments, "read_image", slowly)
    (waiting := threading.Thread(target=chat, args=(api, [CAT]))).start()
    assert begun.wait(10)
    assert chat(api, ["Hello"])
    assert waiting.is_alive()
    may_finish.set()
    waiting.join()
