"""What a run was made from, by content and not by place, so that it can move."""

import hashlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from groupwise.config import Config, RewardOptions, Trait, options_with
from groupwise.config.recipe import as_recipe, with_code_changed
from groupwise.config.values import is_command
from groupwise.data.overlap import stable
from groupwise.data.run_data import RunData
from groupwise.data.store import batched
from groupwise.runs.evaluation import GraderFingerprint
from groupwise.types import Problem, Progress, no_progress

SPANS, SPAN_BYTES = 1024, 2**14
"""A larger file is known by this many evenly spaced parts. Any training changes all of them."""
GRADERS_EDITION = 2
"""Raise it in a release whose built-in rewards score some replies otherwise than the last one's."""

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_SETTINGS = ("config.json", "chat_template.jinja")
_FILES = {
    "model": _WEIGHTS,
    "adapter": _WEIGHTS,
    "reference_model": _WEIGHTS,
    "teacher": _WEIGHTS,
    "judge_model": _WEIGHTS,
    "auxiliary_model": _WEIGHTS,
    "tokenizer": ("tokenizer.json", "tokenizer.model"),
    "rubric": (),
}
_GRADING_OPTIONS = sorted(
    {*RewardOptions.model_fields, *options_with(Trait.TASK)} - {*options_with(Trait.RESUMABLE)}
)
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".go", ".jar")
_PLAIN = (str, bytes, int, float, type(None))


@dataclass(frozen=True)
class DataDigest:
    problems: str
    """It changes when any prompt or answer does, or their order."""
    columns: dict[str, str]
    """Each column's values, since rewards and templates read them."""
    has_images: bool = False


def data_digest(data: RunData, progress: Progress = no_progress) -> DataDigest:
    whole, columns, done = hashlib.sha256(), defaultdict[str, Any](hashlib.sha256), 0
    has_images = False
    named = (problems for name, problems in data.held_out.items() if name)
    splits = (data.train, data.held_out.get(None, ()), *named, *filter(None, [data.demonstrations]))
    for split in splits:
        for batch in batched(split, 1024):
            whole.update("".join([ascii((p.prompt, p.answer, p.system)) for p in batch]).encode())
            has_images = has_images or any(problem.images for problem in batch)
            for name in {name for problem in batch for name in problem.columns}:
                values = [problem.columns.get(name) for problem in batch]
                columns[str(name)].update(
                    json.dumps(values, default=stable, skipkeys=True).encode()
                )
            progress(done := done + len(batch), done / sum(map(len, splits)))
        whole.update(b"\n")
    by_column = {name: digest.hexdigest()[:16] for name, digest in sorted(columns.items())}
    return DataDigest(whole.hexdigest(), by_column, has_images)


def file_digests(config: Config) -> dict[str, str]:
    """Return a digest for each option whose files are at hand, in a folder or the Hub's cache."""
    digests = {}
    for option, patterns in _FILES.items():
        if isinstance(name := getattr(config, option), str) and (files := _files(name, patterns)):
            digest = hashlib.sha256()
            for file in files:
                digest.update(_sampled(file))
            digests[option] = digest.hexdigest()[:16]
    return digests


def _files(name: str, patterns: Sequence[str]) -> list[Path]:
    if os.path.isfile(folder := os.path.expanduser(name)):
        return [Path(folder)]
    if patterns and not os.path.isdir(folder):
        from huggingface_hub import try_to_load_from_cache  # Takes a while to import.

        with suppress(ValueError):  # It is no Hub name.
            cached = map(
                partial(try_to_load_from_cache, name), ("config.json", "adapter_config.json")
            )
            folder = next(
                (os.path.dirname(file) for file in cached if isinstance(file, str)), folder
            )
    if patterns is _WEIGHTS and Path(folder, "run.json").is_file():  # A run stands for its result.
        folder = str(Path(folder, "adapter" if Path(folder, "adapter").is_dir() else "model"))
    matches = next(filter(None, (sorted(Path(folder).glob(pattern)) for pattern in patterns)), [])
    settings = _SETTINGS if matches and patterns is _WEIGHTS else ()
    return [*matches, *filter(Path.is_file, (Path(folder, file) for file in settings))]


