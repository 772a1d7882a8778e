"""Start the servers, wait for them, run the trainer, and stop them all whatever happens."""

import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import yaml

from groupwise.backends.vllm import refuse_unservable
from groupwise.config import AssistantOptions, Config, Trait, options_with
from groupwise.config.recipe import IN_MEMORY, as_recipe
from groupwise.data.run_data import read_run_data
from groupwise.distributed.launching import programs
from groupwise.distributed.launching.child import Child
from groupwise.distributed.launching.programs import SERVER_GRACE, TRAINER_GRACE
from groupwise.distributed.launching.split import Split
from groupwise.errors import JobFailure, UsageError
from groupwise.runs.display import Display
from groupwise.runs.folder import RunFolder
from groupwise.runs.interrupts import Interrupts
from groupwise.runs.resuming import data_checks
from groupwise.runs.writer import RunWriter
from groupwise.system import launched

POLL_SECONDS = 0.2


def launch(command: str, config: Config, split: Split) -> RunFolder:
    """Run `groupwise COMMAND` on the trainer's devices. Returns the run that `train` fills."""
    _refuse_objects(config)
    if split.sampler:
        refuse_unservable(config)
    planned = programs.servers(config, split)
    with ExitStack() as stack:
        stack.enter_context(Interrupts().taken())
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="groupwise-")))
        with Display() as display, data_checks(config):
            data = read_run_data(config)  # Mistakes show before vLLM starts.
            if command == "train":
                config = config.replace(output=RunWriter(config, data).run.path)
            display.facts(Devices=str(split))
            servers = {
                url: stack.enter_context(
                    Child(server, grace=SERVER_GRACE, log=scratch / f"{i}.log")
                )
                for i, (url, server) in enumerate(planned.items())
            }
            _await_health(servers, config, display)
        (scratch / launched.URLS).write_text("\n".join(servers))
        program = programs.trainer(command, _write_recipe(config, scratch), split)
        # The recipe is a file, so the secrets go by the environment.
        program = replace(program, environment=program.environment | config.secrets)
        with Child(program, grace=TRAINER_GRACE) as trainer:
            while trainer.status is None:
                if death := _death(servers):
                    raise JobFailure(f"The run was stopped, since {death}")
                time.sleep(POLL_SECONDS)
        if trainer.status:
            if (error := scratch / launched.ERROR).exists():  # torchrun turns a 2 into 1.
                said = error.read_text("utf-8")
                raise (UsageError if said[0] == "2" else JobFailure)(said[1:])
            raise JobFailure(f"The trainer ended with status {trainer.status}.")
    return RunFolder(config.output or "")


def _refuse_objects(config: Config) -> None:
    sources = options_with(Trait.PATH)
    loaded = [name for name in sources if not isinstance(getattr(config, name), str | None)]
    recipe = as_recipe(config)
    code = ("rewards", "tools", "environment", "agent")
    loaded += [name for name in code if IN_MEMORY in str(recipe[name])]
    if loaded:
        raise UsageError(
            f"With the devices' fractions the trainer is another process, which cannot be handed "
            f"{loaded[0]} as a Python object. Give a name, a path or, for a reward, file.py:name."
        )
    if config.model is None:
        raise UsageError("There is no model. Give model: a Hub name or a folder.")


def _await_health(
    servers: Mapping[str, Child], options: AssistantOptions, display: Display
) -> None:
    """Wait until every server is healthy. There is no limit, as one may be downloading a model."""
    from groupwise.system.http import Client  # httpx is slow to import.

    progress = display.phase("Starting vLLM")
    for ready, url in enumerate(servers):
        with closing(Client(url, options)) as client:
            while not client.is_healthy():
                if death := _death(servers):
                    remedy = "Add any flag it needs to vllm_command."
                    raise UsageError(f"While starting, {death}\n{remedy}")
                progress(0, ready / len(servers))
                time.sleep(POLL_SECONDS)


def _death(servers: Mapping[str, Child]) -> str | None:
    """Return how a server has ended, or None if all are running."""
    for server in servers.values():
        if server.status is not None:
            return f"vLLM ended with status {server.status}. Its log ends:\n{server.last_words()}"
    return None


def _write_recipe(config: Config, folder: Path) -> Path:
    recipe = as_recipe(config)
    del recipe["steps" if config.epochs else "epochs"]  # A recipe gives only one of them.
    for name in filter(config.leaves, ("lora_rank", *options_with(Trait.CHOSEN))):
        recipe.pop(name, None)  # An adapter decides the first, and the trainer the others.
    path = folder / "recipe.yaml"
    path.write_text(yaml.safe_dump(recipe, sort_keys=False), "utf-8")
    return path
