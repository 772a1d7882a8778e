import asyncio
import functools
import math
from pathlib import Path

import numpy as np
import pytest
from trl.rewards import get_soft_overlong_punishment, think_format_reward

from groupwise import UsageError
from groupwise.rewards.protocol import Context
from tests.helpers.scoring import ROW, score, totals

CHAT = {"prompt": [{"role": "user", "content": "2 + 2?"}]}


@pytest.mark.parametrize(
    ("text", "exact", "reasoning", "tags"),
    [
        ("<think>\none\ntwo\nthree\n</think>\n<answer>4</answer>\n", 1, 1, 1),
        ("<think>a</think><answer>4</answer><answer>4</answer>", 0, 1, 0.5),
        ("<think> </think><answer>4</answer>", 0, 0, 1),
        ("Well. <think>a</think><answer>4</answer>", 0, 0, 1),
        ("<think>a</think><answer>4</answer> bye", 0, 1, 1),
        ("<answer>4</answer><think>a</think>", 0, 0, 1),
        ("<think>a</think>", 0, 0, 0.5),
    ],
)
def test_format_rewards(text, exact, reasoning, tags):
    (result,) = score("format,reasoning_format,tag_count", text)
    assert list(result.rewards.values()) == [exact, reasoning, tags]


def test_the_prompt_earns_nothing():
    row = ROW | {"system": "Write <think>...</think><answer>4</answer>"}
    assert totals("accuracy,format,tag_count", "", row=row, prefill="<think>") == [0]


def test_weights_and_rewards_that_abstain():
    def picky(completions):
        return [10, None, math.nan]

    assert totals(["accuracy", picky], "4", "4", "5", reward_weights=[2, -0.1]) == [1, 2, 0]
    assert totals(["accuracy", picky], "4", "4", "5", row={"prompt": "Hi"}) == [10, None, None]


def test_trls_own_rewards_work_unchanged():
    texts = "<think>a</think>4", "4"
    assert totals([think_format_reward], *texts, row=CHAT) == [1, 0]
    assert totals([get_soft_overlong_punishment(20, 6)], *texts) == [-0.5, 0]


def test_a_function_gets_trls_keywords():
    seen = {}

    def spy(**keywords):
        seen.update(keywords)
        keywords["log_metric"]("calls", 1)
        keywords["log_extra"]("note", ["x", "y"])
        return np.array([1, 2])

    context = Context(step=3, steps=9)
    results = score([spy], "ab", "c", context=context)
    assert (seen["prompts"], seen["completions"]) == (["2 + 2?"] * 2, ["ab", "c"])
    assert (seen["answer"], seen["level"]) == ([ROW["answer"]] * 2, [3, 3])
    assert seen["completion_ids"] == [[0, 1], [0]]
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (3, 9)
    assert context.metrics == {"calls": [1]}
    assert [(r.reward, r.extra) for r in results] == [(1, {"note": "x"}), (2, {"note": "y"})]


def test_a_function_cannot_edit_the_data():
    def vandal(prompts, completions):
        prompts[0].append(completions[0][0])
        return [len(prompts[0])]

    assert totals([vandal, vandal], "4", row=CHAT) == [4]


def test_async_functions_work_inside_a_running_loop():
    async def slow(completions, scale, **_):
        await asyncio.sleep(0)
        return [scale * len(text) for text in completions]

    async def notebook():
        return score([functools.partial(slow, scale=2)], "abc")[0].rewards

    assert asyncio.run(notebook()) == {"slow": 6}


def test_a_function_in_a_file_can_import_its_neighbour():
    Path("neighbouring_module.py").write_text("BONUS = 7")
    Path("mine.py").write_text(
        "from neighbouring_module import BONUS\ndef bonus(completions): return [BONUS]"
    )
    assert score("mine.py:bonus", "x")[0].rewards == {"bonus": 7}
    with pytest.raises(UsageError, match=r"no function 'bonsu'. Did you mean 'bonus'"):
        score("mine.py:bonsu", "x")


def test_a_function_in_a_package_can_import_the_rest_of_it():
    Path("project/users_app/inner").mkdir(parents=True)
    Path("project/users_app/__init__.py").touch()
    Path("project/users_app/sizes.py").write_text("SMALL, LARGE = 1, 20")
    Path("project/users_app/inner/__init__.py").touch()
    Path("project/users_app/inner/mine.py").write_text(
        "from ..sizes import SMALL\nfrom users_app.sizes import LARGE\n"
        "def bonus(completions): return [SMALL + LARGE]"
    )
    assert score("project/users_app/inner/mine.py:bonus", "x")[0].rewards == {"bonus": 21}


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions: [1], "<lambda> returned 1 values for 8 completions"),
        (lambda completions: 1.0, "must be a list"),
        (lambda completions: [math.inf] * 8, "infinite"),
        (lambda completions, topic: [], "takes 'topic', which is not a column"),
        (lambda completions: 1 / 0, r"ZeroDivisionError.*test_rewards.py, line \d+"),
        ("acuracy", "Did you mean 'accuracy'"),
        ("missing.py:f", "no Python file"),
    ],
)
def test_a_bad_reward_is_named(reward, message):
    with pytest.raises(UsageError, match=message):
        score([reward], *"abcdefgh")
