"""An export decodes as its run was evaluated, by its card's code, and names its line of runs."""

import contextlib
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer, GenerationConfig

import groupwise
from groupwise.export.usage import QUESTION
from tests.helpers import exports, families, tiny
from tests.helpers.exports import CHAT, PROMPT, stock
from tests.helpers.ports import free_port
from tests.integration.test_export_gguf import program, running

BUDGET = 30
SLOW = pytest.mark.slow
PUBLISHERS = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 3.0}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It ships with sampling defaults that no evaluation uses. Any reply of it is valid text."""
    folder = tmp_path_factory.mktemp("base")
    exports.save_model(folder, tokenizer=tiny.tokenizer(), vocab_size=len(tiny.PIECES))
    GenerationConfig(eos_token_id=tiny.EOS, **PUBLISHERS).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def run(base, tmp_path_factory):
    output = tmp_path_factory.mktemp("runs") / "run"
    return exports.train(base, output, eval_max_completion_length=BUDGET, **PROMPT)


def example(folder):
    return re.search(
        r"```(?:python|sh)\n(.*?)\n```", Path(folder, "README.md").read_text(), re.DOTALL
    )[1]


def reply_of_the_card(folder):
    names = {}
    with contextlib.chdir(folder):
        exec(example("."), names)
    return names["reply"]


def own_reply(model):
    return groupwise.generate(model, QUESTION, fast_path=False)


def test_plain_generate_is_greedy_and_has_the_evaluations_budget(run):
    run.export("out")
    model, tokenizer = stock("out"), AutoTokenizer.from_pretrained("out")
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    greedy = inputs["input_ids"][0].tolist()
    for _ in range(BUDGET):
        greedy.append(int(model(inputs["input_ids"].new_tensor([greedy])).logits[0, -1].argmax()))
    assert model.generate(**inputs)[0].tolist() == greedy


@pytest.mark.parametrize(
    ("kind", "stops"),
    [
        ("adapter", False),
        ("mlx-adapter", False),
        pytest.param("merged", True, marks=SLOW),
        pytest.param("mlx", True, marks=SLOW),
    ],
)
def test_the_cards_code_gives_the_runs_own_reply(kind, stops, run, cli):
    shutil.copytree(run.path, "run")
    expected = own_reply("run")
    assert len(expected) > 20
    if stops:
        stop, config = expected[8:11], Path("run/config.yaml")
        config.write_text(config.read_text().replace("stop: []", f"stop: {json.dumps([stop])}"))
        expected = expected[: expected.index(stop) + len(stop)]
    assert cli("export", "run", "--format", kind, "--output=out").status == 0
    assert reply_of_the_card("out") == expected


@SLOW
def test_a_merges_card_runs_it(base, run, cli):
    assert cli("merge", f"--models={run.path},{base}", "--output=out").status == 0
    assert reply_of_the_card("out") == own_reply("out") != ""


@SLOW
@pytest.mark.parametrize(("family", "quantization"), [("Gemma 3", "none"), ("Llama", "4bit")])
def test_an_adapters_code_loads_the_base_as_training_did(family, quantization, monkeypatch):
    # With those instructions bitsandbytes takes a kernel that refuses a tiny model's widths.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    options = {"quantization": quantization, "eval_max_completion_length": 8}
    exports.train(families.publish(family), "run", **options).export("out", format="adapter")
    assert reply_of_the_card("out") == own_reply("run")


@SLOW
def test_the_cards_command_serves_a_gguf_file_as_it_was_evaluated(cli):
    exports.train(exports.save_model("base"), "run", eval_max_completion_length=BUDGET)
    assert cli("export", "run", "--format=gguf", "--output=out").status == 0
    parameters = Path("out/Modelfile").read_text()
    assert "PARAMETER temperature 0.0\n" in parameters
    assert f"PARAMETER num_predict {BUDGET}\n" in parameters
    name, *flags = shlex.split(example("out").splitlines()[0])
    local = f"--host 127.0.0.1 --port {(port := free_port())} --offline -t 1 -c 512".split()
    with contextlib.chdir("out"), running([program(name), *flags, *local], port) as post:
        replies = [
            post("/v1/chat/completions", messages=CHAT, grammar="root ::= [a-z]{99}") for _ in "ab"
        ]
    assert replies[0]["usage"]["completion_tokens"] == BUDGET
    assert replies[0]["choices"] == replies[1]["choices"]


@SLOW
def test_decoding_settings_pass_through_a_second_export_and_a_merge(base, cli):
    options = {"eval_preset": "liberal", "eval_max_completion_length": BUDGET}
    exports.train(base, "run", **options).export("adapter", format="adapter")
    assert cli("export", "adapter", "--output=again").status == 0
    assert cli("merge", f"--models=run,{base}", "--output=merge").status == 0
    for folder in ("again", "merge"):
        settings = GenerationConfig.from_pretrained(folder)
        assert (settings.max_new_tokens, settings.do_sample) == (BUDGET, True)
        assert (settings.temperature, settings.top_k) == (0.85, 2000)
        assert settings.repetition_penalty is None
        assert "### Step 1 of the run run" in Path(folder, "README.md").read_text()

    assert cli("export", base, "--output=published").status == 0
    settings = GenerationConfig.from_pretrained("published").to_dict()
    assert settings.items() >= (PUBLISHERS | {"max_new_tokens": 512}).items()


@SLOW
def test_a_line_of_real_runs_outlasts_the_folders_that_it_passed_through(base):
    first = exports.train(base, "first", eval_every=1)
    second = exports.train(base, "second", eval_every=1, adapter=first.adapter)
    shutil.rmtree("first")
    second.export("exported", checkpoint="final")
    third = exports.train("exported", "third", tuning="full")
    shutil.rmtree("exported")
    text = (third.export("out") / "README.md").read_text()
    assert re.findall("### Step 1 of the run (.*)", text) == ["first", "second", "third"]
    assert "the weights it started from are gone" in text
    for file in Path("out").iterdir():
        assert str(Path.cwd()).encode() not in file.read_bytes(), file


def test_an_adapter_goes_onto_a_changed_base_only_by_name_and_without_its_scores(cli):
    exports.train(exports.save_model("base"), "run", eval_every=1)
    exports.save_model("base", initializer_range=0.2)
    outcome = cli("export", "run", "--output=out")
    assert (outcome.status, "have changed since the run" in outcome.err) == (2, True)
    assert cli("export", "run", "--model=base", "--format=adapter", "--output=out").status == 0
    text = Path("out/README.md").read_text()
    assert ("were not evaluated" in text, "Before this run" in text) == (True, False)


@SLOW
def test_an_end_token_that_gguf_has_no_place_for_becomes_a_stop_string(cli):
    exports.train(exports.save_model("base"), "run", stop=["<turn>", "<pad>", "<s>"])
    assert "told to stop at '<s>'" in cli("export", "run", "--format=gguf", "--output=out").out
    assert 'PARAMETER stop """<s>"""' in Path("out/Modelfile").read_text()


@SLOW
def test_a_runs_own_model_and_best_decode_as_they_were_evaluated(base):
    run = exports.train(base, "run", tuning="full", eval_every=1, stop=["<turn>"])
    for folder in (run.model, run.best):
        settings = stock(folder).generation_config
        assert (settings.max_new_tokens, settings.do_sample) == (2, False)
        assert (settings.repetition_penalty, settings.eos_token_id) == (None, [tiny.EOS, tiny.TURN])
