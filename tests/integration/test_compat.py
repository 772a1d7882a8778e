"""Other tools' command lines and recipes, as docs/migrating.md gives them, on tiny models."""

import json
import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from groupwise import Config, Run
from groupwise.cli import train as commands
from groupwise.runs.folder import read_log
from tests.helpers import migrating, tiny
from tests.helpers.maths import PROGRAM, ROW
from tests.helpers.rows import worked

BACKENDS = ["pytorch", "mlx"]
SHORT = ["max_completion_length=6", "eval_max_completion_length=6"]
MLX_LINE = migrating.command("train --model M")
VARIETY = ["--reward-functions-file", "my_rewards.py", "--reward-functions", "variety"]
ONE_STEP = ["--config", "lora.yaml", "--iters", 1, "--batch-size", 1, "--adapter-path", "OUT"]
ONE_STEP += ["--learning-rate", 1e-2, *VARIETY, *SHORT]


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    tiny.model(num_hidden_layers=9, initializer_range=0.3).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _the_pages_files(deep_model, jsonl, _work_in_a_scratch_folder):
    Path("M").symlink_to(deep_model)
    for split, count in (("train", 4), ("valid", 2), ("test", 5)):
        rows = [{"prompt": f"{split} {n}", "answer": 7, "type": "sum"} for n in range(count)]
        jsonl(f"DIR/{split}.jsonl", rows)
    for name in ("lora.yaml", "my_rewards.py", "rl.yml"):
        migrating.write(name)


@pytest.fixture
def read():
    """The config that a command comes to, and the notes on it."""

    def run(*argv):
        plan = commands._read_plan("train", [str(word) for word in argv])
        return plan.config, "\n".join(plan.notes)

    return run


def succeed(outcome):
    assert outcome.status == 0, outcome.err
    return outcome.out


def assert_has(config, **expected):
    assert {name: getattr(config, name) for name in expected} == expected


