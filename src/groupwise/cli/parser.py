"""The command-line parser, whose flags and `key=value` words come from the config schema."""

import argparse
import copy
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from groupwise.compat.flags import ForeignFlags, Setting
from groupwise.config import SECTIONS, Config, Trait, choices
from groupwise.config.recipe import option_name, parse_yaml
from groupwise.errors import UsageError, suggestion

_ASSIGNMENT = re.compile(r"([A-Za-z][\w.-]*)=(.*)", re.DOTALL)
_SWITCH_VALUE = re.compile("true|false|yes|no|on|off|1|0|null", re.IGNORECASE)
_NO_LIST_ITEM = re.compile(r"=|\.ya?ml$")
"""Matches a `key=value` word or a recipe, either of which may follow a list's items."""


class Parser(argparse.ArgumentParser):
    """Takes a command's own flags, options of the schema, and other tools' flags.

    Any flag may be spelled with underscores. An option or another tool's flag may also be given as
    a `key=value` word. If one is given twice, in whichever form, the last holds.
    """

    def __init__(self, command: str, usage: str, description: str) -> None:
        name = f"groupwise {command}"
        super().__init__(
            name, f"{name} {usage}", description, formatter_class=_Help, allow_abbrev=False
        )
        self.options: Collection[str] = ()
        self._foreign: Collection[str] = ()
        # Parsing stops at each plain word, so that words and flags are seen in their order.
        self.add_argument("remainder", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        return super().add_argument(*_both_spellings(*names), **settings)

    def add_options(self, names: Collection[str], **helps: str) -> None:
        """Accept the named options of the schema. `helps` replaces their descriptions."""
        self.options = names
        for section in SECTIONS:
            group = self.add_argument_group(section.__doc__)
            for name, field in section.model_fields.items():
                if name not in names:
                    continue
                is_switch = _is_switch(field)
                flags = [flag(name), flag(f"no_{name}")] if is_switch else [flag(name)]
                group.add_argument(
                    *_both_spellings(*flags),
                    action=_Switch if is_switch else _Value,
                    dest=name,
                    metavar="|".join(choices(field)) or name.rpartition("_")[2].upper(),
                    help=(helps.get(name) or describe(field)).replace("%", "%%"),
                )

    def add_trust(self) -> None:
        """Accept --trust, which `read` also passes on among the options."""
        self.add_argument(
            "--trust",
            action="store_true",
            help="Allow the code, commands and servers that a run's config.yaml names, now and "
            "later. A run that you trained in that folder needs none.",
        )

    def add_foreign(self, foreign: ForeignFlags) -> None:
        """Accept other tools' flags, which `--help` does not list."""
        self._foreign = foreign.names
        for name in foreign.names:
            action = (
                _Switch if name in foreign.switches else _List if name in foreign.lists else _Value
            )
            short = [foreign.short[name]] if name in foreign.short else []
            self.add_argument(flag(name), *short, action=action, dest=name, help=argparse.SUPPRESS)

    def own_flags(self) -> list[argparse.Action]:
        """Return the flags that `--help` lists, other than itself and the schema's options."""
        listed = (action for action in self._actions if action.help != argparse.SUPPRESS)
        return [action for action in listed if action.dest not in ("help", *self.options)]

    def read(self, argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any], list[str]]:
        """Return the command's own flags, the options that were given, and the other words.

        The first of these has other tools' settings under `foreign`, by name. All that follows
        `--` is a plain word.
        """
        end = argv.index("--") if "--" in argv else len(argv)
        flags = self._parse_in_order(argv[:end])
        flags.foreign = {}
        options: dict[str, Any] = {"trust": True} if getattr(flags, "trust", False) else {}
        words = []
        for item in map(self._as_setting, flags.given):
            if isinstance(item, str):
                words.append(item)
            elif item.name in self._foreign:
                flags.foreign[item.name] = item
            elif item.name == "stop":  # A stop string may hold a comma, so the flag is repeated.
                options.setdefault("stop", []).append(item.value)
            else:
                options[item.name] = _option_value(item.name, item.value)
        return flags, options, [*words, *argv[end + 1 :]]

    def refuse_extra(self, words: Sequence[str]) -> None:
        """Raise `UsageError` if there are any `words`, for which the command has no use."""
        for word in words:
            if match := _ASSIGNMENT.fullmatch(word):
                self._refuse_unknown(match[1])
            self.error(f"unexpected argument {word!r}")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def _parse_in_order(self, argv: Sequence[str]) -> argparse.Namespace:
        """Return the command's own flags, with all settings and words in order under `given`."""
        flags = argparse.Namespace(given=[])
        while True:
            flags.remainder = []
            flags, unknown = self.parse_known_args(argv, flags)
            for word in unknown:
                if re.match(r"--?[A-Za-z]\S*$", word):  # Another, such as -2+3, may be a prompt.
                    self._refuse_unknown(word.partition("=")[0])
            flags.given += [*unknown, *flags.remainder[:1]]
            if not (argv := flags.remainder[1:]):
                return flags

    def _as_setting(self, item: Setting | str) -> Setting | str:
        """Return a `key=value` word with a known key as a setting, and anything else unchanged."""
        if isinstance(item, str) and (match := _ASSIGNMENT.fullmatch(item)):
            name = option_name(match[1])
            if name in self.options or name in self._foreign:
                return Setting(name, match[2], match[1])
        return item

    def _refuse_unknown(self, spelling: str) -> NoReturn:
        known = [*self.options, *self._foreign]
        if spelling.startswith("-"):
            known = [name for name in self._option_string_actions if "_" not in name]
        hint = suggestion(spelling, known) or f" See {self.prog} --help."
        raise UsageError(f"{self.prog} has no option {spelling}.{hint}")


