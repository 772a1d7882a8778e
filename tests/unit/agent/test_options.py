"""The `agent` option, among the others and in a saved recipe."""

from pathlib import Path

import pytest

from groupwise import Config, UsageError
from groupwise.config.recipe import as_recipe
from groupwise.runs import trust
from groupwise.runs.identity import agent_digest
from groupwise.runs.paths import with_absolute_paths


@pytest.mark.parametrize(
    "option",
    [
        {"tools": "calculator"},
        {"environment": "directory"},
        {"mcp_server": "server"},
        {"max_tool_output": 10},
        {"response_format": "yes,no"},
        {"system_prompt": "Be brief."},
        {"prompt_template": "Q: {prompt}"},
        {"overlap_sampling": True, "sampler_urls": "http://localhost:8000"},
    ],
)
def test_an_option_that_an_agent_would_leave_idle_is_refused(option):
    with pytest.raises(UsageError, match=f"{next(iter(option))} needs a run without"):
        Config(agent="my.py:run", **option)


def test_episodes_weigh_the_same_unless_the_user_chooses_otherwise():
    assert Config(agent="my.py:run").loss_normalization == "sequence"
    assert Config().replace(seed=1).replace(agent="my.py:run").loss_normalization == "sequence"
    assert Config(agent="my.py:run", algorithm="dr_grpo").loss_normalization == "constant"
    chosen = Config(loss_normalization="token").replace(agent="my.py:run")
    assert chosen.loss_normalization == "token"


def test_a_function_is_anchored_and_a_command_is_saved_without_its_secret():
    Path("my.py").write_text("")
    function = with_absolute_paths(Config(agent="my.py:run"))
    assert as_recipe(function)["agent"] == f"{Path.cwd()}/my.py:run"

    command = with_absolute_paths(Config(agent="python my.py --at a:1,b --api-key sk-Zx81Qw7Lm3"))
    saved = "python my.py --at a:1,b --api-key ${GROUPWISE_AGENT_SECRET}"
    assert as_recipe(command)["agent"] == saved
    assert trust.all_references(command) == [("agent", saved)]
    before = agent_digest(command)
    Path("my.py").write_text("edited = True")
    assert agent_digest(command) != before