def assert_loads_in_mlx_lm(run):
    """With the logits that stock PEFT gives, which are not the base model's."""
    mlx_lm, mx = pytest.importorskip("mlx_lm"), pytest.importorskip("mlx.core")
    ids, base = [list(tiny.ids_of("Say 7"))], tiny.AutoModelForCausalLM.from_pretrained("M")
    before = base(torch.tensor(ids)).logits
    after = PeftModel.from_pretrained(base, run.adapter)(torch.tensor(ids)).logits
    theirs = torch.tensor(mlx_lm.load("M", adapter_path=str(run.path))[0](mx.array(ids)).tolist())
    assert (after - before).abs().max() > 0.1
    torch.testing.assert_close(theirs, after, atol=2e-3, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_the_mlx_lm_line(cli, backend):
    out = succeed(cli(*MLX_LINE, "--iters", 2, *SHORT, "--backend", backend))
    run = Run("OUT")
    assert [len(step["rewards"]) for step in run.metrics] == [5, 5]
    assert (run.summary["after"]["n"], len(list(read_log(run, "samples")))) == (1, 4)
    assert "--steps-per-report has no effect" in out
    assert re.search(r"Test .* on 1 problem;.*\n.*within 10%.*\n.*well formed", out)
    saved = json.loads(Path("OUT/adapter_config.json").read_text())
    assert (saved["num_layers"], saved["lora_parameters"]["scale"]) == (8, 20)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tuning", ["lora", pytest.param("dora", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_mlx_lm_loads_the_result_even_after_a_resume(cli, backend, tuning):
    succeed(cli("train", *ONE_STEP, "--train-type", tuning, "--backend", backend))
    succeed(cli("train", "OUT/config.yaml", "--resume", "steps=2"))
    assert_loads_in_mlx_lm(Run("OUT"))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_adapter_in_either_format_is_tested_alone_and_trained_further(cli, backend):
    flags = [*ONE_STEP, "--backend", backend, "--learning-rate", 0.1]
    succeed(cli("train", *flags))

    def score(*more):
        out = succeed(cli("train", *flags, "--test", "--test-batches", -1, *more))
        return out[out.index("Test ") :]

    Path("theirs").mkdir()
    for name in ("adapters.safetensors", "adapter_config.json"):
        Path("theirs", name).write_bytes(Path("OUT", name).read_bytes())
    Path("DIR/test.jsonl").write_text("".join(f'{{"prompt": "Q{n}"}}\n' for n in range(9)))
    ours, theirs, base = (score("train=false", "--adapter-path", p) for p in ("OUT", "theirs", ""))
    assert ours == theirs != base
    assert "on 9 problems" in ours

    further = ["--resume-adapter-file", "theirs/adapters.safetensors", "--adapter-path", "NEXT"]
    assert "num_layers have no effect" in succeed(cli("train", *flags, *further))
    assert Run("NEXT").summary["before"]["reward"] == Run("OUT").summary["after"]["reward"]


@pytest.mark.slow
def test_a_fully_tuned_model_loads_in_mlx_lm(cli):
    flags = ["--fine-tune-type", "full", "--iters", 1, "learning_rate=1e-2", *VARIETY, *SHORT]
    assert "give mlx-lm OUT/model" in succeed(cli(*MLX_LINE, *flags))
    first, last = (
        [block.mlp.up_proj.weight.tolist() for block in model.layers[::8]]
        for model, _ in map(pytest.importorskip("mlx_lm").load, ("M", "OUT/model"))
    )
    assert (first[0] == last[0], first[1] == last[1]) == (True, False)


def test_how_mlx_lms_flags_are_read(read):
    config, _ = read(*MLX_LINE[1:])
    assert_has(config, steps=100, prompts_per_step=1, group_size=2, eval_every=50, eval_size=1)
    assert_has(config, lora_layers=8, lora_rank=8, lora_alpha=160, gradient_checkpointing=True)
    assert_has(config, max_prompt_length=512, prompt_format="chat", epsilon=0.2, output="OUT")
    assert "<think>" in config.system_prompt

    config, notes = read(
        *("--train", "--num-layers", -1, "--val-batches", -1, "--iters", 10, "--epochs", 2),
        *("--gradient-accumulation-steps", 4, "--grpo-loss-type", "dr_grpo", "--wandb", "P"),
        *("--importance-sampling-level", "sequence", "--reference-model-path", "R"),
    )
    assert_has(config, lora_layers=None, eval_size=None, steps=3, eval_every=50, save_every=25)
    assert_has(config, groups_per_step=16, loss_normalization="constant", ratio_level="sequence")
    assert_has(config, prompt_format="raw", system_prompt=None, reference_model="R", epochs=None)
    assert_has(config, trackers=["wandb"], wandb_project="P")
    assert "--epochs has no effect beside --iters" in notes


def test_mlx_lms_yaml(read):
    config, _ = read(*migrating.command("train --config")[1:])
    assert_has(config, lora_rank=4, lora_alpha=40, lora_dropout=0.05, prompt_format="plain")
    assert_has(config, lora_targets=["q_proj", "v_proj"], lora_layers=4, steps=200)
    with Path("lora.yaml").open("a") as file:
        file.write("lr_schedule: null\nreward_weights: '[2, 1, 1, 1, 1]'\nlearning_rate: 1e-4")
    config, _ = read("-c", "lora.yaml", "--epochs", 2, "--num-layers", 1, "--lora-rank", 2)
    assert_has(config, epochs=2, lora_layers=1, lora_alpha=20, learning_rate=1e-4)
    assert config.reward_weights == [2, 1, 1, 1, 1]
    config, _ = read("-c", "lora.yaml", "--use-chat-template", "use_prompt=false")
    assert config.prompt_format == "chat"


def test_mlx_lms_reward_files(cli):
    names = succeed(cli(*migrating.command("train --list"))).split()
    assert (len(names), names[0], names[-1]) == (6, "r1_accuracy_reward_func", "variety")
    line = migrating.command("train --reward-functions-file")
    succeed(cli(*line, "--iters", 1, "--batch-size", 1, "--num-layers", 1, *SHORT))
    for sample in read_log(Run("OUT"), "samples"):
        assert sample["reward"] == len(set(sample["completion"])) / 200


@pytest.mark.slow
def test_the_maxtext_recipe(cli):
    line = [*migrating.command("train rl.yml"), "num_batches=2", "max_target_length=262", SHORT[1]]
    out = succeed(cli(*line))
    run = Run("runs/first")
    assert [step["reused"] for step in run.metrics] == [False, True, False, True]
    rates = [step["learning_rate"] / 3e-6 for step in run.metrics]
    assert rates == pytest.approx([0.5, 1, 0.75, 0.25])
    assert run.metrics[0]["reward"] == -3  # No tag and no answer.
    assert len(re.findall("in any attempt: .* right, .* within 10%, .* well formed", out)) == 2
    assert "debug has no effect" in out

    answers = [s for s in read_log(run, "eval_samples") if s["step"] == 0]
    assert len({sample["completion"] for sample in answers}) > len(answers) / 3 == 4
    assert all(sample["prompt"].startswith("test") for sample in answers)
    assert run.summary["after"].keys() >= {"partial_accuracy", "format_accuracy", "any_attempt"}
    succeed(cli("train", "runs/first/config.yaml", "--resume", "steps=5"))
    assert len(run.metrics) == 5


def test_a_runs_evaluations_sample_by_their_preset_alone(cli):
    """Training's own top-k of 1 would make every pass the same."""
    flags = ["model=M", "data=DIR", "top_k=1", "eval_preset=liberal", "eval_samples=4", *SHORT]
    succeed(cli("train", *flags, "steps=1", "prompts_per_step=1", "output=run"))
    answers = [s["completion"] for s in read_log(Run("run"), "eval_samples") if s["step"] == 0]
    assert len(set(answers[:4])) > 1


def test_how_maxtexts_keys_are_read(read):
    config, _ = read(*migrating.command("train rl.yml")[1:])
    assert_has(config, model="M", data="DIR", steps=400, warmup_steps=100, tuning="full")
    assert_has(config, group_size=4, prompts_per_step=2, updates_per_batch=2, beta=0.08)
    assert_has(config, ratio_level="sequence", loss_normalization="sequence", max_grad_norm=0.1)
    assert_has(config, max_prompt_length=256, max_completion_length=768, top_k=50, eval_size=4)
    assert_has(config, adam_beta2=0.99, weight_decay=0.1, keep_checkpoints=10, eval_every=10)
    assert "<reasoning>" in config.prompt_template

    config, notes = read(
        *("rl.yml", "tokenizer_path=T", "model=M", "rl.num_iterations=1", "num_batches=100"),
        *("train_fraction=0.29", "num_epoch=2", "reasoning_start_token=<work>", "--beta", 0),
        *("eval_sampling_strategy=greedy", "hf_access_token=hidden", "base_output_directory=B"),
    )
    assert_has(config, model="M", tokenizer="T", data="openai/gsm8k:main", steps=58, beta=0)
    assert_has(config, reasoning_tag="work", eval_samples=1, output="B")
    assert "</work>" in config.prompt_template
    assert "num_eval_passes has no effect" in notes
    assert "hf_access_token has no effect" in notes
    assert "hidden" not in notes


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (["--config", "lora.yaml"], "</answer>.\n  | \n  | User: train"),
        (["rl.yml", "tokenizer_path=M", "dataset_name=DIR", "num_test_batches=1"], "u:Solve the"),
    ],
)
def test_check_takes_the_dialects(cli, line, expected):
    assert expected in succeed(cli("check", *line, *SHORT, "prompts_per_step=1"))
    assert not {"adapters", "runs"} & {path.name for path in Path().iterdir()}


