"""GGUF exports. The slow tests serve them with real llama.cpp and Ollama."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import gguf
import httpx
import pytest
import torch
from transformers import AutoTokenizer

from groupwise.rollout.prompting import conversation
from groupwise.types import Problem
from tests.helpers import exports, tiny
from tests.helpers.exports import (
    AWKWARD,
    CHAT,
    PROMPT,
    ROPE,
    TEXT,
    byte_level,
    reported_difference,
    sentencepiece,
    stock,
)
from tests.helpers.ports import free_port

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LINEAR = {"rope_type": "linear", "factor": 2.0}
NO_BOS = tiny.TEMPLATE.removeprefix("{{ bos_token }}")
THINKING = {
    "chat_template": NO_BOS + "{% if enable_thinking is false %}<think></think>{% endif %}",
    "chat_template_kwargs": {"enable_thinking": False},
}
TURNS = [*CHAT, {"role": "assistant", "content": "No."}, {"role": "user", "content": TEXT}]
CHATS = [CHAT, TURNS, [{"role": "system", "content": "Mine"}, *CHAT]]

# The architecture, its tokenizer, changes to its config, and the run's options.
CASES = {
    "llama 3": (
        "llama",
        lambda: byte_level("llama-bpe"),
        {"rope_parameters": ROPE, "tie_word_embeddings": True},
        PROMPT,
    ),
    "llama 2": ("llama", sentencepiece, {"attention_bias": True, "mlp_bias": True}, PROMPT),
    "llama 2, legacy": ("llama", lambda: sentencepiece(legacy=True), {}, {}),
    "llama 2, no bos": ("llama", lambda: sentencepiece(NO_BOS), {"rope_parameters": LINEAR}, {}),
    "llama 2, plain": ("llama", lambda: sentencepiece(None), {}, PROMPT),
    "smollm": ("llama", lambda: byte_level("smollm"), {"head_dim": 32}, {}),
    "gpt-2 splitting": ("llama", lambda: byte_level("gpt-2"), {}, {"prompt_format": "plain"}),
    "qwen2": ("qwen2", lambda: byte_level("qwen2", NO_BOS), {"rope_parameters": YARN}, PROMPT),
    "qwen3": ("qwen3", lambda: byte_level("qwen2"), {"head_dim": 32}, PROMPT | THINKING),
}


def trained(case, **more):
    kind, tokenizer, changes, options = CASES[case]
    base = exports.save_model("base", kind, tokenizer(), **changes)
    return exports.train(base, "run", **options | more)


@pytest.mark.slow
def test_bits_choose_the_types_and_their_cost_is_reported(cli):
    trained("llama 3")
    costs = {}
    for bits, block, head in [(16, "F16", "F16"), (8, "Q8_0", "Q8_0"), (4, "Q4_0", "Q8_0")]:
        outcome = cli("export", "run", "--format=gguf", "--bits", bits, f"--output={bits}.gguf")
        costs[bits] = reported_difference(outcome.out)
        types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(f"{bits}.gguf").tensors}
        assert (types["blk.0.attn_q.weight"], types["token_embd.weight"]) == (block, head)
        assert "output.weight" not in types
    assert 0 < 16 * costs[16] < 4 * costs[8] < costs[4]
    assert Path("4.Modelfile").read_text().startswith('FROM """./4.gguf"""\n')
    assert "Q4_0" in Path("4.md").read_text()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_transformers_own_reader_finds_the_same_model(kind, cli):
    base = exports.save_model("base", kind, **{"head_dim": 128} if kind == "qwen3" else {})
    assert cli("export", base, "--format=gguf", "--output=out").status == 0
    read = stock("out", gguf_file="model.gguf", dtype=torch.float32)
    assert exports.gap(exports.logits(read), exports.logits(stock(base))) < 1e-4


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("gemma2", {}, "architecture is gemma2"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic rope"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "beta_fast"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding window"),
        ("llama", {"tokenizer": tiny.tokenizer()}, "this tokenizer"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_by_name(kind, changes, words, cli):
    exports.save_model("base", kind, **changes)
    outcome = cli("export", "base", "--format=gguf", "--output=out")
    assert (outcome.status, words in outcome.err) == (2, True), outcome.err
    assert os.listdir() == ["base"]


def test_what_cannot_travel_is_said(cli):
    numbered = "{% for m in messages %}{{ loop.index }} {{ m.content }}{% endfor %}"
    base = exports.save_model("base", intermediate_size=48)
    exports.train(base, "run", chat_template=numbered, system_prompt=AWKWARD, stop=['"""\nFROM'])
    out = cli("export", "run", "--format=gguf", "--bits=8", "--output=out").out
    for words in ("has no TEMPLATE", "cannot quote", "no place for stop", "2 matrices stay in F16"):
        assert words in out
    assert Path("out/Modelfile").read_text().count("FROM") == 1
    assert "Start llama-server" in cli("generate", "--model=out", "Say it").err


