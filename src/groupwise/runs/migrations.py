"""Bring what an earlier release stored up to date, as it is read. No other file knows of one.

Opening a folder writes nothing to it, so a read-only one opens too. Only a resume changes a run: it
rewrites run.json, and adds to the logs. Old lines and checkpoints stay, so each is known by the
fields that it lacks, and not by the folder's `format_version`.

| Release | Run format | What it lacks |
|---|---|---|
| first | 1 | Some fields of each log, state.json, and today's reading of rows |
| second | 1 | Problem ids, the grader's fingerprint, `holdout`, and a record of its training rows |

Exports and the settings of evaluation folders are still as the first release wrote them.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from decimal import Decimal
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Protocol

from groupwise.config import Config
from groupwise.data.ambiguity import tolerated
from groupwise.data.columns import MISSING, find_column, fold, lookup
from groupwise.data.curriculum import ALL, Cursor
from groupwise.data.files import stored_rows
from groupwise.data.formats import totals
from groupwise.data.gold import marked_answer
from groupwise.data.overlap import Fingerprints
from groupwise.data.run_data import RunData, read_run_data, warm_up_problems
from groupwise.data.sources import open_source
from groupwise.data.splits import held_out_split, train_split, training_problems
from groupwise.data.store import Store
from groupwise.data.templates import fields
from groupwise.errors import UsageError
from groupwise.runs.evaluation import held_out_score
from groupwise.runs.identity import (
    DataDigest,
    data_digest,
    grader_fingerprint,
    problem_ids,
    reward_code,
)
from groupwise.runs.logs import Record, rl_steps
from groupwise.types import Problem, TokenIds

Json = dict[str, Any]

_IDENTITIES = "earlier_evaluations"
"""In run.json, by set: the `problem_ids` and `grader` of the evaluations logged without them."""
_KEPT_KLS = 3
_CHANGED_DEFAULTS = ("holdout", "eval_size")
_ANSWER_CHECKS = {"accuracy", "r1_accuracy_reward_func", "maxtext_answer", "maxtext_number"}
_DECIDERS = ("exact_match", "json_match", "code_tests", "reasoning_gym")
_FIRST_PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
_FIRST_ANSWER_COLUMNS = ("answer", "final_answer", "ground_truth", "gold", "solution")


class StoredRun(Protocol):
    """What is read here of a run's folder, which itself reads its files through this module."""

    @property
    def config(self) -> Config: ...
    @property
    def record(self) -> Json: ...
    @property
    def metrics(self) -> list[Json]: ...
    @property
    def evaluations(self) -> list[Json]: ...


def run_record(record: Json) -> Json:
    """Return run.json with every field. Before `dtype` was recorded, a CPU ran in float32."""
    missing: Json = {"dtype": "float32", "sft_steps": 0, "reward_code": None, "has_images": False}
    # Overlap stayed in training, copies in the held-out set, and ambiguous data got only a warning.
    missing["rows_as_given"] = True
    return missing | {"columns": {}, "files": {}, "changes": [], "chosen": {}} | record


def recipe(options: Json) -> Json:
    """Return a run's config.yaml with every option. Nothing used to be held out, or replayed."""
    return {"holdout": 0, "sft_replay": 0} | options


def resumed_config(config: Config, run: StoredRun) -> Config:
    """Return a resume's options, with the run's own value wherever only a default has changed."""
    if not run.record["rows_as_given"]:
        return config
    unset = set(_CHANGED_DEFAULTS) - set(config.differing(*_CHANGED_DEFAULTS))
    return config.replace(**{name: getattr(run.config, name) for name in unset})


def trained_on(run: StoredRun) -> Fingerprints:
    """Return the fingerprints of a run that stored none, as far as its data can still be read."""
    config = run.config
    readers: list[Callable[[], Sequence[Problem] | None]] = [partial(warm_up_problems, config)]
    if config.steps or config.sft_data is None:
        readers.append(lambda: training_problems(config)[0])
    tables = []
    for read in readers:
        with suppress(UsageError), tolerated():
            rows = Fingerprints.of(read() or (), config)
            tables.append(rows.table)
    return Fingerprints.joined(tables)


def held_out(run: StoredRun) -> Fingerprints:
    """Return the fingerprints of such a run's held-out problems, if its data can still be read."""
    config, tables = run.config, []
    with suppress(UsageError), tolerated():
        for name, problems in read_run_data(config).held_out.items():
            tables.append(Fingerprints.of(problems, config.for_set(name) if name else config).asked)
    return Fingerprints.joined(tables)


