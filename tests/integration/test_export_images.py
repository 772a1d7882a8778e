"""A run that had images: its result and its exports, judged by stock transformers and PEFT."""

import contextlib
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import groupwise
from groupwise import Config, UsageError
from groupwise.data.splits import training_problems
from groupwise.eval.collectors import load_collector
from groupwise.export.prompting import Prompting
from groupwise.export.usage import QUESTION
from groupwise.rollout import GroupParams
from groupwise.rollout.episodes.protocol import ToolProtocol
from groupwise.rollout.rendering import Renderer
from groupwise.runs.settings import sampling_config
from groupwise.types import Problem
from tests.helpers import exports, tiny, vision
from tests.helpers.episodes import published
from tests.integration.test_model_card import example

PICTURE, IMAGE = vision.picture(1, (60, 40)), vision.image(1, (60, 40))
ASKED = Problem(f"{IMAGE.tag}{QUESTION}", "7", images=(IMAGE,))
PROMPT = {"system_prompt": "Be brief.", "prompt_template": "Q: {prompt} A:"}
BUDGET = 16
slow = pytest.mark.slow


def train(base, **options):
    defaults = {"data": [ASKED], "eval_max_completion_length": BUDGET, "fast_path": True}
    return exports.train(base, "run", **defaults | PROMPT | options)


@pytest.mark.parametrize(
    ("kind", "side", "is_nested", "form"),
    [
        ("idefics3", 16, False, "adapter"),
        pytest.param("idefics3", 16, True, "merged", marks=slow),
        pytest.param("qwen3_vl", 24, False, "merged", marks=slow),
        pytest.param("qwen2_5_vl", 24, True, "adapter", marks=slow),
        pytest.param("gemma3", None, False, "merged", marks=slow),
        pytest.param("gemma3", None, True, "adapter", marks=slow),
    ],
)
def test_the_cards_code_gives_the_runs_reply(kind, side, is_nested, form, monkeypatch):
    base = vision.publish_with_processor(Path("base").absolute(), kind, is_nested=is_nested)
    run = train(base, max_image_size=side)
    run.export("out", format=form)
    if kind.startswith("qwen"):  # Its processor's part for video needs torchvision.
        loaded = vision.processor(base)
        loaded.image_processor = AutoImageProcessor.from_pretrained("out", backend="pil")
        loaded.chat_template = AutoTokenizer.from_pretrained("out").chat_template
        monkeypatch.setattr(AutoProcessor, "from_pretrained", lambda *_, **__: loaded)

    PICTURE.save("out/image.png")
    with contextlib.chdir("out"):
        exec(example("."), card := {})
    assert "pipeline_tag: image-text-to-text" in Path("out/README.md").read_text()

    written = card["written"].tolist()
    with torch.no_grad():
        expected = vision.own_logprobs(card["model"], card["inputs"], written).tolist()
    for name in (str(run.path), "out"):
        collector = load_collector(sampling_config({"model": name}, greedy=True))
        (group,) = collector.generate([ASKED], GroupParams(BUDGET, temperature=0))
        (reply,), trained = group.completions, group.prompt
        assert list(trained.ids) == card["inputs"]["input_ids"][0].tolist()
        assert (list(reply.ids), reply.text) == (written, card["reply"])
        assert reply.logprobs == pytest.approx(expected, abs=1e-4)
    unlimited = Renderer(run.config.replace(max_image_size=None)).encode([ASKED])[0].input
    assert (unlimited != trained) == bool(side)


@slow
@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_a_runs_own_result_has_its_processor(tuning):
    base = vision.publish_with_processor("base", "idefics3")
    run = train(base, max_image_size=16, tuning=tuning, system_prompt=None, prompt_template=None)
    folder = run.adapter if tuning == "lora" else run.model
    model = AutoModelForImageTextToText.from_pretrained(base if tuning == "lora" else folder)
    model = PeftModel.from_pretrained(model, folder) if tuning == "lora" else model
    processor = AutoProcessor.from_pretrained(folder)
    inputs = vision.stock_inputs(processor, [PICTURE, QUESTION])
    assert inputs["pixel_values"].shape[1] == 1
    with torch.no_grad():
        output = model.generate(**inputs, max_new_tokens=BUDGET, do_sample=False)
    reply = processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert [reply] == groupwise.generate(run, [ASKED])


@slow
def test_a_format_that_holds_only_the_text_model_is_refused_and_the_card_orders_as_the_run():
    run = train(
        vision.publish_with_processor("base", "gemma3"),
        data=[Problem(f"What?{IMAGE.tag}", images=(IMAGE,))],
    )
    for form in ("gguf", "mlx", "mlx-adapter"):
        with pytest.raises(UsageError, match=r"The run had images.*--format merged or adapter"):
            run.export("out", format=form)
    run.export("out")
    assert f"{QUESTION!a}}}, image]" in example("out")


