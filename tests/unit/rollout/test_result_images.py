"""The forms in which a tool may return an image, and what each reader gets of it."""

import base64
import json
from pathlib import Path
from types import SimpleNamespace

import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from groupwise.errors import UsageError
from groupwise.rollout.episodes.result_images import ResultImages
from groupwise.rollout.episodes.results import for_log, for_reward, result_message, user_message
from groupwise.system.images import as_png, data_url, pixels, read_image

PICTURE = PIL.Image.linear_gradient("L").resize((8, 6)).convert("RGB")
PNG = as_png(PICTURE)
URL, ENCODED = data_url(PNG, "image/png"), base64.b64encode(PNG).decode()
TAG = read_image(URL).tag
SEE = {"type": "text", "text": "See "}
ANY_SHAPE = SimpleNamespace(expansion=lambda image: None)
read = ResultImages(ANY_SHAPE, None).read


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "image": PICTURE},
        {"type": "image", "image": PNG},
        {"type": "image", "image": URL},
        {"type": "image", "image": Path("frame.png")},
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "input_image", "image_url": URL, "detail": "auto"},
        {"type": "image", "data": ENCODED, "mimeType": "image/png"},
        {"type": "image", "source": {"type": "base64", "data": ENCODED}},
    ],
    ids=["pil", "bytes", "data url", "path", "chat", "responses", "mcp", "anthropic"],
)
def test_the_model_and_the_log_get_a_tag_and_a_reward_gets_the_parts(part):
    PICTURE.save("frame.png")
    message = result_message("look", [SEE, part], 100, read)
    assert for_reward(message) == {"role": "tool", "name": "look", "content": [SEE, part]}
    logged = json.loads(json.dumps(for_log(message)))
    assert logged == {"role": "tool", "name": "look", "content": f"See {TAG}"}


def test_a_picture_needs_no_part_around_it():
    part = {"type": "image", "image": PICTURE}
    for result, parts in [(PICTURE, [part]), (("See ", PICTURE), [SEE, part]), (part, [part])]:
        for message in (result_message("look", result, 100, read), user_message(result, 100, read)):
            assert message["content"] == "See " * (len(parts) - 1) + TAG
            assert for_reward(message)["content"] == parts


def test_an_image_is_as_it_was_when_returned():
    canvas = PICTURE.copy()
    canvas.save(file := Path("frame.png"))
    message, from_file = result_message("look", canvas, 100, read), read({"image": file})
    canvas.paste("red", (0, 0, 4, 4))
    canvas.save(file)
    assert for_reward(message)["content"][0]["image"] == PICTURE
    assert pixels(from_file).tobytes() == PICTURE.tobytes()


def test_text_is_never_read_as_a_path():
    PICTURE.save(path := str(Path("frame.png").absolute()))
    for text in (path, URL, [path]):
        assert result_message("look", text, 1000, pytest.fail)["content"] == str(text)
    for part in ({"image": path}, {"image_url": path}, {"image_url": {"url": f"file://{path}"}}):
        with pytest.raises(UsageError, match="no text is read as a path"):
            result_message("look", [{"type": next(iter(part))} | part], 100, read)


@given(st.lists(st.text("ab", max_size=9) | st.none(), max_size=6), st.integers(1, 20))
def test_shortening_keeps_every_image_whole_and_cuts_text_as_without_them(items, limit):
    def content(items):
        parts = [{"type": "image", "image": PNG} if i is None else SEE | {"text": i} for i in items]
        return result_message("look", [SEE, *parts], limit, read)["content"]

    text = "See " + "".join(filter(None, items))
    if (extra := len(text) - limit) > 0:
        text = f"{text[: limit // 2]}[{extra} characters left out]{text[-(limit - limit // 2) :]}"
    assert content(items).count(TAG) == items.count(None)
    assert content(items).replace(TAG, "") == text


def test_a_model_that_reads_no_images_gets_a_word_and_the_user_is_told_once(caplog):
    unseen = ResultImages(ANY_SHAPE, "it reads only text.").read
    for result in ([SEE, {"type": "image_url", "image_url": {"url": URL}}], ["See ", PICTURE]):
        assert result_message("look", result, 100, unseen)["content"] == "See [image]"
    (warning,) = caplog.messages
    assert warning.endswith("reads [image] in its place, since it reads only text.")