def metrics(lines: Iterable[Json], run: StoredRun) -> list[Json]:
    """Return metrics.jsonl's lines with every field."""
    groups_per_step = cache(lambda: run.config.groups_per_step)

    def upgraded(line: Json) -> Json:
        missing = {"metric": _metric(line), "short_answers": False, "reused": False, "varied": {}}
        missing["reward_weights"] = dict.fromkeys(line["rewards"], 1.0)
        missing["prompts"] = line.get("prompts") or line["step"] * groups_per_step()
        return missing | line

    return [line if "metric" in line else upgraded(line) for line in lines]


def sample_group(samples: list[Json]) -> list[Json]:
    """Return one group's lines of samples.jsonl with every field."""
    is_flat = len({sample["reward"] for sample in samples}) == 1
    missing = {"advantage": None, "flat": is_flat}
    return [s if "correct" in s else missing | s | {"correct": _correct(s)} for s in samples]


def held_out_attempts(samples: Collection[Record], share_right: float | None) -> list[Json]:
    """Return one problem's lines of eval_samples.jsonl with every field."""

    def upgraded(sample: Record) -> Json:
        correct = share_right if share_right in (0, 1) else _correct(sample)
        return {**sample, "correct": sample.get("correct", correct)}

    return [{**upgraded(sample), "columns": sample.get("columns", {})} for sample in samples]


def _correct(sample: Record) -> float | None:
    """Tell whether a reply was right from its rewards, if one of them decided that."""
    marks = (sample["rewards"].get(name) for name in ("accuracy", *_DECIDERS))
    return next((float(mark >= 1) for mark in marks if mark is not None), None)


def summary(content: Json) -> Json:
    """Return summary.json with every field."""
    ends = {end: _totals(content[end]) for end in ("before", "after") if end in content}
    return ({"metric": ends["after"]["metric"]} if ends else {}) | content | ends


def attempt(row: Json) -> Json:
    """Return a row of an evaluation folder's attempts.jsonl with every field."""
    return row if "rewards" in row or "completion" not in row else row | {"rewards": {}}


def reply_ids(sample: Record, tokenizer: Any) -> TokenIds:
    """Return the ids of a line of eval_samples.jsonl. Where none were saved, encode its text."""
    if "ids" in sample:
        return tuple(sample["ids"])
    return tuple(tokenizer(sample["completion"], add_special_tokens=False)["input_ids"])


def evaluations(lines: Sequence[Json], samples: Iterable[Record], run: StoredRun) -> list[Json]:
    """Return evaluations.jsonl's lines with every field. `samples` are eval_samples.jsonl's."""
    if not (old := next((line for line in lines if "problem_ids" not in line), None)):
        return list(lines)
    identities = run.record.get(_IDENTITIES) or _identities_from_samples(old, samples, run)

    def upgraded(line: Json) -> Json:
        flag = {"comparable": line["comparable"]} if "comparable" in line else {}
        sets = {
            name: {"left_out": {}} | part | identities[name] | flag
            for name, part in line.get("sets", {}).items()
        }
        missing = {"by_reward": {}, "left_out": {}, "slips": [None] * len(line["correct"])}
        return {**missing, **_totals(line), **identities[""], **({"sets": sets} if sets else {})}

    return [line if "problem_ids" in line else upgraded(line) for line in lines]


def resumed_record(
    run: StoredRun, held_out: Mapping[str | None, Sequence[Problem]], changes: Collection[str]
) -> Json:
    """Return run.json as a resume is to carry it on, before the recipe and the code are replaced.

    It fixes which problems the old evaluations were of, and how they were graded. Unless the rows
    are now read otherwise, those are the problems in `held_out`, for the data has been checked.
    """
    record = run.record
    record.pop("reading", None)
    if record["format_version"] > 1 or not (lines := run.evaluations):
        return record
    identities = {}
    for name, problems in held_out.items():
        line = lines[0]["sets"][name] if name else lines[0]
        identity = {"problem_ids": line["problem_ids"], "grader": line["grader"]}
        if "reading" not in changes and len(problems) == len(line["correct"]):
            identity = _identity(line, problems, name, run)
        elif any(problem.around or problem.marker for problem in problems):
            # The model is now asked something else, though the prompts' own text is the same.
            identity["problem_ids"] = problem_ids(_unknown_problems(line, run))
        identities[name or ""] = identity
    return record | {_IDENTITIES: identities}


def _metric(line: Record) -> str:
    """Before the metric was recorded, it was accuracy wherever the problems had answers."""
    return "reward" if line["accuracy"] is None else "accuracy"


