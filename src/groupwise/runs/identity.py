"""What a run was made from, by content and not by place, so that it can move."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from groupwise.config import Config
from groupwise.data.run_data import RunData
from groupwise.data.store import batched
from groupwise.types import Progress, no_progress

SPANS, SPAN_BYTES = 1024, 2**14
"""A larger file is known by this many evenly spaced parts. Any training changes all of them."""

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_SETTINGS = ("config.json", "chat_template.jinja")
_FILES = {
    "model": _WEIGHTS,
    "adapter": _WEIGHTS,
    "reference_model": _WEIGHTS,
    "teacher": _WEIGHTS,
    "tokenizer": ("tokenizer.json", "tokenizer.model"),
    "rubric": (),
}
_PLAIN = (str, bytes, int, float, type(None))


@dataclass(frozen=True)
class DataDigest:
    problems: str
    """It changes when any prompt or answer does, or their order."""
    columns: dict[str, str]
    """Each column's values, since rewards and templates read them."""


def data_digest(data: RunData, progress: Progress = no_progress) -> DataDigest:
    whole, columns, done = hashlib.sha256(), defaultdict[str, Any](hashlib.sha256), 0
    named = (own for name, own in data.held_out.items() if name)
    splits = (data.train, data.held_out.get(None, ()), *named, *filter(None, [data.demonstrations]))
    for split in splits:
        for batch in batched(split, 1024):
            whole.update("".join([ascii((p.prompt, p.answer, p.system)) for p in batch]).encode())
            for name in {name for problem in batch for name in problem.columns}:
                values = [problem.columns.get(name) for problem in batch]
                columns[str(name)].update(
                    json.dumps(values, default=_stable, skipkeys=True).encode()
                )
            progress(done := done + len(batch), done / sum(map(len, splits)))
        whole.update(b"\n")
    return DataDigest(
        whole.hexdigest(), {k: v.hexdigest()[:16] for k, v in sorted(columns.items())}
    )


def _stable(value: Any) -> Any:
    """What another process would also see in it. An object's address is no part of that."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return type(value).__name__ if " at 0x" in (text := repr(value)) else text


def file_digests(config: Config) -> dict[str, str]:
    """Of the options that name files which are on this machine, in a folder or the Hub's cache."""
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
                (os.path.dirname(each) for each in cached if isinstance(each, str)), folder
            )
    found = next(filter(None, (sorted(Path(folder).glob(each)) for each in patterns)), [])
    settings = _SETTINGS if found and patterns is _WEIGHTS else ()
    return [*found, *filter(Path.is_file, (Path(folder, each) for each in settings))]


def _sampled(path: Path) -> bytes:
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, max(SPAN_BYTES, size // SPANS)):
            file.seek(start)
            digest.update(file.read(SPAN_BYTES))
    return digest.digest()


def code_digest(reward: Any) -> str | None:
    """Of a user's reward: its file, or a function's own code and the plain values that it holds."""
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
        own = [each for each in used if getattr(each, "__globals__", scope) is scope]
        return within((code, item.__defaults__, *held, *own))
    members = vars(item if isinstance(item, type) else type(item)).values()
    return within(tuple(each for each in members if hasattr(each, "__code__")))
