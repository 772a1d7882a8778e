"""Users' own agents, through whole runs. None of those in tests/data/agents knows of Groupwise."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

import groupwise
from groupwise import Config, Trainer, UsageError
from groupwise.algorithm.branches import completion_logprobs
from groupwise.algorithm.samples import build_samples
from groupwise.backends.common.local_samplers import PagedSampler
from groupwise.backends.sampler import Sampler
from groupwise.runs.folder import read_log
from tests import ROOT
from tests.helpers import tiny
from tests.helpers.episodes import TEMPLATE, call, results, script
from tests.helpers.ranks import assert_same_result, finish, recipe, torchrun
from tests.helpers.reports import group_texts
from tests.helpers.task import HELD_OUT, assert_same_run, digits

AGENTS = ROOT / "tests" / "data" / "agents"
slow = pytest.mark.slow


def bare(name):
    return f"{AGENTS}/bare.py:{name}"


def command(file):
    return shlex.join([sys.executable, str(AGENTS / file)])


def our_processes():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def is_alive(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roomy")
    tiny.model(max_position_embeddings=4096, initializer_range=0.3).save_pretrained(folder)
    tiny.tokenizer(TEMPLATE).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(train, roomy):
    """One step on one group, with no evaluation."""

    def run(agent, **options):
        defaults = {"model": roomy, "steps": 1, "prompts_per_step": 1, "eval_data": None}
        lengths = {"max_completion_length": 200, "eval_max_completion_length": 200}
        return train(agent=agent, **defaults | lengths | options)

    return run


@pytest.fixture
def obey(run, monkeypatch):
    """Each of a group's episodes is told what to do. Returns the samples."""

    def obey(*orders, agent=None, **options):
        script(monkeypatch, lambda _, index: orders[index])
        options = {"group_size": len(orders), "rewards": ["accuracy"]} | options
        return list(read_log(run(agent or bare("obedient"), **options), "samples"))

    return obey


def adding(text, index):
    return f"It is {results(text)[-1]}" if results(text) else call("add", a=3, b=4 + index % 2)


@slow
@pytest.mark.parametrize(
    "agent",
    [
        f"{AGENTS}/plain_sdk.py:run",
        f"{AGENTS}/agents_sdk.py:run",
        f"{AGENTS}/on_pydantic_ai.py:run",
        f"{AGENTS}/anthropic_sdk.py:run",
        command("plain_sdk.py"),
    ],
    ids=["openai", "openai-agents", "pydantic-ai", "anthropic", "command"],
)
def test_an_agent_trains_with_no_edit(agent, run, monkeypatch):
    script(monkeypatch, adding)
    trained = run(agent, group_size=2, rewards=["accuracy"])

    right, wrong = read_log(trained, "samples")
    assert (right["completion"], wrong["completion"]) == ("It is 7", "It is 8")
    assert right["advantage"] > 0 > wrong["advantage"]
    roles = [(message["role"], message["branch"]) for message in right["messages"]]
    assert roles == [(role, 0) for role in ("system", "user", "assistant", "tool", "assistant")]
    assert right["tokens"] == len(call("add", a=3, b=4)) + len("It is 7") + 2
    assert trained.metrics[0]["grad_norm"] > 0
    assert trained.metrics[0]["episodes"]["calls"] == {"add": 1}