def _totals(totals: Json) -> Json:
    """Return an evaluation's metrics with those that the first release did not have."""
    metric = totals.get("metric") or _metric(totals)
    interval = totals["interval"] if metric == "accuracy" else None
    missing = {"metric": metric, "score": totals.get(metric), "score_interval": interval}
    missing |= {"reward_means": {}, "numeric": True, "leaked": 0, "grader_failures": 0}
    return missing | totals


def _identities_from_samples(line: Json, samples: Iterable[Record], run: StoredRun) -> Json:
    """Tell each set's problems from the first evaluation's saved replies, if those are left."""
    asked: dict[str | None, dict[int, Problem]] = {}
    for sample in takewhile(lambda sample: sample["step"] == 0, samples):
        problem = Problem(sample["prompt"], sample["gold"], task=sample.get("task"))
        asked.setdefault(sample.get("set"), {})[sample["group"]] = problem
    identities = {}
    for name, part in {None: line, **line.get("sets", {})}.items():
        problems = list(asked.get(name, {}).values())
        if len(problems) != len(part["correct"]):
            problems = _unknown_problems(part, run)
        identities[name or ""] = _identity(part, problems, name, run)
    return identities


def _unknown_problems(line: Record, run: StoredRun) -> list[Problem]:
    """Return stand-ins for an evaluation's problems, which match only those of the same data."""
    return [Problem(run.record["data_hash"])] * len(line["correct"])


def _identity(line: Record, problems: Sequence[Problem], name: str | None, run: StoredRun) -> Json:
    """Return the `problem_ids` and the `grader` that an old evaluation would be given today."""
    config, code = run.config, run.record["reward_code"] or []
    # A run with no eval_data logs its first named set under no name.
    name = name or next((n for n in config.eval_sets if n not in line.get("sets", ())), None)
    if name:
        whole, config = config, config.for_set(name)
        code = code if config.rewards == whole.rewards else reward_code(config)
    code = code or [None] * len(config.rewards)

    names, decider = list(line.get("by_reward", ())), None
    if not (_ANSWER_CHECKS.intersection(config.rewards) or "tasks" in line):
        users = ("accuracy", "environment") if config.metric == "accuracy" else ()
        decider = next(
            (n for n in map(str, (*names, *config.rewards)) if n in (*users, *_DECIDERS)), None
        )
    grader = grader_fingerprint(config, problems, names, decider, code, edition=1)
    return {"problem_ids": problem_ids(problems), "grader": grader._asdict()}


def checkpoint(files: Json, run: StoredRun) -> Json:
    """Return a checkpoint's JSON files with every field. The run's logs must end at its step."""
    if files and "state" not in files:
        files = files | {"state": _state_from_logs(run.metrics, run.evaluations)}
    if (batch := files.get("batch")) and "first_logprobs" not in batch:
        # The learner's log-probabilities were written over the sampler's.
        first_logprobs = [
            ((number, index), completion["logprobs"])
            for number, group in enumerate(batch["groups"])
            for index, completion in enumerate(group["completions"])
            if completion["logprobs"] != completion.get("sampler_logprobs")
        ]
        files = files | {"batch": batch | {"first_logprobs": first_logprobs}}
    return files


def _state_from_logs(steps: Sequence[Record], evaluated: Sequence[Record]) -> Json:
    """Rebuild state.json, which the first release did not write."""
    cursor = Cursor()
    for line in rl_steps(steps):
        prompts, stage = line["prompts"], line.get("stage", 1) - 1
        accuracies = cursor.accuracies if stage == cursor.stage else ()
        cursor = Cursor(prompts, stage, line.get("drawn", {ALL: prompts}), accuracies)
        cursor = cursor.after_batch(None if line["reused"] else line["accuracy"])
    kls = [line["kl"] for line in steps if line["kl"] is not None or line["skipped"]]
    return {
        "cursor": asdict(cursor),
        "recent_kl": kls[-_KEPT_KLS:],
        "held_out": [(line["step"], held_out_score(line)) for line in evaluated],
    }


def recorded_digest(
    record: Record, config: Config, data: RunData, digest: DataDigest
) -> tuple[DataDigest, dict[str, list[Any]]]:
    """Return the digest that run.json has if the user's rows are unchanged, and any change.

    The first release hashed its rows after reading them by simpler rules: it knew no choices, class
    labels, columns in templates or totals. Those rules are applied here only to check that hash.
    The run goes on with `data`, and where that reads differently the change is recorded.
    """
    if record["format_version"] > 1:
        return digest, {}
    if record.get("reading", 1) > 1:
        return _second_digest(record, config, data, digest)
    first = digest
    if first.problems != record["data_hash"]:
        first = data_digest(_as_first_read(data))
    if first.problems != record["data_hash"]:
        first = data_digest(_as_first_read(_with_totals(config, data)))
    is_same = first == digest and not any(
        map(_has_new_parts, (data.train, *data.held_out.values()))
    )
    return first, {} if is_same else {"reading": ["the first release's rules", "today's"]}


