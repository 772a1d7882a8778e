"""`groupwise train` and `groupwise check`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from groupwise.cli import SUMMARIES
from groupwise.cli.evaluate import describe_test
from groupwise.cli.parser import Parser
from groupwise.compat import translate
from groupwise.compat.dialect import Plan, respelled
from groupwise.config import Config
from groupwise.config.recipe import shipped_recipes
from groupwise.errors import printable
from groupwise.runs.rounds import as_next_round
from groupwise.system.placement import Placement
from groupwise.training import train as training
from groupwise.training.check import dry_run


def train(argv: Sequence[str]) -> None:
    plan = _read_plan("train", argv)
    with respelled(plan.spellings):
        if plan.trains:
            training.train(plan.config)
        place = Placement.from_environment()
        if plan.test and not (place and place.rank):
            print(f"Test    {describe_test(plan.test())}")


def check(argv: Sequence[str]) -> None:
    plan = _read_plan("check", argv)
    if not plan.listing:
        with respelled(plan.spellings):
            dry_run(plan.config, argv)


def _read_plan(command: str, argv: Sequence[str]) -> Plan:
    """Return what the command line asks for, and print how other tools' settings were read."""
    parser = Parser(
        command,
        "[RECIPE.yaml] [flags] [key=value ...]",
        f"{SUMMARIES[command]} Flags override the recipe, which is a YAML file or one of: "
        f"{', '.join(shipped_recipes())}.",
    )
    parser.add_options(Config.model_fields)
    parser.add_trust()
    parser.add_foreign(translate.TRAIN_FLAGS)
    flags, options, words = parser.read(argv)
    is_trusted = options.pop("trust", False)
    recipe = words.pop(0) if words and ("=" not in words[0] or Path(words[0]).exists()) else None
    parser.refuse_extra(words)
    if options.get("wandb_project"):  # On a command line, naming a project is asking for it.
        options.setdefault("trackers", "wandb")
    plan = translate.plan_of(recipe, list(flags.foreign.values()), options)
    for line in [*plan.listing, *(f"Flags   {note}" for note in plan.notes)]:
        print(printable(line))
    return replace(plan, config=as_next_round(plan.config, is_trusted=is_trusted))
