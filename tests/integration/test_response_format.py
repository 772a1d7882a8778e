"""`response_format` through whole runs, and all that is made from them."""

import json
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

import groupwise
from groupwise import Run, UsageError
from groupwise.runs.folder import read_log
from tests.helpers.ranks import assert_same_result, finish, torchrun
from tests.helpers.ranks import recipe as write_recipe

LABELS = ["spam", "ham", "hard to say"]
ROWS = [{"prompt": f"Mail {number}", "answer": LABELS[number % 3]} for number in range(18)]


class Order(BaseModel):
    urgent: bool
    count: int = Field(ge=0, le=3)


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    tiny.model(vocab_size=tiny.BYTE_VOCABULARY).save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def options(base, jsonl):
    return {
        "model": base,
        "data": jsonl("rows.jsonl", ROWS[:12]),
        "eval_data": jsonl("held.jsonl", ROWS[12:]),
        "response_format": LABELS,
        "output": "run",
        "steps": 4,
        "prompts_per_step": 3,
        "group_size": 4,
        "max_completion_length": 32,
        "learning_rate": 1e-3,
        "beta": 0.1,
        "updates_per_batch": 2,
    }


def replies(run, log):
    return [row["completion"] for row in read_log(run, log)]


@pytest.mark.slow
def test_a_run_resumes_within_a_batch_and_all_that_it_makes_obeys_the_format(options, cli):
    whole = groupwise.train(**options | {"output": "whole"})
    groupwise.train(**options | {"steps": 3})
    with pytest.raises(UsageError, match="response_format was"):
        groupwise.train(**options | {"response_format": [*LABELS, "eggs"]}, resume=True)
    run = groupwise.train(output="run", steps=4, resume=True)
    assert_same_result(run, whole, evaluations=False)
    assert run.metrics[-1]["grad_norm"] > 0
    assert {*replies(run, "samples"), *replies(run, "eval_samples")} <= set(LABELS)
    first = replies(run, "samples")[:12]  # A token for each byte, forced or not, and the end.
    assert run.metrics[0]["completion_tokens"] == sum(len(reply) + 1 for reply in first)

    export = run.export("export")
    assert '"hard to say"' in (export / "README.md").read_text()
    for model in (run, export):
        assert groupwise.generate(model, "Mail 99") in LABELS
    free = groupwise.generate(run, "Mail 99", response_format=None, max_completion_length=8)
    assert free not in LABELS
    asked = cli("generate", "--model", "run", "--response-format", "yes,no", "Mail?")
    assert asked.out.strip() in ("yes", "no")

    assert groupwise.evaluate(run, output="eval")["accuracy"] == run.summary["after"]["accuracy"]
    with pytest.raises(UsageError, match="differs in response_format"):
        groupwise.evaluate(run, output="eval", response_format=None)
    with pytest.raises(UsageError, match="response_format needs the model in this process"):
        groupwise.evaluate(run, url="http://127.0.0.1:1/v1")


@pytest.mark.slow
def test_a_pydantic_model_shapes_the_warm_up_and_each_set_may_have_a_format(options, jsonl):
    rows = [row | {"answer": {"urgent": n > 8, "count": n % 4}} for n, row in enumerate(ROWS)]
    mail = {"data": jsonl("mail.jsonl", ROWS[15:]), "response_format": LABELS}
    options |= {"data": rows[:12], "eval_data": rows[12:15], "response_format": Order}
    sets = {"mail": mail | {"rewards": "accuracy"}}
    run = groupwise.train(**options, sft_steps=1, rewards="json_match", eval_sets=sets)
    assert run.config.response_format == Order.model_json_schema()
    texts = replies(run, "samples") + replies(run, "eval_samples")
    orders = [text for text in texts if text not in LABELS]
    assert len(texts) - len(orders) >= 6
    for text in orders:
        assert json.dumps(Order.model_validate_json(text).model_dump()) == text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"response_format": LABELS[:2]}, "rows.jsonl, line 3: .* gold answer 'hard to say'"),
        (
            {"sft_data": [{"prompt": "Mail 50", "completion": "<think>Hm</think>spam"}]},
            "row 1: .* demonstration '<think>Hm</think>spam'",
        ),
        (
            {"response_format": Order, "data": [{"prompt": "A", "answer": {"urgent": True}}]},
            "row 1: .* 'count' is a required property",
        ),
        ({"rewards": ["accuracy", "format"]}, "format reward looks for tags"),
    ],
)
def test_rows_and_rewards_that_the_format_rules_out_are_refused(options, changes, message):
    with pytest.raises(UsageError, match=message):
        groupwise.train(**options | changes)


@pytest.mark.slow
def test_two_ranks_give_what_one_gives(options):
    schema = {"properties": {"z": {"type": "string", "maxLength": 3}}, "required": ["z"]}
    Path("lengths.py").write_text(
        "def odd(completions):\n    return [sum(c.encode()) % 2 for c in completions]\n"
    )
    options |= {"response_format": schema | {"type": "object"}, "rewards": "lengths.py:odd"}
    options |= {"steps": 2, "eval_size": 2}
    alone = groupwise.train(**options)
    recipes = [write_recipe(name, **options, sharding=name) for name in ("none", "fsdp")]
    Path("many.py").write_text("import sys, groupwise\nlist(map(groupwise.train, sys.argv[1:]))\n")
    status, said = finish([*torchrun(), "many.py", *recipes])
    assert status == 0, said
    assert alone.metrics[0]["grad_norm"] > 0
    for name in ("none", "fsdp"):
        assert_same_result(Run(name), alone)