@slow
def test_a_run_that_logged_no_prompt_is_known_to_have_had_images(cli, capsys):
    run = groupwise.train(
        model=vision.publish_with_processor("base", "idefics3"), data=[ASKED], steps=0, sft_steps=1
    )
    assert "--image FILE" in " ".join("".join(capsys.readouterr()).split())
    with pytest.raises(UsageError, match="The run had images"):
        run.export("out", format="gguf")
    asked = ("generate", "--model", run.path, "--max-completion-length", 1, QUESTION)
    assert "no prompt has one" in cli(*asked).err
    PICTURE.save("scan.png")
    assert "no prompt has one" not in cli(*asked, "--image", "scan.png").err


@slow
@pytest.mark.parametrize("place", ["<image>", "{image}", "{scan}"])
def test_an_image_that_the_template_places_is_there_in_the_cards_code(place):
    PICTURE.save("scan.png")
    rows = [{"prompt": "{prompt}", "scan": "scan.png", "answer": "7"}]
    options = {"columns": "image=scan", "prompt_template": f"{{prompt}} in {place}?"}
    run = train(vision.publish_with_processor("base", "idefics3"), data=rows, **options)
    with pytest.raises(UsageError, match="The run had images"):
        run.export("out", format="gguf")
    run.export("out")
    PICTURE.save("out/image.png")
    with contextlib.chdir("out"):
        exec(example("."), card := {})
    (trained,) = Renderer(run.config).encode(
        training_problems(run.config.replace(data=rows))[0][:1]
    )
    assert card["inputs"]["input_ids"][0].tolist() == list(trained.ids)


@pytest.mark.parametrize(
    ("kind", "template"),
    [("smolvlm", "smolvlm"), ("idefics3", "idefics3"), ("gemma3", "gemma3")]
    + [("qwen3_vl", name) for name in ("qwen2_5_vl", "qwen3_vl", "qwen3_5_nothink")],
)
def test_the_template_puts_image_parts_where_training_puts_the_images(kind, template):
    AutoConfig.for_model(kind).save_pretrained("model")
    tokenizer = tiny.byte_tokenizer(published(template))
    config = Config(model="model", tokenizer=tokenizer, **PROMPT)
    ToolProtocol(renderer := Renderer(config), frozenset())  # As in a run that has tools.
    prompting = Prompting(config.replace(chat_template=renderer.template))
    made = [{"type": "function", "function": {"name": "look", "arguments": {}}}]
    conversations = [
        [("user", [None, "What?"])],
        [("system", ["Be kind."]), ("user", ["Is ", None, " like ", None, None])],
        [("user", [None]), ("assistant", ["A cat."]), ("user", ["Only ", "text"])],
        [("user", ["Look"]), ("assistant", ["So"]), ("tool", ["Here ", None])],
    ]

    def messages(turns, content):
        return [
            {"role": role, "content": content(parts)}
            | ({"tool_calls": made} if "So" in parts else {})
            for role, parts in turns
        ]

    def as_parts(parts):
        return [{"type": "text", "text": part} if part else {"type": "image"} for part in parts]

    for turns in conversations:
        tagged = messages(turns, lambda parts: "".join(part or IMAGE.tag for part in parts))
        trained = prompting.renderer.render(Problem(tagged))
        exported = tokenizer.apply_chat_template(
            messages(turns, as_parts),
            chat_template=prompting.template(),
            add_generation_prompt=True,
            tokenize=False,
        )
        assert exported == trained.replace(IMAGE.tag, prompting.image_marker)
        assert "Q:" in exported


@slow
def test_the_export_asks_the_templates_question_of_a_bare_image():
    PICTURE.save("scan.png")
    rows = [{"image": "scan.png", "answer": "7"}]
    run = train(
        vision.publish_with_processor("base", "idefics3"),
        data=rows,
        prompt_template="See {image}. Total?",
    )
    run.export("out")
    (trained,) = Renderer(run.config).encode(
        training_problems(run.config.replace(data=rows))[0][:1]
    )
    PICTURE.save("out/image.png")
    with contextlib.chdir("out"):
        exec(example("."), card := {})
        bare = [{"role": "user", "content": [card["image"]]}]
        ids = card["processor"].apply_chat_template(bare, add_generation_prompt=True, tokenize=True)
    assert list(ids[0]) == card["inputs"]["input_ids"][0].tolist() == list(trained.ids)