def program(name):
    if not (shutil.which(name) or os.environ.get("CI")):
        pytest.skip(f"{name} is not installed")
    return name


@contextmanager
def running(command, port, env=None):
    """A function that posts to the server, once that is ready."""

    def is_ready():
        try:
            return client.get("/v1/models").is_success and client.get("/health").status_code != 503
        except httpx.TransportError:
            return False

    def post(path, **body):
        reply = client.post(path, json=body)
        assert reply.is_success, reply.text
        return reply.json()

    with (
        open("server.log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=env) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + 60
            while not is_ready():
                assert server.poll() is None, Path("server.log").read_text()
                assert time.monotonic() < deadline
                time.sleep(0.05)
            yield post
        finally:
            server.terminate()


def llama_server(name, weights):
    port = free_port()
    options = (
        f"--host 127.0.0.1 --port {port} --offline -t 1 -np 1 -c 512 -ctk f32 -ctv f32 -fa off"
    )
    return running([name, "-m", weights, *options.split()], port)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_has_the_same_prompt_ids_and_log_probabilities(case, cli):
    name, run = program("llama-server"), trained(case)
    assert cli("export", "run", "--format=gguf", "--output=out").status == 0
    model = stock("base", run.adapter)
    with llama_server(name, "out/model.gguf") as post:
        for messages in CHATS:
            expected = exports.training_ids(run.config, messages)
            # As anyone sends them, and as `groupwise eval` does.
            for sent in (messages, conversation(Problem(messages), run.config)):
                text = post("/apply-template", messages=sent)["prompt"]
                assert post("/tokenize", content=text, add_special=True)["tokens"] == expected

            reply = post(
                "/v1/chat/completions",
                messages=messages,
                max_tokens=1,
                logprobs=True,
                top_logprobs=10,
                grammar="root ::= [a-z]+",  # Half a character would come with no probabilities.
            )
            assert reply["usage"]["prompt_tokens"] == len(expected)
            theirs = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
            ours = model(input_ids=torch.tensor([expected])).logits[0, -1].log_softmax(-1).tolist()
            assert len(theirs) == 10
            assert max(abs(each["logprob"] - ours[each["id"]]) for each in theirs) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama 3", "llama 2, plain", "qwen3"])
def test_ollama_has_the_same_prompt(case, cli):
    name, run = program("ollama"), trained(case, stop=["\nEnd"])
    assert cli("export", "run", "--format=gguf", "--bits=8", "--output=out").status == 0
    tokenizer, port = AutoTokenizer.from_pretrained("base"), free_port()
    own = {"HOME": os.getcwd(), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    env = {"PATH": os.environ["PATH"], **own}
    with running([name, "serve"], port, env) as post:
        subprocess.run([name, "create", "tiny", "-f", "out/Modelfile"], env=env, check=True)
        assert '"\\nEnd"' in post("/api/show", model="tiny")["parameters"]
        options = {"num_predict": 1, "num_thread": 1, "num_ctx": 512}
        for messages in [*CHATS, conversation(Problem(CHAT), run.config)]:
            own_chat = CHAT if messages[0]["content"] == AWKWARD else messages
            expected = exports.training_ids(run.config, own_chat)
            body = {"model": "tiny", "messages": messages, "stream": False, "options": options}
            shown = post("/api/chat", **body, _debug_render_only=True)["_debug_info"]
            text = tokenizer.decode(expected).removeprefix("<s>")
            assert shown["rendered_template"].lstrip(" ") == text.lstrip(" ")
            assert post("/api/chat", **body)["prompt_eval_count"] == len(expected)