@pytest.mark.slow
def test_only_sampled_ids_are_learned_through_a_retry_a_sub_agent_and_a_summary(roomy, monkeypatch):
    requests, submit = [], Sampler.submit
    monkeypatch.setattr(Sampler, "submit", lambda *a: requests.append(submit(*a)) or requests[-1])
    options = {"group_size": 3, "max_completion_length": 200, "temperature": 0.9}
    trainer = Trainer(Config(model=roomy, agent=bare("branching"), rewards=[digits], **options))
    requests.clear()  # The start-up probe's.
    (group,) = trainer.generate(["Say ab"])
    (learned,) = completion_logprobs(trainer._parts.backend.model.logprobs, [group])
    plain, extended = AutoModelForCausalLM.from_pretrained(roomy), []

    for index, (completion, logprobs) in enumerate(zip(group.completions, learned, strict=True)):
        first, second, retry, helper, third, summary = (
            request for request in requests if request.params.index == index
        )
        by_branch = [first, second, retry, third, helper, summary]
        mask = completion.loss_mask
        assert list(compress(completion.ids, mask)) == list(chain(*(r.ids for r in by_branch)))
        assert len(completion.branches) == 4
        assert completion.transcript.turns == 6
        assert retry.input == second.input
        assert retry.ids != second.ids
        for earlier, later in [(first, second), (retry, third)]:
            assert later.input.ids[: len(earlier.context)] == earlier.context.ids
            extended.append(earlier.ids)

        sampled = list(chain(*(request.logprobs for request in by_branch)))
        assert list(compress(logprobs, mask)) == pytest.approx(sampled, abs=1e-4)
        with torch.no_grad():
            logits = plain(torch.tensor([third.context.ids])).logits[0, len(third.input) - 1 : -1]
        expected = (logits / 0.9).log_softmax(-1)[range(len(third.ids)), third.ids]
        assert third.logprobs == pytest.approx(expected.tolist(), abs=1e-4)

    # The test has teeth only if rendering some reply again would have changed its ids.
    tokenizer = tiny.tokenizer(TEMPLATE)
    texts = tokenizer.batch_decode(extended, skip_special_tokens=True)
    again = tokenizer(texts, add_special_tokens=False)["input_ids"]
    assert any(new != old[: len(new)] for new, old in zip(again, extended, strict=True))

    # An episode of one call weighs as much as one of six, and every branch has its advantage.
    short = replace(completion, branches=(), ids=(5,), loss_mask=(True,), logprobs=(0.0,))
    mixed = {0: replace(group, completions=(completion, short))}
    groups, _ = build_samples(mixed, [[1.0, -1.0]], {}, trainer.config, 200)
    samples = [sample for group in groups for sample in group.samples]
    for advantage, branches in [(1.0, 4), (-1.0, 1)]:
        own = [sample for sample in samples if set(sample.advantages) == {advantage}]
        assert len(own) == branches
        assert sum(sum(sample.policy_weights) for sample in own) == pytest.approx(0.5)
    assert trainer.update([group], [[0, 1, 2]])["grad_norm"] > 0


@slow
def test_an_agents_own_response_format_masks_the_learner_too():
    tokenizer = tiny.byte_tokenizer(TEMPLATE)
    model = tiny.model(max_position_embeddings=4096, vocab_size=tiny.BYTE_VOCABULARY)
    options = {"group_size": 3, "max_completion_length": 200, "rewards": [digits]}
    trainer = Trainer(Config(model=model, tokenizer=tokenizer, agent=bare("formatted"), **options))
    (group,) = trainer.generate(["Count"])
    (learned,) = completion_logprobs(trainer._parts.backend.model.logprobs, [group])
    for completion, logprobs in zip(group.completions, learned, strict=True):
        assert set(completion.agent.result) <= {1, 22, 333}
        assert (completion.transcript.turns, len(completion.branches)) == (4, 3)
        trained = list(compress(completion.ids, completion.loss_mask))
        assert '"n"' not in tokenizer.decode(trained)  # It was forced.
        ours, sampled = (compress(v, completion.loss_mask) for v in (logprobs, completion.logprobs))
        assert list(ours) == pytest.approx(list(sampled), abs=1e-4)
    assert trainer.update([group], [[0, 1, 2]])["grad_norm"] > 0


@slow
def test_the_model_does_not_read_a_stop_string_that_the_agent_never_saw(run, monkeypatch):
    inputs = []
    script(monkeypatch, lambda text, _: inputs.append(text) or "Look. Seen: 9")
    run(bare("stopping"), group_size=2, data=[{"prompt": "Go", "answer": 7}])
    assert inputs[-1] == "u:Go</s>\na:Look. </s>\nu:Seen: 7</s>\na:"


@slow
@pytest.mark.parametrize("name", ["leaves_a_thread", "leaves_a_task"])
def test_work_that_an_episode_leaves_behind_is_no_part_of_the_next(name, run):
    samples = read_log(run(bare(name), group_size=2, agent_processes=1), "samples")
    assert [sample["turns"] for sample in samples] == [1, 1]


@slow
def test_a_call_that_the_server_cannot_read_is_the_programs_failure(run, caplog):
    samples = read_log(run(bare("invalid"), group_size=2), "samples")
    assert [sample["ending"] for sample in samples] == ["failure"] * 2
    assert caplog.text.count("A call of the agent's was refused: ") == 1