def test_how_the_suites_flags_are_read(read):
    config, notes = read(*migrating.command("train mix")[1:])
    assert "a step has 16: 2 prompts x 8" in notes
    assert "--epochs has no effect" in notes
    assert_has(config, steps=10000, lora_rank=32, lora_dropout=0.05, data="D", save_every=200)
    assert_has(config, trackers=["wandb"], max_prompt_length=1280, groups_per_step=2)
    assert_has(config, curriculum_steps=[1000, 2000, 3000], eval_every=100)
    config, _ = read(*migrating.command("train solution")[1:])
    assert config.component_weights == {"diversity": 0.3, "correct": 2, "clarity": 1, "steps": 1.5}


@pytest.mark.parametrize("recipe", [pytest.param("mix", marks=pytest.mark.slow), "solution"])
def test_the_suites_training_lines(cli, jsonl, model_folder, monkeypatch, recipe):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    cli("data", "prepare", jsonl("plain.jsonl", map(worked, range(5))), "--output", "D/train.jsonl")
    small = ["--model", model_folder, "--max_steps", 1, "component_weights=diversity=0", *SHORT]
    small += ["prompts_per_step=2"] if recipe == "solution" else []
    succeed(cli(*migrating.command(f"train {recipe}"), *small))
    run = Run(f"runs/{recipe}")
    assert len(list(read_log(run, "samples"))) == 16
    assert run.metrics[0]["tasks"]
    succeed(cli("train", run.path / "config.yaml", "--resume", "trackers=[]", "wandb_project=null"))


def test_the_suites_benchmark_line(cli, jsonl, serve):
    url, requests = serve(lambda _: PROGRAM)
    jsonl("D/test.jsonl", [ROW])
    port = url.split(":")[2].removesuffix("/v1")
    ours = [port if word in ("8000", "8001") else word for word in migrating.command("eval")]
    assert re.search("pass@3 +100.0%", succeed(cli(*ours)))
    assert len(requests) == 3


