"""The commands. None imports a tensor framework until it loads a model."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from groupwise import checking, training
from groupwise.cli import SUMMARIES
from groupwise.cli.data import READING, data
from groupwise.cli.options import Parser
from groupwise.config import (
    Config,
    ModelOptions,
    PromptOptions,
    RewardOptions,
    SamplingOptions,
    TagOptions,
)
from groupwise.data.columns import find_column, remap
from groupwise.data.files import read_file
from groupwise.data.order import fixed_subset
from groupwise.data.problems import held_out_problems, to_messages, to_problem
from groupwise.data.sources import open_source
from groupwise.errors import UsageError
from groupwise.evaluation import answer_budget, evaluate
from groupwise.recipe import IN_MEMORY, configure, shipped_recipes
from groupwise.records import Completion, Group, Problem
from groupwise.rewards.rubric import Rubric, mean
from groupwise.rollouts import Rollouts
from groupwise.runs.display import Display, printable
from groupwise.runs.folder import Run, is_run, to_json
from groupwise.runs.report import is_report, write_report
from groupwise.runs.summary import describe_evaluation

_GRADING = (*RewardOptions.model_fields, *TagOptions.model_fields)
_SAMPLING = (
    *ModelOptions.model_fields,
    *PromptOptions.model_fields,
    *SamplingOptions.model_fields,
    "memory_limit",
)
_SAMPLING_HELP = {
    "model": "A run's folder or its best/, whose prompt settings become the defaults; a Hub name; "
    "or a folder.",
    "max_completion_length": "The most tokens in an answer. Default: as in a run's evaluations.",
}


def train(argv: Sequence[str]) -> None:
    training.train(_read_recipe("train", argv))


def check(argv: Sequence[str]) -> None:
    checking.check(_read_recipe("check", argv))


def _read_recipe(command: str, argv: Sequence[str]) -> Config:
    parser = Parser(
        command,
        "[RECIPE.yaml] [flags] [key=value ...]",
        f"{SUMMARIES[command]} Flags override the recipe, which is a YAML file or one of: "
        f"{', '.join(shipped_recipes())}.",
    )
    parser.add_options(Config.model_fields)
    _, options, words = parser.read(argv)
    recipe = words.pop(0) if words and ("=" not in words[0] or Path(words[0]).exists()) else None
    parser.refuse_extra(words)
    return configure(recipe, options)


def report(argv: Sequence[str]) -> None:
    parser = Parser("report", "RUN [RUN ...] [--output FILE]", SUMMARIES["report"])
    parser.add_argument(
        "--output", metavar="FILE", help="Default: a single run's report.html, or comparison.html."
    )
    own, _, words = parser.read(argv)
    if not words:
        parser.error("report needs the folder of a run")
    runs = [Run(Path(word).expanduser()) for word in words]
    default = "comparison.html" if runs[1:] else runs[0].path / "report.html"
    path = Path(own.output or default).expanduser()
    if path.exists() and path != runs[0].path / "report.html" and not is_report(path):
        raise UsageError(f"{path} exists, and is not a Groupwise report. Give another --output.")
    try:
        write_report(runs, path)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Give another --output."
        ) from error
    print(printable(str(path)))


def evaluate_model(argv: Sequence[str]) -> None:
    parser = Parser("eval", "--model MODEL|RUN --data DATA [flags]", SUMMARIES["eval"])
    parser.add_argument("--samples", type=int, default=1, metavar="K", help="Answers per problem.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_options(
        (*_SAMPLING, *_GRADING, *READING, "data", "eval_split", "eval_size"),
        **_SAMPLING_HELP,
        data="A file, a folder of splits or a Hub name. Default: a run's held-out data.",
        temperature="Default: greedy for one sample, else the run's, or 1.",
        eval_size="Take a fixed subset of this many problems. Default: all.",
    )
    own, options, words = parser.read(argv)
    parser.refuse_extra(words)
    if "data" in options:
        # How a run's own data was read says nothing about this.
        afresh = {name: getattr(Config(), name) for name in ("eval_split", *READING)}
        options = afresh | {"eval_data": options["data"]} | options
    config = _sampling_config({"eval_size": None} | options, greedy=own.samples == 1)
    if own.samples < 1 or (own.samples > 1 and config.temperature == 0):
        raise UsageError("--samples must be 1, or more than 1 at a temperature above 0.")

    problems = fixed_subset(_evaluation_problems(config), config.eval_size)
    if any(str(reward).startswith(IN_MEMORY) for reward in config.rewards):
        print("The run's rewards were Python objects, so only accuracy is scored.", file=sys.stderr)
        config = config.replace(rewards="accuracy", reward_weights=None)
    rubric = Rubric(config)
    if rubric.only_accuracy and all(problem.answer is None for problem in problems):
        raise UsageError("No problem has an answer. Add an answer column, or give --rewards.")
    with redirect_stdout(sys.stderr), Display(stderr=True) as display:
        display.phase("Loading the model")
        rollouts = Rollouts(config, training=False)
        figures = evaluate(
            rollouts,
            rubric,
            rollouts.prompts(problems, drop_long=True),
            answer_budget(config),
            samples=own.samples,
            temperature=config.temperature,
            progress=display.phase("Evaluating"),
        ).figures()
    settings = {"samples": own.samples, "temperature": config.temperature}
    print(to_json(figures | settings) if own.json else describe_evaluation(figures))


def generate(argv: Sequence[str]) -> None:
    parser = Parser("generate", '--model MODEL|RUN [flags] "prompt"', SUMMARIES["generate"])
    parser.add_options(_SAMPLING, **_SAMPLING_HELP, temperature="Default: 0, which is greedy.")
    _, options, words = parser.read(argv)
    if len(words) != 1:
        parser.error(f"generate takes one prompt, in quotes, but got {len(words)}")
    problem = to_problem(words[0], "The command")
    config = _sampling_config(options, greedy=True)
    with Display(stderr=True) as display:
        display.phase("Loading the model")
        rollouts = Rollouts(config, training=False)
        (group,) = rollouts.sample(
            rollouts.prompts([problem]),
            count=1,
            temperature=config.temperature,
            max_tokens=answer_budget(config),
            progress=display.phase("Writing"),
        )
    (completion,) = group.completions
    print(printable(group.prefill + completion.text))
    if completion.truncated:
        print(
            f"Cut off at {len(completion.ids)} tokens: see --max-completion-length.",
            file=sys.stderr,
        )


def score(argv: Sequence[str]) -> None:
    parser = Parser(
        "score",
        "FILE [--rewards ...] [--json]",
        f"{SUMMARIES['score']} Each row has a `completion`, and usually an `answer`.",
    )
    parser.add_argument("--json", action="store_true", help="Print a JSON object for each row.")
    parser.add_options((*_GRADING, *READING))
    own, options, words = parser.read(argv)
    if not words:
        parser.error("score needs a file")
    parser.refuse_extra(words[1:])
    config = Config(**options)
    rows = (remap(row, config.columns) for row in read_file(Path(words[0]), config))
    groups = [_written_group(row, where) for where, row in rows]
    if not groups:
        raise UsageError(f"{words[0]} has no rows. Add some, each with a completion.")
    with redirect_stdout(sys.stderr), Display(stderr=True):  # A reward may print.
        scores = [group[0] for group in Rubric(config).score(groups)]

    def shown(value: float | None) -> str:
        return "not judged" if value is None else f"{value:.4g}"

    for number, each in enumerate(scores, 1):
        if own.json:
            print(to_json({"reward": each.reward, "rewards": each.rewards}))
        else:
            parts = ", ".join(f"{name} {shown(value)}" for name, value in each.rewards.items())
            print(printable(f"Row {number}: {shown(each.reward)} ({parts}); read {each.answer!r}"))
    if not own.json:
        print(f"Mean of {len(scores)} rows: {shown(mean(each.reward for each in scores))}")


def _sampling_config(options: dict[str, Any], *, greedy: bool) -> Config:
    """The command line over a run's own settings, if `model` names a run."""
    if "max_completion_length" in options:
        options["eval_max_completion_length"] = options["max_completion_length"]
    if "rewards" in options:
        options.setdefault("reward_weights", None)
    base = Config()
    folder = Path(options.get("model") or "").expanduser()
    run = Run(folder.parent if folder.name == "best" and not is_run(folder) else folder)
    if options.get("model") and is_run(run.path):
        del options["model"]
        kind = "model" if run.config.tuning == "full" else "adapter"
        result = getattr(run, kind) if folder == run.path else run.best
        # Where and how it was trained has no bearing on running it now.
        here = {"device": "auto", "dtype": "auto", "memory_limit": None, "tuning": "lora"}
        base = run.config.replace(**{kind: result}, tokenizer=result, **here)
    config = base.replace(**({"temperature": 0} if greedy else {}) | options)
    if config.temperature == 0 and {"top_k", "top_p"} & options.keys():
        raise UsageError("--top-k and --top-p do nothing when greedy. Give --temperature too.")
    return config


def _evaluation_problems(config: Config) -> list[Problem]:
    if config.eval_data is not None:
        return held_out_problems(open_source(config.eval_data, config), config.eval_split)
    splits = open_source(config.data, config) if config.data else {}
    if not splits.keys() - {None, config.train_split}:
        raise UsageError("There is nothing held out to evaluate on. Give --data.")
    return held_out_problems(splits, config.eval_split)


def _written_group(row: Any, where: str) -> Group:
    """A row that holds a completion, as if that had just been sampled."""
    problem = to_problem(row, where, needs_prompt=False)
    _, text = find_column(problem.columns, ("completion",))
    if isinstance(text, list):
        text = to_messages(text, where)[-1]["content"]
    if not isinstance(text, str):
        raise UsageError(f'{where} has no completion. Put the text to score under "completion".')
    cut_off = problem.columns.get("finish_reason") == "length"
    completion = Completion((), (), (), "length" if cut_off else "stop", 0, text)
    return Group(problem, (), (completion,), str(problem.columns.get("prefill") or ""))


COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "train": train,
    "check": check,
    "eval": evaluate_model,
    "generate": generate,
    "score": score,
    "report": report,
    "data": data,
}