@slow
def test_a_calls_reasoning_effort_reaches_every_turn(run, monkeypatch):
    inputs = []
    script(monkeypatch, lambda text, _: inputs.append(text) or "7")
    template = TEMPLATE + "{% if add_generation_prompt and enable_thinking is false %}!{% endif %}"
    rows = [{"prompt": "Go", "answer": 7}]
    run(bare("unthinking"), group_size=2, data=rows, chat_template=template)
    assert inputs[-1] == "u:Go</s>\na:!7</s>\nu:More</s>\na:!"


@slow
def test_no_agent_outlives_a_trainer_that_is_killed():
    opening = (
        "import time, groupwise; from groupwise.agent.pool import Agent;"
        f"agent = Agent(groupwise.Config(agent={bare('ask')!r})); agent.start_workers(3);"
        "print(flush=True); time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", opening], stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        family = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
    assert len(family) == 4
    deadline = time.monotonic() + 20
    while any(is_alive(process.pid) for process in family):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@slow
def test_two_ranks_train_an_agent_as_one_does(roomy, jsonl):
    options = {"model": roomy, "agent": bare("branching"), "agent_processes": 4, "steps": 2}
    options |= {"data": jsonl("rows.jsonl", HELD_OUT[:4]), "holdout": 0, "learning_rate": 1e-3}
    options |= {"rewards": [f"{ROOT}/tests/helpers/task.py:digits"], "device": "cpu"}
    options |= {"prompts_per_step": 2, "group_size": 2, "max_completion_length": 200}
    status, log = finish([*torchrun(), "-m", "groupwise", "train", recipe("two", **options)])
    assert status == 0, log
    alone = groupwise.train(recipe("one", **options))
    assert_same_result(groupwise.Run("two"), alone, evaluations=False)


def test_a_reply_that_never_reached_the_agent_is_no_part_of_the_episode(run, monkeypatch):
    def step(self, arrivals, progress):
        for request in arrivals:
            if "Slowly" in tiny.tokenizer().decode(request.input.ids):
                request.append(9, -1.0)  # It is never finished.
            else:
                request.append(tiny.EOS, -1.0)

    monkeypatch.setattr(PagedSampler, "_step", step)
    for sample in read_log(run(bare("impatient"), group_size=2), "samples"):
        assert (sample["turns"], sample["tokens"], sample["ending"]) == (1, 1, "answer")
        assert "Slowly" not in str(sample["messages"])


@pytest.mark.parametrize(
    "agent", [None, pytest.param(command("bare.py"), marks=slow)], ids=["function", "command"]
)
def test_whose_failure_it_is(agent, obey):
    before = our_processes()
    samples = obey("7", "8", "raise", "flood", "loop", "crash", "leak", agent=agent, max_turns=2)

    outcomes = [(sample["ending"], sample["reward"]) for sample in samples]
    assert outcomes == [
        *[("answer", 1), ("answer", 0), ("error", 0), ("error", 0)],
        *[("max_turns", 0), ("failure", None), ("answer", 0)],
    ]
    assert "JSONDecodeError" in samples[2]["error"]
    assert "over 1,048,576 bytes" in samples[3]["error"]
    assert "Raise max_turns" in samples[4]["error"]
    assert "signal 9" in samples[5]["failure"]
    assert samples[2]["advantage"] < 0 == samples[5]["advantage"]
    in_its_session, detached = map(int, Path("leaked").read_text().split())
    assert not is_alive(in_its_session)
    if agent:  # Once a command has exited, nothing leads to a daemon that it started.
        os.kill(detached, signal.SIGKILL)
    else:
        assert not is_alive(detached)
    assert our_processes() <= before | {child.pid for child in checkers()}


def checkers():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if "groupwise.agent" not in " ".join(child.cmdline())]


@slow
def test_an_agent_that_hangs_or_loses_a_connection_is_left_out(obey):
    samples = obey("7", "8", "hang", "disconnect", tool_timeout=1)
    assert [sample["reward"] for sample in samples] == [1, 0, None, None]
    assert "tool_timeout, 1 seconds" in samples[2]["failure"]
    assert "ConnectionResetError" in samples[3]["failure"]