class _Value(argparse.Action):
    """A flag with one value. It adds a `Setting` to the namespace's `given`."""

    words: str | None = None
    """How many words argparse hands to the action, as `nargs`."""

    def __init__(self, option_strings: Sequence[str], dest: str, **settings: Any) -> None:
        super().__init__(option_strings, dest, self.words, default=argparse.SUPPRESS, **settings)

    def __call__(
        self, parser: Any, namespace: Any, values: Any, option_string: str | None = None
    ) -> None:
        spelling = option_string or self.dest
        value, spare_words = self.split(values, spelling)
        namespace.given += [Setting(self.dest, value, spelling), *spare_words]

    def split(self, values: Any, spelling: str) -> tuple[str, list[str]]:
        """Return the flag's value, and the words that follow the flag but are not for it."""
        return values, []


class _Switch(_Value):
    """`--name`, `--no-name`, or `--name false` as TRL has it."""

    words = "?"

    def split(self, values: str | None, spelling: str) -> tuple[str, list[str]]:
        is_negated = option_name(spelling[2:]) != self.dest
        if values is not None and not is_negated and _SWITCH_VALUE.fullmatch(values):
            return values, []
        return "false" if is_negated else "true", [] if values is None else [values]


class _List(_Value):
    """A flag with several values, which it joins with commas."""

    words = "+"

    def split(self, values: list[str], spelling: str) -> tuple[str, list[str]]:
        ends = (index for index in range(1, len(values)) if _NO_LIST_ITEM.search(values[index]))
        end = next(ends, len(values))
        return ",".join(values[:end]), values[end:]


class _Help(argparse.HelpFormatter):
    """Lists a flag in one spelling, and a switch without its optional value."""

    def _format_action_invocation(self, action: argparse.Action) -> str:
        shown = copy.copy(action)
        shown.option_strings = [name for name in action.option_strings if "_" not in name]
        shown.nargs = 0 if isinstance(action, _Switch) else action.nargs
        return super()._format_action_invocation(shown)


def absolute_path(text: str) -> Path:
    """Return a flag's path in a form that holds even if the user's code changes directory."""
    return Path(text).expanduser().absolute()


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def describe(field: FieldInfo) -> str:
    """Return an option's description with its default, for `--help` and the reference page."""
    text = " ".join((field.description or "").split())
    default = field.default
    if Trait.CHOSEN in field.metadata:
        return f"{text} Default: chosen for the job{f', or {default}' * (default is not None)}."
    if default in (None, [], {}):
        return text
    shown = ",".join(default) if isinstance(default, list) else default
    shown = str(shown).lower() if isinstance(shown, bool) else shown
    return f"{text} Default: {shown}."


def _both_spellings(*names: str) -> list[str]:
    """Return the names, and each long flag among them again with underscores."""
    underscored = (f"--{option_name(name[2:])}" for name in names if name.startswith("--"))
    return list(dict.fromkeys([*names, *underscored]))


def _is_switch(field: FieldInfo) -> bool:
    return bool in (field.annotation, *get_args(field.annotation))


def _option_value(name: str, text: str) -> Any:
    """Return null, a switch, a list or a mapping as a value. Other text is left to the schema."""
    field = Config.model_fields[name]
    value = None if text == "null" else text
    if _is_switch(field):
        annotation: Any = field.annotation
        try:
            return TypeAdapter(annotation).validate_python(value)
        except ValidationError:
            raise UsageError(f"{name} cannot be {text!r}. Give true or false.") from None
    kinds = {get_origin(kind) for kind in (field.annotation, *get_args(field.annotation))}
    if value is not None and (dict in kinds or (list in kinds and text.startswith("["))):
        return parse_yaml(text, flag(name))
    return value
