"""What rewards, judges and other ranks get of a row's images."""

import os
import pickle
from pathlib import Path

import PIL.Image
import pytest

from groupwise import UsageError
from groupwise.data.images.handover import agent_row, with_objects
from groupwise.distributed.links import pack
from groupwise.system.images import pixels
from tests.helpers.pictures import colour_of, picture, png, url
from tests.helpers.rows import to_problem
from tests.helpers.scoring import totals

CHAT = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]


def given_to_reward(row, **options):
    def reward(completions, **keywords):
        given.update(keywords)
        return [0] * len(completions)

    given = {}
    totals([reward], "a", "b", row=row, **options)
    return given


def test_a_path_stays_a_path_and_an_embedded_image_waits_to_be_decoded():
    Path("a.png").write_bytes(png("red"))
    cells = ["a.png", png("green"), {"bytes": None, "path": "a.png"}]
    given = given_to_reward({"problem": "Q<image><image><image>", "images": cells})
    assert given["prompts"] == ["Q", "Q"]
    (path, embedded, feature), (_, siblings, _) = given["images"]
    assert path == os.path.abspath("a.png")
    assert embedded.tile
    assert embedded is not siblings
    assert all(isinstance(image, PIL.Image.Image) for image in (embedded, feature))
    assert (colour_of(embedded), colour_of(feature)) == ("green", "red")


def test_a_reward_that_takes_no_image_opens_none(monkeypatch):
    monkeypatch.setattr("groupwise.data.images.handover.as_object", None)
    row = {"prompt": CHAT, "image": png("red")}
    assert totals([lambda completions: [1]], "a", row=row) == [1]


@pytest.mark.slow
def test_prompts_are_trls():
    from trl.data_utils import prepare_multimodal_messages

    def by_colour(prompt):
        parts = ((turn["role"], part) for turn in prompt for part in turn["content"])
        return [(r, p | {"image": colour_of(p["image"])} if "image" in p else p) for r, p in parts]

    images = [picture("red"), picture("blue")]
    ours = given_to_reward({"prompt": CHAT, "images": images})["prompts"][0]
    assert by_colour(ours) == by_colour(prepare_multimodal_messages(CHAT, images))


def test_an_agent_gets_files_and_a_prompt_that_an_sdk_takes():
    row = agent_row(to_problem({"prompt": CHAT, "image": url("red")}, "row"))
    assert Path(row["image"]).read_bytes() == png("red")
    image, text = row["prompt"][1]["content"]
    assert (colour_of(image["image_url"]["url"]), text) == ("red", {"type": "text", "text": "Q"})


@pytest.mark.parametrize(
    ("reward", "verdict"), [("judge", '{"score": 5}'), ("judge_rank", '{"reply_1":5,"reply_2":5}')]
)
def test_a_judge_at_a_server_is_shown_the_image(serve, reward, verdict):
    address, requests = serve(lambda _: verdict)
    row = {"prompt": "Q", "image": png("blue"), "rubric": "It is right."}
    assert totals(reward, "a", "b", row=row, judge_url=address) == [0.5, 0.5]
    for request in requests:
        before, image, after = request["text"]
        assert before["text"].endswith("> user: ")
        assert (colour_of(image["image_url"]["url"]), after["text"][0]) == ("blue", "Q")


@pytest.mark.slow
def test_a_judge_or_a_reward_model_that_cannot_see_is_refused(tiny, model_folder):
    row = {"prompt": "Q", "image": png("blue"), "rubric": "It is right."}
    with pytest.raises(UsageError, match="For the judge, row has an image, but"):
        totals("judge", "a", row=row, judge_model=model_folder)
    tiny.classifier("scorer")
    with pytest.raises(UsageError, match="row has an image, but a reward model reads only text"):
        totals("./scorer", "a", row=row)


def test_a_host_without_the_file_gets_its_bytes():
    Path("a.png").write_bytes(png("red"))
    problem = to_problem({"prompt": "Q", "image": "a.png"}, "row")
    assert png("red") not in pack(problem)
    sent = pack(problem, leaves_host=True)
    assert with_objects(pickle.loads(sent).columns)["image"] == os.path.abspath("a.png")
    Path("a.png").write_bytes(png("blue"))
    received = pickle.loads(sent)
    assert colour_of(pixels(received.images[0])) == "red"
    assert Path(with_objects(received.columns)["image"]).read_bytes() == png("red")