@slow
def test_an_agent_that_raises_scores_lowest_even_when_rewards_are_costs(obey):
    def cost(result):
        return [-len(text) for text in result]

    samples = obey("7", "777", "raise", rewards=[cost])
    assert [sample["reward"] for sample in samples] == [-1, -3, -3]


@slow
def test_the_runs_budget_covers_all_calls_but_the_agents_own_limit_cuts_nothing_off(
    run, monkeypatch
):
    script(monkeypatch, lambda *_: "1234567890")
    whole, _ = read_log(run(bare("twice"), group_size=2), "samples")
    assert (whole["completion"], whole["finish_reason"], whole["turns"]) == ("123", "stop", 2)
    # Three tokens, eleven for "</s>\nu:More</s>\na:", and so two are left.
    cut = run(bare("twice"), group_size=2, max_completion_length=3 + 12 + 2, output="cut")
    sample = next(read_log(cut, "samples"))
    assert (sample["completion"], sample["ending"]) == ("12", "length")


@slow
@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (bare("silent"), "without a call to Groupwise's model.*no base_url or api_key"),
        (bare("broken"), r"no call that it could take.*AttributeError.*bare.py, line \d+"),
        (bare("by_columns"), "takes 'city', which is not a column"),
        (bare("nothing"), "has no function 'nothing'"),
        ("agent.py", "there is no program 'agent.py'"),
        ("false", "no call that it could take. The agent ended with exit status 1"),
    ],
)
def test_a_program_that_cannot_play_stops_the_run_before_it_begins(agent, message, run):
    with pytest.raises(UsageError, match=message):
        run(agent)
    assert not Path("run").exists()


@slow
def test_an_error_before_any_call_loses_only_its_episode(run):
    rows = [{"prompt": prompt, "answer": 7} for prompt in ("Odd", "Even")]
    samples = read_log(run(bare("picky"), data=rows, prompts_per_step=2, group_size=2), "samples")
    endings = {(sample["prompt"], sample["ending"]) for sample in samples}
    assert endings == {("Odd", "failure"), ("Even", "answer")}


@slow
def test_the_agent_has_a_key_of_its_own_and_none_of_the_users(run, monkeypatch):
    withheld = ("OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_BASE_URL", "GEMINI_API_KEY")
    for name in (*withheld, "GROUPWISE_API_KEY", "LANGSMITH_API_KEY"):
        monkeypatch.setenv(name, "sk-users-own-0123456789")
    monkeypatch.setenv("SEARCH_API_KEY", "for-a-tool")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    seen = []
    run(bare("environment"), rewards=[lambda result: seen.extend(result) or [0] * len(result)])

    assert "users-own" not in str(seen)
    assert len({variables["OPENAI_API_KEY"] for variables in seen}) == 4
    assert seen[0]["SEARCH_API_KEY"] == "for-a-tool"
    assert not seen[0]["has_torch"]
    assert seen[0]["OPENAI_AGENTS_DISABLE_TRACING"] == "1"


@slow
def test_a_row_needs_no_prompt_and_rewards_get_the_result_and_the_calls(run):
    seen = {}

    def reward(result, messages, completions):
        seen.update(result=result, messages=messages, completions=completions)
        return [0, 1]

    run(bare("by_columns"), data=[{"city": "Oslo"}], rewards=[reward], group_size=2)
    first, second = seen["result"]
    assert (first["city"], first["unit"], first["seed"]) == ("Oslo", "C", second["seed"])
    assert json.loads(seen["completions"][0]) == first
    assert [message["content"] for message in seen["messages"][0]] == ["Oslo", first["said"]]