def test_the_trl_snippet():
    names = {}
    exec(migrating.block("groupwise.train(").replace("=100", "=1, max_completion_length=8"), names)
    samples = list(read_log(names["run"], "samples"))
    assert len(samples) == 16
    assert all(sample["reward"] == -sample["tokens"] / 100 for sample in samples)


def test_the_openr1_snippet():
    model = tiny.model(max_position_embeddings=24)
    names = {"model": model, "tokenizer": tiny.tokenizer(), "prompts": ["Hi", "Why?"]}
    exec(migrating.block("groupwise.Trainer("), names)
    assert names["metrics"].keys() >= {"loss", "policy_loss", "kl"}
    saved = PeftModel.from_pretrained(tiny.model(), "OUT")
    assert all(p.any() for name, p in saved.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--iters 3 --lora_r 4", "--lora_r is the maths suite's, but --iters is mlx-lm's"),
        ("rl.yml --train", "rl.num_generations is MaxText's, but --train is mlx-lm's"),
        ("quickstart --iters 3", "quickstart is a Groupwise recipe"),
        ("quickstart --batch-size 4", "Tools differ on what --batch-size counts"),
        ("mix --batch_size 4", "no whole number of groups"),
        ("mix --lora_r 0", "--lora_r cannot be '0'"),
        ("rl.yml --config lora.yaml", "two recipes"),
        ("--iters 3 --steps 4", "--iters sets steps, which is given too"),
        ("--train-type lora --fine_tune_type dora", "--train-type and --fine_tune_type are the"),
        ("--itres 3", "Did you mean '--iters'"),
        ("--iters", "--iters: expected one argument"),
        ("--iters many", "--iters cannot be 'many'"),
        ("--train-mode dpo", "--train-mode cannot be 'dpo'. Groupwise trains only with grpo"),
        ("--grpo-loss-type x", "Choose from grpo, bnpo, dr_grpo"),
        ("--val_batches 0", "--val_batches cannot be '0'"),
        ("--use-prompt --use-chat-template", "disagree"),
        ("--train --max-seq-length 512", "--max-seq-length cannot be '512'. That leaves no room"),
        ("--reward-functions r1_count_xm", "Did you mean 'r1_count_xml'"),
        ("--reward-functions-file none.py", "--reward-functions-file cannot be 'none.py'"),
        ("--resume-adapter-file lora.yaml", "Copy it into a new folder"),
        ("--train --test --data DIR/train.jsonl", "has no test.jsonl"),
        ("--test --data DIR", "no adapter in adapters to test. Give its folder as --adapter-path"),
        ("-c lora.yaml --adapter-path DIR", "Give --adapter-path a new or empty folder"),
        ("--train --model M --data DIR", "--num-layers is 16, but the model has 9 blocks"),
        ("-c typo.yaml", "Did you mean 'lora_parameters.rank'"),
        ("rl.yml", "Give tokenizer_path"),
        ("rl.yml rl.num_generation=4", "Did you mean 'rl.num_generations'"),
        ("rl.yml model=M sampler_devices_fraction=0.5", "so they overlap"),
        ("rl.yml load_parameters_path=ckpt/0/items", "as model=FOLDER"),
        ("rl.yml reward_exact_format_match=1", "fixed at 3.0"),
        ("rl.yml model=M num_generations=1", "num_generations is 1, but GRPO"),
        ("rl.yml model=M solution_end_token=</a>", "give </answer>"),
        ("rl.yml model=M max_target_length=256", "must exceed max_prefill_predict_length"),
        ("rl.yml model=M base_output_directory=gs://b", "a folder on this machine"),
    ],
)
def test_a_mistake_is_named_as_the_user_spelled_it(cli, line, message):
    Path("typo.yaml").write_text("lora_parameters: {rnak: 4}")
    before = sorted(Path().rglob("*"))
    status, _, error = cli("train", *line.split())
    assert status == 2
    assert message in error
    assert sorted(Path().rglob("*")) == before


def test_a_value_is_never_taken_for_a_dialect(read):
    assert read("--system-prompt", "iters=3") == (Config(system_prompt="iters=3"), "")


def test_the_dialects_stay_out_of_the_help(cli, capsys):
    with pytest.raises(SystemExit):
        cli("train", "--help")
    assert not re.search("--iters|--lora-r |num.generations", capsys.readouterr().out)


def test_our_own_options_keep_their_meaning_in_a_dialect(read):
    config, _ = read("--train", "--steps", 100, "--eval-every", 20, "--grad-accumulation-steps", 4)
    assert_has(config, steps=100, eval_every=20, loss_normalization="sequence")
    assert_has(read("--train", "--algorithm", "dapo")[0], loss_normalization="token")