def _second_digest(
    record: Record, config: Config, data: RunData, digest: DataDigest
) -> tuple[DataDigest, dict[str, list[Any]]]:
    """As `recorded_digest`, for the second release.

    It also hashed each column as written, so the rows are known however they are read.
    """
    change = {"reading": ["the second release's rules", "today's"]}
    if digest.problems == record["data_hash"]:
        splits = (data.train, *data.held_out.values())
        return digest, change if any(_has_blank_field(rows, config) for rows in splits) else {}
    columns = record.get("columns")
    if columns and (digest.columns == columns or _without_labelled(data).columns == columns):
        return DataDigest(record["data_hash"], columns), change
    return digest, {}


def _has_blank_field(problems: Sequence[Problem], config: Config) -> bool:
    """Whether only some rows have a template's column. The others' prompts then held its name."""
    return any(
        len({lookup(problem.columns, name) is MISSING for problem in problems}) > 1
        for name in fields(config.prompt_template or "")
    )


def _without_labelled(data: RunData) -> DataDigest:
    """Digest the data without the rows that the second release took for totals by their label."""

    def kept(problems: Sequence[Problem]) -> Iterator[Problem]:
        for after, problem in zip(reversed(range(len(problems))), problems, strict=True):
            label = str(next(filter(None, problem.columns.values()), ""))
            # A footnote may follow the totals.
            is_last = not after or (after == 1 and problems[-1].answer is None)
            if not (totals.LABEL.fullmatch(label) and (is_last or "sub" in label.lower())):
                yield problem

    held_out = {name: list(kept(rows)) for name, rows in data.held_out.items()}
    shown = data.demonstrations and Store(kept(data.demonstrations))
    return data_digest(RunData(Store(kept(data.train)), held_out, shown))


def _has_new_parts(problems: Sequence[Problem]) -> bool:
    """Whether any problem is put or graded in a way that the hash does not cover."""
    return any(problem.around or problem.marker or problem.also for problem in problems)


def _with_totals(config: Config, data: RunData) -> RunData:
    """Return the data with the rows of totals that the first release took for problems."""

    def is_on_disk(source: Any) -> bool:
        return isinstance(source, str) and Path(source).expanduser().exists()

    train, held_out = data.train, data.held_out
    if is_on_disk(config.data):
        train = train_split(open_source(config.data, config, stored_rows), config)
    source = config.data if config.eval_data is None else config.eval_data
    if held_out and is_on_disk(source):
        held_out = {None: held_out_split(open_source(source, config, stored_rows), config)}
    return RunData(train, held_out, data.demonstrations)


def _as_first_read(data: RunData) -> RunData:
    held_out = {name: list(map(_first_problem, rows)) for name, rows in data.held_out.items()}
    return RunData(Store(map(_first_problem, data.train)), held_out, data.demonstrations)


def _first_problem(problem: Problem) -> Problem:
    """Return what the first release made of the problem's row."""
    columns = problem.columns
    prompt_column, prompt = find_column(columns, _FIRST_PROMPT_COLUMNS)
    answer_column, answer = find_column(columns, _FIRST_ANSWER_COLUMNS)
    answer_columns = set(map(fold, columns)) & set(_FIRST_ANSWER_COLUMNS)
    is_beside_blank = answer_column == "solution" and len(answer_columns) > 1
    if is_beside_blank and _first_answer(answer) == str(answer).strip():
        answer = None
    if isinstance(prompt, list | tuple):
        prompt = list(prompt)
        if prompt_column == "messages" and prompt[1:] and prompt[-1].get("role") == "assistant":
            reply = prompt.pop()["content"]
            answer = reply if answer is None else answer
    return Problem(prompt, _first_answer(answer), problem.system, columns)


def _first_answer(value: Any) -> str | None:
    if isinstance(value, list):
        return ", ".join(filter(None, map(_first_answer, value))) or None
    if isinstance(value, float):
        return f"{Decimal(str(value)).normalize():f}" if math.isfinite(value) else None
    if isinstance(value, Decimal):
        return f"{value:f}"
    return None if value is None else marked_answer(str(value))
