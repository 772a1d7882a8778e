"""Follow a page of the manual as a reader would, on stand-ins. CONTRIBUTING.md has the rules."""

import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name

from groupwise.cli.main import main
from tests import ROOT
from tests.helpers import tiny
from tests.helpers.server import serving

USUAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVED_AT = "http://127.0.0.1:8000"
SHORT_RUN = {
    "steps": 1,
    "prompts_per_step": 2,
    "group_size": 2,
    "max_completion_length": 2,
    "eval_size": 4,
    "eval_max_completion_length": 2,
}

_BLOCK = re.compile(r"(?ms)^(<!-- ci: skip[^\n]*-->\n+)?```(\w*)\n(.*?)^```$")
_FILE_NAME = re.compile(r"# ([\w/-]+\.\w+)\n")


def publish_tiny(folder):
    """Save a model that has a token for every byte, and room for the guides' longest prompts."""
    tokenizer = tiny.byte_tokenizer(tiny.TEMPLATE.replace("<turn>", "</s>"))  # As tools need.
    tiny.model(vocab_size=len(tokenizer), max_position_embeddings=4096).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


class Reader(ExitStack):
    """Works in the current folder, where a folder with a Hub model's name stands in for it."""

    def __init__(self, page):
        super().__init__()
        self.page, self.url, self.names = page, SERVED_AT, {}
        self.options = [f"{name}={value}" for name, value in SHORT_RUN.items()]
        for options in re.findall(r"<!-- ci: options (.*?) -->", page):
            self.options += options.split()

    def follow(self):
        Path("examples").symlink_to(ROOT / "examples")
        declared = dict(re.findall(r"<!-- ci: model (\S+) (\S+) -->", self.page))
        for model, publisher in ({USUAL_MODEL: f"{__name__}:publish_tiny"} | declared).items():
            resolve_name(publisher)(Path(model))
        for is_skipped, language, text in _BLOCK.findall(self.page):
            if is_skipped:
                continue
            if name := _FILE_NAME.match(text):
                Path(name[1]).write_text(text)
            elif language == "python":
                exec(text.replace(SERVED_AT, self.url), self.names)
            elif language in ("sh", "bash"):
                for line in text.replace("\\\n", "").splitlines():
                    print(f"$ {line}")
                    self.run(line.replace(SERVED_AT, self.url))

    def run(self, line):
        match shlex.split(line, comments=True):
            case [] | ["pip", "install", *_]:
                pass
            case ["groupwise", "serve", *flags]:
                self.serve([flag for flag in flags if flag != "&"])
            case ["groupwise", "train" | "check" as command, *flags]:
                assert main([command, *flags, *self.options]) == 0
            case ["groupwise", *words]:
                assert main(words) == 0
            case ["llama-server", *_]:
                url, _ = self.enter_context(serving(lambda _: "Score: 5"))
                self.options.append(f"judge_url={url}")
            case ["python", script]:
                runpy.run_path(script, run_name="__main__")
            case _:
                command = re.sub(r"\bpython\b", shlex.quote(sys.executable), line)
                subprocess.run(command, shell=True, check=True)

    def serve(self, flags):
        """Start a real server on a free port, which replaces port 8000 in the rest of the page."""
        command = [sys.executable, "-m", "groupwise", "serve", *flags, "--port", "0"]
        server = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.callback(server.terminate)
        announced = re.search(r"at (http://\S+)/v1", server.stdout.readline())
        assert announced, "groupwise serve did not start"
        self.url = announced[1]