def _sampled(path: Path) -> bytes:
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(SPAN_BYTES, size // SPANS)):
            file.seek(start)
            digest.update(file.read(SPAN_BYTES))
    return digest.digest()


def placeless(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return a recipe without its data, and with each other path cut to its last part."""

    def last_part(value: Any) -> Any:
        return os.path.basename(value) if isinstance(value, str) and os.path.isabs(value) else value

    paths = options_with(Trait.PATH)
    options = {name: last_part(v) if name in paths else v for name, v in recipe.items()}
    options = with_code_changed(options, last_part)
    sets = options.get("eval_sets", {})
    options["eval_sets"] = {name: placeless(changes) for name, changes in sets.items()}
    return {n: value for n, value in options.items() if n not in ("data", "eval_data", "sft_data")}


def problem_ids(problems: Sequence[Problem]) -> list[str]:
    """Name each problem by a digest of its prompt, or of its whole row if others have that prompt.

    Copies of a row are numbered.
    """
    prompts = [_short_digest(problem.prompt) for problem in problems]
    uses, ids, seen = Counter(prompts), [], Counter[str]()
    for digest, problem in zip(prompts, problems, strict=True):
        if uses[digest] > 1:
            digest = _short_digest([digest, problem.system, dict(problem.columns)])
        seen[digest] += 1
        ids.append(digest if seen[digest] == 1 else f"{digest}-{seen[digest]}")
    return ids


def grader_fingerprint(
    config: Config,
    problems: Sequence[Problem],
    reward_names: Collection[str],
    decider: str | None,
    code: Sequence[str | None],
    edition: int = GRADERS_EDITION,
) -> GraderFingerprint:
    """Digest all that decides the problems' scores, and nothing that depends on where files lie.

    `decider` is the reward whose full marks count as right, if one is. `code` is `reward_code`'s.
    """
    recipe = placeless(as_recipe(config))
    golds = sorted(zip(problem_ids(problems), (p.answer for p in problems), strict=True))
    rewards = len(config.rewards)
    users_code = [recipe["rewards"], code[:rewards]]
    if "environment" in reward_names:
        users_code += [recipe["environment"], code[rewards + len(config.tools) :]]
    if config.rubric and os.path.isfile(rubric := os.path.expanduser(config.rubric)):
        recipe["rubric"] = _sampled(Path(rubric)).hex()

    correctness: list[Any] = [golds, decider, config.answer_tolerance]
    has_tasks = any(problem.task for problem in problems)
    if has_tasks or decider == "code_tests":
        correctness += [config.program_seconds, config.program_memory]
    if has_tasks or decider in ("accuracy", "environment"):  # The user may have written these.
        correctness += users_code
    if decider not in ("accuracy", "environment"):
        correctness.append(edition)
    options = [recipe[name] for name in _GRADING_OPTIONS]
    if any(re.fullmatch(r"\w+", name) and name != "environment" for name in recipe["rewards"]):
        options.append(edition)
    return GraderFingerprint(
        accuracy=_short_digest(correctness), reward=_short_digest([golds, options, users_code])
    )


def _short_digest(value: Any) -> str:
    text = json.dumps(value, default=stable, skipkeys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def reward_code(config: Config) -> list[str | None]:
    """Return a digest for each reward, tool, environment and agent. One in no file has None.

    An object from Python is left out, since a resume may bring an equal one that digests otherwise.
    """
    references: list[str] = []
    with_code_changed(as_recipe(config), references.append)
    return list(map(code_digest, references))


def agent_digest(config: Config) -> str | None:
    """Digest an agent's file, or a function that has none, or the scripts that a command names."""
    if (agent := config.agent) is None:
        return None
    if not is_command(agent):
        return code_digest(as_recipe(config)["agent"]) or code_digest(agent)
    files = [Path(word) for word in agent.words() if os.path.isfile(word)]
    scripts = [file for file in files if file.suffix.lower() in _SCRIPTS]
    return hashlib.sha256(b"".join(map(_sampled, scripts))).hexdigest()[:16]


def code_digest(reward: Any) -> str | None:
    """Digest a user's reward: its file, or a function's code and the plain values that it holds."""
    if isinstance(reward, str):
        file = os.path.expanduser(reward.rpartition(":")[0])
        return _sampled(Path(file)).hex()[:16] if os.path.isfile(file) else None
    return hashlib.sha256(repr(_essence(reward, set())).encode()).hexdigest()[:16]


def _essence(item: Any, seen: set[int]) -> Any:
    if isinstance(item, _PLAIN):
        return item
    if id(item) in seen:
        return None
    within = partial(_essence, seen=seen | {id(item)})
    if isinstance(item, tuple):
        return list(map(within, item))
    if isinstance(item, CodeType):
        return item.co_code, item.co_names, within(item.co_consts)
    if isinstance(item, partial):
        return within((item.func, item.args, tuple(item.keywords.items())))
    if code := getattr(item, "__code__", None):
        scope = item.__globals__
        held = [cell.cell_contents for cell in item.__closure__ or () if "empty" not in repr(cell)]
        used = [scope[name] for name in code.co_names if name in scope]
        nearby = [value for value in used if getattr(value, "__globals__", scope) is scope]
        return within((code, item.__defaults__, *held, *nearby))
    members = vars(item if isinstance(item, type) else type(item)).values()
    return within(tuple(member for member in members if hasattr(member, "__code__")))
