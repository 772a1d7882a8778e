"""Write the manual's generated pages from the source: `python -m groupwise.cli.reference docs`."""

import argparse
import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import groupwise
from groupwise.cli import SUMMARIES
from groupwise.cli.data import ACTIONS
from groupwise.cli.main import entry_point
from groupwise.cli.parser import Parser, describe
from groupwise.config import SECTIONS, Config, choices

_GENERATED = "<!-- Generated from src/groupwise/ by `make docs`. -->"

_OPTIONS = f"""\
# Options

{_GENERATED}

An option has one name everywhere: `group_size: 4` in a recipe, `--group-size 4`, `--group_size 4`
or `group_size=4` on the command line, and `group_size=4` in Python. The command line overrides the
recipe, which overrides the defaults. Paths are relative to the working folder.

On the command line, a list is written with commas, `null` unsets an option, and a switch is
`--resume`, `--no-resume` or `resume=true`.
"""

_COMMANDS = f"""\
# Commands

{_GENERATED}

`groupwise COMMAND --help` prints a command's flags. Many commands also take [options](options.md),
which mean the same on the command line, in a recipe and in Python.

The exit status is 0 for success. It is 2 for a mistake in the input, a collapse or a runaway KL,
with a message and no traceback. It is 1 for anything else.
"""

_API = f"""\
# Python API

{_GENERATED}

These are the public names of the `groupwise` package. Its submodules, and members that are not
listed here, are internal. [Using Python](python.md) has examples.
"""

_PUBLIC_MEMBERS = {
    "train": "",
    "evaluate": "",
    "generate": "",
    "Run": "path config metrics evaluations summary adapter model best export",
    "Config": "replace",
    "UsageError": "",
    "Trainer": "config step generate update save",
    "Group": "problem prompt_ids completions",
    "Completion": "text ids logprobs loss_mask finish_reason truncated policy_version "
    "sampler_logprobs",
    "Sandbox": "run run_joined",
    "Task": "name instruction components runs_code consults grade prompt lacks rows demonstrate "
    "consult",
    "Component": "weight merit low high question needs_judge",
    "Example": "problem answer columns",
    "Case": "example response truncated auxiliary final_answer is_right run",
    "Grade": "marks correct answer",
}
"""Each name in `groupwise.__all__`, in the page's order, with its public members."""


def pages() -> dict[str, str]:
    """Return the text of each generated page, by its file name."""
    writers = {"options.md": _options, "commands.md": _commands, "api.md": _api}
    return {name: "\n".join(write()) for name, write in writers.items()}


def _options() -> Iterator[str]:
    yield _OPTIONS
    for section in SECTIONS:
        yield from (f"## {section.__doc__}", "", "| Option | Meaning |", "|---|---|")
        for name, field in section.model_fields.items():
            values = ", ".join(f"`{choice}`" for choice in choices(field))
            yield f"| `{name}` | {f'One of {values}. ' if values else ''}{describe(field)} |"
        yield ""


def _commands() -> Iterator[str]:
    yield _COMMANDS
    yield from ("| Command | Purpose |", "|---|---|")
    yield from (f"| [`{name}`](#{name}) | {summary} |" for name, summary in SUMMARIES.items())
    yield ""
    for name, summary in SUMMARIES.items():
        yield f"## {name}\n"
        if name == "data":
            yield f"{summary}\n"
            for action, command in ACTIONS.items():
                yield f"### data {action}\n"
                yield from _command(_parser_of(command))
        else:
            yield from _command(_parser_of(entry_point(name)))


def _parser_of(command: Callable[[list[str]], object]) -> Parser:
    """Return the parser that a command builds, and stop the command as it begins to read."""
    with mock.patch.object(Parser, "read", autospec=True, side_effect=StopIteration) as read:
        try:
            command([])
        except StopIteration:
            parser: Parser = read.call_args.args[0]
            return parser
    raise TypeError(f"{command} reads no arguments")