@slow
def test_a_function_that_no_file_defines_trains_or_is_refused_with_the_remedy(run, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-users-own-0123456789")
    source = (AGENTS / "bare.py").read_text().replace("{KEY}", "{os.environ['OPENAI_API_KEY']}")
    notebook = {"__name__": "a notebook"}
    exec(source, notebook)
    assert next(read_log(run(notebook["ask"]), "samples"))["ending"] == "answer"

    exec((AGENTS / "bare.py").read_text(), notebook)
    with pytest.raises(UsageError, match="already read your own OPENAI_API_KEY"):
        run(notebook["ask"], output="other")
    exec((AGENTS / "plain_sdk.py").read_text(), notebook)
    with pytest.raises(UsageError, match="Make the client inside the function"):
        run(notebook["run"], output="other")


@slow
def test_a_run_that_ctrl_c_stops_resumes_as_if_unbroken(run, monkeypatch):
    options = {"steps": 3, "eval_data": HELD_OUT[:4], "prompts_per_step": 2, "agent_processes": 4}
    whole = run(bare("branching"), output="whole", **options)
    submit = Sampler.submit

    def interrupt(self, input, params):
        if params.policy_version == 2 and params.is_later_turn:
            os.kill(os.getpid(), signal.SIGINT)
        return submit(self, input, params)

    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "submit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run(bare("branching"), **options)
    assert len(checkers()) == len(our_processes())
    assert_same_run(run(bare("branching"), resume=True, **options), whole)


@slow
def test_a_resume_with_an_edited_agent_gives_no_verdict(run):
    options = {"eval_data": HELD_OUT[:2], "group_size": 2, "resume": True}
    shutil.copy(AGENTS / "bare.py", "mine.py")
    assert run("mine.py:ask", **options).summary["change"]
    Path("mine.py").write_text(Path("mine.py").read_text().replace("max_tokens=4", "max_tokens=5"))
    assert "is not known" in run("mine.py:ask", steps=2, **options).summary["verdict"]


@slow
def test_a_run_is_checked_reported_and_evaluated_and_a_copy_needs_consent(
    roomy, cli, jsonl, monkeypatch, caplog
):
    script(monkeypatch, lambda *_: "<b>7")
    rows = jsonl("rows.jsonl", HELD_OUT[:2])
    flags = ["--model", roomy, "--agent", bare("branching"), "--agent-processes", 2, "steps=1"]
    flags += ["--data", jsonl("train.jsonl", HELD_OUT[2:]), "--eval-data", rows]
    flags += ["group_size=2", "prompts_per_step=1"]
    checked = cli("check", *flags)
    assert "The agent's first call" in checked.out
    assert "branch 4 of 4" in checked.out

    assert cli("train", *flags, "--output", "run").status == 0
    assert groupwise.Run("run").summary["verdict"]
    assert cli("report", "run").status == 0
    for shown in (group_texts(), cli("samples", "run").out.replace("  | ", "")):
        assert "--- branch 3 of 4 ---\nsystem: Help.\nuser: <b>7\n" in shown
        assert "assistant (repeated): " in shown
    assert "<b>7" not in Path("run/report.html").read_text()

    assert cli("eval", "--model", "run", "--output", "scored").status == 0
    assert json.loads(Path("scored/attempts.jsonl").read_text().splitlines()[0])["turns"] == 6
    shutil.copytree("run", "copy")
    assert f"agent: run {bare('branching')}" in cli("eval", "--model", "copy").err
    assert cli("eval", "--model", "copy", "--trust").status == 0
    assert json.loads(cli("generate", "--model", "run", "Say 1").out) == ["<b>7"] * 6


@slow
def test_a_warm_up_on_an_agents_right_attempts_reads_as_its_calls_do(
    run, roomy, monkeypatch, caplog
):
    agent, inputs = f"{AGENTS}/plain_sdk.py:run", []
    script(monkeypatch, lambda text, index: inputs.append(text) or adding(text, index))
    groupwise.evaluate(roomy, HELD_OUT[:1], agent=agent, output="shown")
    asked, learned = inputs[-1], []
    update = "groupwise.training.engine.Engine.update"
    original = groupwise.training.engine.Engine.update
    monkeypatch.setattr(update, lambda s, b, *a: learned.append(b) or original(s, b, *a))

    run(agent, sft_data="shown", sft_steps=1, sft_batch_size=1, group_size=2)
    (target,) = learned[0].targets
    assert tiny.tokenizer().decode(target.tokens) == f"{asked}It is 7</s>"
    assert "other tools" not in caplog.text
    assert caplog.text.count("The agent asks for temperature=0") == 1

    unlike = [{"prompt": "Hi", "completion": "Hello"}]
    run(agent, sft_data=unlike, steps=0, output="unlike")
    assert "another system message or other tools" in caplog.text
    with pytest.raises(UsageError, match="needs conversations"):
        run(agent, sft_steps=1, output="answers")
