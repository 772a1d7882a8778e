"""Splitting a host's devices, and stopping what was started on them. A mock stands in for vLLM."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from groupwise import Config, Run, Trainer, UsageError
from groupwise.distributed.launching import programs, split_for
from groupwise.distributed.launching.split import Split, divide
from tests.helpers import mock_vllm, tiny
from tests.helpers.task import ROWS

HALVES = {"trainer_devices_fraction": 0.5, "sampler_devices_fraction": 0.5}
two_cores = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores on Linux"
)


@pytest.fixture
def gpus(monkeypatch):
    def have(count, visible=None):
        monkeypatch.setattr("groupwise.distributed.launching.split.count_gpus", lambda: count)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return have


def shares(trainer, sampler, **options):
    return Config(trainer_devices_fraction=trainer, sampler_devices_fraction=sampler, **options)


@pytest.mark.parametrize(
    ("count", "visible", "fractions", "trainer", "sampler"),
    [
        (8, None, (0.75, 0.25), "012345", "67"),
        (5, None, (0.5, 0.5), "01", "34"),
        (3, "7, 2,5", (0.7, 0.4), "72", "5"),
        (2, None, (1, 1), "01", ""),
    ],
)
def test_the_trainer_takes_the_first_share_and_the_sampler_the_last(
    gpus, count, visible, fractions, trainer, sampler
):
    gpus(count, visible)
    assert split_for(shares(*fractions)) == Split("GPU", tuple(trainer), tuple(sampler))


def test_a_share_is_not_lost_to_rounding():
    assert len(divide("core", tuple(map(str, range(100))), 0.29, 0.5).trainer) == 29


@pytest.mark.parametrize("count", [0, 1])
def test_sharing_one_device_is_an_ordinary_run(gpus, count):
    gpus(count)
    assert split_for(shares(1, 1)) is None


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (1, {}, "Of this host's 1 GPU, .* takes 0 .* Give each at least one"),
        (4, {"trainer_devices_fraction": 0.75}, "takes 3 and .* takes 2, so they overlap"),
        (4, {"sampler_devices_fraction": 1}, "so they overlap"),
        (4, {"trainer_devices_fraction": None}, "go together"),
        (4, {"sampler_urls": "http://127.0.0.1:1"}, "so does sampler_urls"),
        (4, {"tuning": "dora", "data": "a", "eval_data": None}, "cannot run a DoRA adapter"),
        (4, {}, "cannot be handed data as a Python object"),
        (4, {"data": "a", "eval_data": None, "rewards": [lambda **_: 0]}, "handed rewards"),
        (4, {"data": "a", "eval_data": None, "vllm_command": "absent serve"}, "Install vLLM"),
    ],
)
def test_an_impossible_split_is_refused_before_anything_starts(
    train, gpus, count, options, message
):
    gpus(count)
    with pytest.raises(UsageError, match=message):
        train(**HALVES | options)
    assert not list(Path().iterdir())


def test_fractions_are_refused_under_torchrun_and_in_a_loop_of_ones_own(train, monkeypatch):
    with pytest.raises(UsageError, match="give sampler_urls instead"):
        Trainer(tiny.config(**HALVES))
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(UsageError, match="torchrun has already"):
        train(**HALVES)


@pytest.mark.parametrize(
    ("kind", "options", "flags", "is_refused"),
    [
        ("GPU", {"dtype": "float32"}, "", True),
        ("GPU", {}, "--dtype=float", True),
        ("GPU", {"dtype": "float32"}, "--dtype float16", False),
        ("GPU", {"dtype": "float32", "tuning": "full"}, "", False),
        ("core", {"dtype": "float32"}, "", False),
    ],
)
def test_lora_in_float32_is_refused_on_a_gpu_server(kind, options, flags, is_refused):
    config = Config(model="M", vllm_command=f"env vllm serve {flags}", **HALVES, **options)
    split = Split(kind, ("0",), ("1",))
    if is_refused:
        with pytest.raises(UsageError, match="LoRA kernels cannot run in float32"):
            programs.servers(config, split)
    else:
        assert len(programs.servers(config, split)) == 1


def test_each_gpu_gets_a_server_unless_the_model_is_sharded():
    split = Split("GPU", ("0", "1"), ("2", "3"))
    config = Config(model="M", vllm_command="env vllm serve --max_model_len=9", **HALVES)

    def planned(**options):
        found = programs.servers(config.replace(**options), split).values()
        return {each.environment["CUDA_VISIBLE_DEVICES"]: " ".join(each.words) for each in found}

    apart, sharded = planned(lora_rank=20), planned(sharding="fsdp", tuning="full", temperature=0.5)
    assert (list(apart), list(sharded)) == (["2", "3"], ["2,3"])
    assert apart["2"].startswith("env vllm serve M --max_model_len=9 ")
    assert "--max-model-len" not in apart["2"]
    assert (
        "--enable-lora --max-lora-rank 32 --tensor-parallel-size 1 --host 127.0.0.1" in apart["2"]
    )
    assert "--logprobs-mode processed_logprobs --tensor-parallel-size 2" in sharded["2,3"]
    ranks = programs.trainer("train", Path("recipe.yaml"), split)
    assert "torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1" in " ".join(
        ranks.words
    )
    assert ranks.environment["CUDA_VISIBLE_DEVICES"] == "0,1"


@pytest.fixture
def flags(uniform_folder, jsonl):
    options = {
        "model": uniform_folder,
        "data": jsonl("rows.jsonl", ROWS),
        "output": "run",
        "prompts_per_step": 1,
        "max_completion_length": 4,
        "cpu_kernels": False,
        "vllm_command": shlex.join([sys.executable, mock_vllm.__file__]),
    }
    return [f"{name}={value}" for name, value in (options | HALVES).items()]


@two_cores
@pytest.mark.slow
def test_a_server_that_dies_at_start_has_its_log_shown(cli, flags):
    script = r"print('KeyError: the cause'); print('noise\n' * 20); exit('the \x1b[2J end')"
    dying = shlex.join([sys.executable, "-uc", script])
    status, _, error = cli("train", *flags[:-3], *flags[-2:], "--vllm-command", dying)
    assert status == 2
    assert "vLLM ended with status 1" in error
    assert "| KeyError: the cause" in error
    assert r"| the \x1b[2J end" in error
    assert not Path("run").exists()


@two_cores
@pytest.mark.slow
def test_the_trainers_mistake_is_the_launchers(cli, flags):
    before = psutil.Process().children(recursive=True)
    status, _, error = cli("train", *flags, "lora_targets=absent")
    assert (status, error.count("Error:")) == (2, 1)
    assert "absent" in error
    assert psutil.Process().children(recursive=True) == before


@two_cores
@pytest.mark.slow
def test_check_runs_on_the_split_too(flags):
    done = subprocess.run(_command("check", *flags), capture_output=True, text=True, check=True)
    assert "sampled by vLLM" in done.stdout
    assert " are flat" in done.stdout


@two_cores
@pytest.mark.slow
@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGKILL", "scheduler", "server"])
def test_however_it_ends_there_is_a_checkpoint_and_no_process(flags, ending):
    with psutil.Popen(
        _command("train", *flags, "steps=100000", "save_every=0"),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            _wait_for(lambda: Path("run/config.yaml").exists() and Run("run").metrics)
            family = launcher.children(recursive=True)
            server, trainer = sorted(
                (guard.children()[0] for guard in launcher.children()),
                key=psutil.Process.create_time,
            )
            assert max(trainer.cpu_affinity()) < min(server.cpu_affinity())
            if ending == "server":
                server.kill()
            elif ending == "scheduler":
                for process in (launcher, *family):
                    with suppress(psutil.NoSuchProcess):
                        process.terminate()
            else:
                launcher.send_signal(signal.Signals[ending])
            error = launcher.communicate(timeout=60)[1]
        finally:
            if launcher.poll() is None:
                launcher.kill()
    _wait_for(lambda: not any(map(_is_alive, family)))
    assert launcher.returncode == (-signal.SIGKILL if ending == "SIGKILL" else 1)
    assert "Traceback" not in error
    assert ("vLLM ended with status 137" in error) == (ending == "server")
    assert len(list(Path("run/checkpoints").glob("step-*"))) == 1
    assert not list(Path("run").glob(".published*"))


def _command(*words):
    return [sys.executable, "-m", "groupwise", *words]


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)