def _command(parser: Parser) -> Iterator[str]:
    yield f"```text\n{parser.usage}\n```\n\n{parser.description}\n"
    if flags := [_flag_row(action) for action in parser.own_flags()]:
        yield from ("| Flag | Meaning |", "|---|---|", *flags, "")
    options = [f"`{name}`" for name in Config.model_fields if name in parser.options]
    if len(options) == len(Config.model_fields):
        yield "It takes every [option](options.md).\n"
    elif options:
        yield f"It takes these [options](options.md): {', '.join(options)}.\n"


def _flag_row(action: argparse.Action) -> str:
    names = action.metavar or action.dest.upper()
    value = "" if action.nargs == 0 else f" {names if isinstance(names, str) else ' '.join(names)}"
    values = ", ".join(f"`{choice}`" for choice in action.choices or ())
    meaning = f"{f'One of {values}. ' if values else ''}{action.help or ''}".replace("%%", "%")
    return f"| `{action.option_strings[0]}{value}` | {meaning.strip()} |"


def _api() -> Iterator[str]:
    yield _API
    for name in sorted(groupwise.__all__, key=list(_PUBLIC_MEMBERS).index):
        public = getattr(groupwise, name)
        yield f"## {name}\n"
        if inspect.isfunction(public):
            yield _signature(f"groupwise.{name}", public)
        elif name in ("Run", "Trainer", "Sandbox"):  # The others are records, made of their fields.
            yield _signature(f"groupwise.{name}", public.__init__)
        yield f"{inspect.getdoc(public)}\n"
        members = {m: getattr(public, m, None) for m in _PUBLIC_MEMBERS[name].split()}
        methods = {m: value for m, value in members.items() if inspect.isfunction(value)}
        if attributes := [_attribute_row(public, m) for m in members if m not in methods]:
            yield from ("| Attribute | Type | Meaning |", "|---|---|---|", *attributes, "")
        for member, method in methods.items():
            yield f"### {name}.{member}\n\n{_signature(member, method)}\n{inspect.getdoc(method)}\n"


def _source_tree(code: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]


def _signature(name: str, function: Callable[..., Any]) -> str:
    """Return a code block with the signature as the source spells it, without `self`."""
    node = _source_tree(function)
    node.args.args = [argument for argument in node.args.args if argument.arg != "self"]
    returns = "" if node.name == "__init__" else f" -> {ast.unparse(node.returns)}"
    arguments = ast.unparse(node.args).replace("=", " = ")
    if len(name + arguments + returns) > 80:
        each = re.split(r", (?=\*|/|\w+:)", arguments)
        arguments = "".join(f"\n    {argument}," for argument in each) + "\n"
    return f"```text\n{name}({arguments}){returns}\n```\n"


def _attribute_row(owner: type, name: str) -> str:
    kind, meaning = _attribute(owner, name)
    kinds = " or ".join(f"`{part}`" for part in kind.split(" | "))  # A bar would end the cell.
    return f"| `{name}` | {kinds} | {' '.join(meaning.split())} |"


def _attribute(owner: type, name: str) -> tuple[str, str]:
    """Return the type and the docstring of a property, or of an annotated assignment."""
    if isinstance(found := getattr(owner, name, None), property):
        return ast.unparse(_source_tree(found.fget).returns), inspect.getdoc(found) or ""
    for base in owner.__mro__:
        if not base.__module__.startswith("groupwise"):
            continue
        for scope in ast.walk(_source_tree(base)):
            body = scope.body if isinstance(scope, ast.ClassDef | ast.FunctionDef) else []
            for node, after in pairwise([*body, None]):
                if isinstance(node, ast.AnnAssign) and _assigned(node) == name:
                    text = after.value if isinstance(after, ast.Expr) else None
                    meaning = str(text.value) if isinstance(text, ast.Constant) else ""
                    return ast.unparse(node.annotation), meaning
    raise AttributeError(f"{owner.__name__} declares no attribute {name}")


def _assigned(node: ast.AnnAssign) -> str:
    return ast.unparse(node.target).removeprefix("self.")


if __name__ == "__main__":
    for file_name, page in pages().items():
        Path(sys.argv[1], file_name).write_text(page, "utf-8")
