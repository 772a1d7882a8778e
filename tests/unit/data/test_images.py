"""Rows with images, in the layouts that they are published in."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from groupwise import Config, UsageError
from groupwise.data.conversion import write_problems
from groupwise.data.demonstrations import reference_turns
from groupwise.data.images import payloads
from groupwise.data.overlap import Fingerprints, overlap, problem_keys
from groupwise.data.run_data import read_run_data
from groupwise.data.splits import training_problems
from groupwise.data.writers import write_rows
from groupwise.rollout.prompting import conversation
from groupwise.rollout.unseen import check_unseen
from groupwise.runs.identity import data_digest, problem_ids
from groupwise.system.images import pixels
from groupwise.tasks.grader import build_prompts
from groupwise.tasks.task import Task
from groupwise.types import IMAGE_TAG, Problem
from tests.helpers.pictures import COLOURS, colour_of, encoded, picture, png, url


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}


def said(role, text):
    return {"role": role, "content": text}


EMPTY = {"type": "image"}


@pytest.fixture(autouse=True)
def _pictures():
    """The data lies in another folder than the working one."""
    Path("set").mkdir()
    for colour in COLOURS:
        Path(f"set/{colour}.png").write_bytes(png(colour))


def saved(*rows, name="rows.jsonl"):
    Path("set", name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"set/{name}"


def read(data, **options):
    return list(training_problems(Config(data=data, **options))[0])


def named(text, problem):
    """Return the text with each image as the colour of its pixels."""
    by_tag = {image.tag: colour_of(pixels(image)) for image in problem.images}
    return IMAGE_TAG.sub(lambda tag: f"[{by_tag[tag[0]]}]", text)


def shown(data, **options):
    """Return all that the model reads of each row."""
    spec = Config(**options)
    return [
        named("|".join(turn["content"] for turn in conversation(problem, spec)), problem)
        for problem in read(data, **options)
    ]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q", "image": "red.png"}, "[red]Q"),
        ({"Question": "Q", "Images": ["red.png", url("blue")]}, "[red][blue]Q"),
        ({"prompt": "Q", "image": encoded("red")}, "[red]Q"),
        ({"prompt": "Q", "image": {"bytes": None, "path": "red.png"}}, "[red]Q"),
        ({"prompt": "Q", "image": None}, "Q"),
        ({"prompt": "Q", "images": []}, "Q"),
        ({"prompt": "Is <image> SVG?"}, "Is <image> SVG?"),
        ({"prompt": "Is <image> SVG?", "image": "python:3.12"}, "Is <image> SVG?"),
        ({"problem": "<image>or <image>?", "images": ["blue.png", "red.png"]}, "[blue]or [red]?"),
        ({"problem": "<image><image>", "images": ["red.png", "red.png"]}, "[red][red]"),
        ({"instruction": "A <image>", "input": "B", "images": ["red.png"]}, "A [red]\nB"),
        ({"query": "Q", "history": [["<image>", "A"]], "images": ["red.png"]}, "[red]|A|Q"),
        (
            {"prompt": [said("system", "S"), said("user", "Q")], "image": "red.png"},
            "S|[red]Q",
        ),
        (
            {"prompt": [user("A", EMPTY, "B", EMPTY)], "images": ["red.png", "blue.png"]},
            "A[red]B[blue]",
        ),
        (
            {"prompt": [user({"type": "image", "image": "red.png"}, EMPTY)], "image": "blue.png"},
            "[red][blue]",
        ),
        (
            {"prompt": [user("Q", {"type": "image", "image": "red.png"})], "image": "red.png"},
            "Q[red]",
        ),
        (
            {
                "conversations": [
                    {"from": "human", "value": "<image>\nQ"},
                    {"from": "gpt", "value": "Write <image>."},
                    {"from": "human", "value": "And <image>?"},
                    {"from": "gpt", "value": "A"},
                ],
                "image": ["red.png", "blue.png"],
            },
            "[red]\nQ|Write <image>.|And [blue]?",
        ),
        ({"messages": json.dumps([user({"type": "image", "path": "red.png"})])}, "[red]"),
        ([said("user", "Q") | {"images": [encoded("red")]}], "[red]Q"),
        (
            [
                user(
                    {
                        "type": "tool_result",
                        "tool_use_id": "1",
                        "content": [{"type": "image", "url": "red.png"}],
                    },
                    "Q",
                )
            ],
            "[red]|Q",
        ),
    ],
)
def test_layouts(row, expected):
    assert shown(saved(row)) == [expected]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image", "image": "red.png", "text": None},
        {"type": "image", "path": "red.png"},
        {"type": "image", "url": url("red")},
        {"type": "image", "base64": encoded("red")},
        {"type": "image_url", "image_url": {"url": url("red"), "detail": "low"}},
        {"type": "input_image", "image_url": url("red")},
        {"type": "image", "source": {"type": "base64", "data": encoded("red")}},
        {"image": "red.png"},
    ],
)
def test_parts(part):
    assert shown(saved({"messages": [user("A", part, "B"), said("assistant", "C")]})) == ["A[red]B"]


def test_rows_from_python_are_left_as_they_were():
    path = Path("set/red.png")
    cells = [str(path), path, path.absolute().as_uri(), png("red"), picture("red")]
    cells.append(np.array([str(path)], object))
    rows = [{"prompt": "Q", "image": cell} for cell in cells]
    rows.append({"prompt": [user({"type": "image", "image": picture("red")}, "Q")]})
    before = repr(rows)
    assert shown(rows) == ["[red]Q"] * len(rows)
    assert len({problem.images for problem in read(rows)}) == 1
    assert repr(rows) == before
    assert isinstance(read(rows)[0].prompt, str)


def test_a_table_has_lists_and_blanks_in_its_cells():
    Path("set/a.csv").write_text(
        'photo,question\nred.png,A\n"[""red.png"", ""blue.png""]",B\n[\'blue.png\'],C\n,D\n[],E\n'
    )
    expected = ["[red]A", "[red][blue]B", "[blue]C", "D", "E"]
    assert shown("set/a.csv", columns="image=photo") == expected


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_a_path_may_be_written_as_on_windows(suffix):
    rows = [{"question": "Q", "image": name} for name in (r"set\red.png", r".\set\blue.png")]
    write_rows(path := Path(f"rows{suffix}"), rows)
    assert shown(str(path)) == ["[red]Q", "[blue]Q"]


def test_embedded_bytes_leave_the_rows():
    cell = {"bytes": png("red"), "path": "elsewhere.png"}
    rows = [{"problem": "<image>Q", "answer": "1", "meta": {"scans": [cell]}}]
    parquet.write_table(pa.Table.from_pylist(rows), "set/a.parquet")
    (problem,) = read("set/a.parquet", columns="images=meta.scans")
    assert named(problem.prompt, problem) == "[red]Q"
    assert "PNG" not in repr(problem.columns)
    assert Path(problem.images[0].source).read_bytes() == png("red")


@pytest.mark.slow
def test_a_data_sets_images_are_not_decoded_and_encoded_again():
    import datasets

    picture("red").save("red.jpg")
    jpeg = Path("red.jpg").read_bytes()
    features = datasets.Features(
        images=datasets.List(datasets.Image()),
        mask=datasets.Image(),
        prompt=datasets.Value("string"),
        answer=datasets.ClassLabel(names=["cat", "dog"]),
    )
    row = {"images": [{"bytes": jpeg, "path": None}], "mask": picture("blue"), "prompt": "Q"}
    dataset = datasets.Dataset.from_list([row | {"answer": 1}], features)
    dataset.to_parquet("a.parquet")
    dataset.save_to_disk("saved")
    for source in (dataset, "a.parquet", str(next(Path("saved").glob("*.arrow")))):
        (problem,) = read(source)
        assert (Path(problem.images[0].source).read_bytes(), problem.answer) == (jpeg, "dog")
    assert read(dataset)[0].columns["mask"].getpixel((0, 0)) == COLOURS["blue"]
    (hidden,) = read(dataset, columns="hidden_images=images,hidden_mask=mask")
    assert (hidden.images, hidden.columns["images"][0].size) == ((), (4, 3))


@pytest.mark.slow
def test_a_data_set_from_the_hub_may_name_only_what_was_downloaded(monkeypatch):
    rows = [{"prompt": "Q", "image": os.path.abspath("set/red.png")}]
    monkeypatch.setattr("datasets.load_dataset", lambda *_: {"train": rows})
    with pytest.raises(UsageError, match=r"row 1: the image .* a data set from the Hub may not"):
        read("owner/name")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", os.path.abspath("set"))
    assert shown("owner/name") == ["[red]Q"]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({}, {"prompt_template": "{image}Total?"}, "[red]Total?"),
        ({}, {"prompt_template": "{prompt} Total?"}, "[red] Total?"),
        ({}, {"system_prompt": "Total?"}, "Total?|[red]"),
        ({"prompt": "Q"}, {"prompt_template": "A {prompt} B"}, "A [red]Q B"),
        ({"prompt": "Q"}, {"prompt_template": "{prompt} in {image}"}, "Q in [red]"),
        ({"prompt": "Q"}, {"prompt_template": "<image> A {prompt}"}, "[red] A Q"),
        ({"field": "date"}, {"prompt_template": "The {field}?"}, "[red]The date?"),
        ({"field": "date"}, {"prompt_template": "The {field} of {image}?"}, "The date of [red]?"),
        ({"problem": "A <image>"}, {"prompt_template": "{problem} B"}, "A [red] B"),
        ({"question": "Q", "choices": ["x", "y"]}, {}, "[red]Q\nA. x\nB. y"),
        ({"prompt": "Q"}, {"columns": "hidden_image=image"}, "Q"),
    ],
)
def test_an_image_survives_what_is_put_around_it(row, options, expected):
    data = saved(row | {"image": "red.png", "answer": "A"})
    assert shown(data, **options) == [expected]
    check_unseen(read(data, **options), Config(**options))


@pytest.mark.parametrize("template", ["{prompt} in <image>", "{prompt} in {image}"])
def test_the_prompt_that_is_logged_and_rewarded_keeps_an_image_that_the_template_places(template):
    (problem,) = read(saved({"prompt": "Q", "image": "red.png"}), prompt_template=template)
    assert named(problem.prompt, problem) == "[red]Q"


def test_a_template_does_not_repeat_an_earlier_turns_image():
    row = {"prompt": [user("A"), said("assistant", "B"), user("C")], "image": "red.png"}
    assert shown(saved(row), prompt_template="{image}{prompt}?") == ["[red]A|B|C?"]


def test_a_template_places_an_image_that_came_in_no_row():
    """As in `serve`, in `chat` and from an environment."""
    (image,) = read(saved({"prompt": "Q", "image": "red.png"}))[0].images
    turns = [said("user", f"{image.tag}A"), said("assistant", "B"), said("user", "C")]
    spec = Config(prompt_template="{prompt} in <image>?")
    for count, expected in ((1, "A in [red]?"), (3, "C in ?")):
        problem = Problem(turns[:count], images=(image,))
        assert named(conversation(problem, spec)[-1]["content"], problem) == expected


def test_a_task_cannot_lose_an_image():
    class Rewriting(Task):
        name, instruction, grade = "rewriting", "S", None

        def prompt(self, example):
            return f"Read {Path(example.columns['image']).name}"

    rows = read(saved({"prompt": "Q", "image": "red.png", "answer": "1"}))
    (problem,) = build_prompts(rows, {"rewriting": Rewriting()}, None, drop=False)
    assert named(problem.prompt, problem) == "[red]Read red.png"


def test_a_demonstrations_later_turns_keep_their_images():
    turns = [said("assistant", "A"), user("And", EMPTY), said("assistant", "B")]
    row = {"prompt": [user(EMPTY)], "completion": turns, "images": ["red.png", "blue.png"]}
    (problem,) = read(saved(row))
    later = [named(turn["content"], problem) for turn in reference_turns(problem)]
    assert later == ["A", "And[blue]", "B"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "image": "gone.png"}, "the image 'gone.png' is missing"),
        ({"prompt": "Q", "image": "cut.png"}, "the image 'cut.png' is damaged"),
        ({"prompt": "Q", "image": "pipe.png"}, "the image 'pipe.png' is missing"),
        ({"prompt": "Q", "image": "a\0.png"}, "is missing"),
        ({"prompt": "Q", "images": ["red.png", "rows.jsonl"]}, "is in none of the formats"),
        ({"prompt": "Q", "image": "data:image/png;base64,AAAA"}, "is in none of the formats"),
        ({"prompt": "Q", "image": "http://127.0.0.1:9/a"}, "never fetched. Download it"),
        ([user({"type": "image_url", "image_url": {"url": "s3://b/a.png"}})], "never fetched"),
        ({"prompt": "Q", "image": "gone"}, "has 'gone' as its image, which is no image"),
        ({"prompt": "Q", "image": {"name": "a"}}, "a mapping with no bytes or path"),
        ({"prompt": "<image><image>", "image": "red.png"}, "has 2 <image> markers, but 1 image"),
        ({"prompt": "<image>", "images": ["red.png"] * 2}, "has 1 <image> marker, but 2 images"),
        ({"prompt": "<image>", "image": None}, "has 1 <image> marker, but 0 images"),
        ([user(EMPTY)], "has 1 empty image part, but 0 images"),
        ({"prompt": "Q", "image": "red.png", "images": ["blue.png"]}, "has different images"),
        ({"prompt": [user({"image": "red.png"})], "image": "blue.png"}, "with no place"),
        ({"prompt": "<|im_start|>user\nQ", "image": "red.png"}, "already holds a chat template"),
        ([user("Q"), user({"image": "red.png"}) | {"role": "assistant"}], "in an assistant's turn"),
        ({"prompt": "Q", "response": "<image>", "image": "red.png"}, "in an assistant's turn"),
        ([user({"type": "input_audio"})], "reads only text and images"),
        ({"prompt": "Q", "video": "a.mp4"}, "reads only text and images"),
    ],
)
def test_a_bad_row_is_refused_by_its_place(row, message):
    Path("set/cut.png").write_bytes(png("red")[:45])
    os.mkfifo("set/pipe.png")
    with pytest.raises(UsageError, match=rf"rows\.jsonl, line 2\b.*{message}"):
        read(saved({"prompt": "Q", "image": "red.png"}, row))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "set/red.png", "ask": "Q"}, "row 1 has an image, but no question"),
        ({"prompt": "Q", "scan": {"bytes": png("red")}}, "Add image=scan to columns"),
    ],
)
def test_half_of_a_problem_is_refused(row, message):
    with pytest.raises(UsageError, match=message):
        check_unseen(read([row]), Config())


@pytest.mark.parametrize("cell", ["red.png", ["red.png"], url("red"), encoded("red")])
def test_images_under_another_name_are_not_passed_over(cell, caplog):
    data = saved({"prompt": "Q", "answer": "red.png", "file_name": cell})
    with pytest.raises(UsageError, match="Add image=file_name to columns"):
        read(data)
    for columns, expected in (("image=file_name", "[red]Q"), ("hidden_file_name=file_name", "Q")):
        write_problems(path := Path(f"set/{columns}.jsonl"), read(data, columns=columns))
        assert shown(str(path)) == [expected]
    assert not caplog.text
    read(data, rewards=[len])  # The user's own reward may be what reads them.
    assert "Add image=file_name to columns" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"photo": "elsewhere.png"}, "in the column 'photo'"),
        ({"image": "red.png", "image_2": "blue.png"}, "in the column 'image_2'"),
        ({"image": ""}, "blank in every row"),
    ],
)
def test_images_that_may_have_been_meant_for_the_model_earn_a_warning(row, message, caplog):
    read(saved(row | {"prompt": "Q"}))
    assert message in caplog.text


def test_rows_keep_their_order_and_a_file_is_read_once(monkeypatch):
    sources, read_image = [], payloads.read_image
    monkeypatch.setattr(payloads, "read_image", lambda s: sources.append(s) or read_image(s))
    colours = random.Random(0).choices([*COLOURS, None], k=100)
    rows = [
        {"prompt": str(n)} | ({"image": f"{c}.png"} if c else {}) for n, c in enumerate(colours)
    ]
    assert shown(saved(*rows)) == [f"[{c}]{n}" if c else str(n) for n, c in enumerate(colours)]
    assert len(sources) == 3


def test_an_embedded_image_does_not_count_toward_a_rows_size(monkeypatch):
    monkeypatch.setattr("groupwise.data.formats.limits.MAX_ROW_CHARACTERS", 50)
    assert shown(saved({"prompt": "Q", "image": url("red")})) == ["[red]Q"]
    with pytest.raises(UsageError, match="has more than 50 characters"):
        read(saved({"prompt": "Q" * 51, "image": url("red")}))


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_written_rows_read_back_from_another_folder(suffix):
    rows = [
        {"prompt": "A <image>", "images": ["red.png"]},
        {"prompt": "B", "images": [url("blue"), {"bytes": None, "path": "green.png"}]},
        {"prompt": [user("C", {"type": "image", "path": "green.png"})]},
    ]
    write_problems(path := Path(f"other/rows{suffix}"), read(saved(*rows)))
    assert shown(str(path)) == ["A [red]", "[blue][green]B", "C[green]"]
    assert b"spool" not in path.read_bytes()


def keys(rows, **options):
    return problem_keys(Fingerprints.of(read(rows, **options), Config(**options))).tolist()


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (lambda image: {"prompt": "Q", "image": image}, {}),
        (lambda image: {"prompt": "Q", "image": image}, {"prompt_template": "{prompt} {image}"}),
        (lambda image: {"field": "Q", "image": image}, {"prompt_template": "{field}?"}),
        (lambda image: {"prompt": [user({"image": image}) | {"role": "system"}, user("Q")]}, {}),
        (lambda image: {"prompt": [user({"image": image}), said("assistant", "A"), user("Q")]}, {}),
    ],
)
def test_a_problem_is_known_by_its_images_content(row, options):
    rows = [row(image) | {"answer": "1"} for image in ("set/red.png", "set/blue.png", url("red"))]
    red, blue, copy = keys(rows, **options)
    assert red == copy != blue
    red, blue, copy = (problem_ids(read([row], **options)) for row in rows)
    assert red == copy != blue


def test_overlap_goes_by_content_wherever_the_image_stands():
    trained = read([{"problem": "Q <image>", "images": ["set/red.png"]}])
    judged = read([{"prompt": "q", "image": picture(colour)} for colour in ("red", "blue")])
    _, is_seen = overlap(*(Fingerprints.of(side, Config()) for side in (trained, judged)))
    assert is_seen.tolist() == [True, False]


def test_a_runs_digest_follows_the_images_and_not_their_folder():
    def digest(data):
        return data_digest(read_run_data(Config(data=data, columns="image=scan")))

    before = digest(saved({"prompt": "Q", "scan": "red.png"}))
    shutil.move("set", "moved")
    assert digest("moved/rows.jsonl") == before
    Path("moved/red.png").write_bytes(png("blue"))
    assert digest("moved/rows.jsonl").problems != before.problems


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({}, "add image=scan to columns"),
        ({"columns": "image=scan"}, "its columns are: scan, answer. Name"),
        ({"columns": "image=scan", "prompt_template": "Total?"}, "needs {prompt}"),
    ],
)
def test_each_refusal_of_a_bare_image_gives_a_template_that_works(options, fault):
    data = saved({"scan": "red.png", "answer": "7"})
    with pytest.raises(UsageError, match=fault) as refusal:
        check_unseen(read(data, **options), Config(**options))
    template = str(refusal.value).split('"')[-2]
    assert shown(data, columns="image=scan", prompt_template=template) == ["[red]Your question"]
