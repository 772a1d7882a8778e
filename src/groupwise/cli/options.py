"""Flags and `key=value` words, derived from the config schema."""

import argparse
import re
from collections.abc import Collection, Sequence
from typing import Any, NoReturn, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from groupwise.config import SECTIONS, Config, choices
from groupwise.config.recipe import option_name, parse_yaml
from groupwise.errors import UsageError, suggestion

_ASSIGNMENT = re.compile(r"([A-Za-z][\w.-]*)=(.*)", re.DOTALL)


class Parser(argparse.ArgumentParser):
    """Takes the named options of the schema, beside any arguments of a command's own."""

    def __init__(self, command: str, usage: str, description: str) -> None:
        name = f"groupwise {command}"
        super().__init__(name, f"{name} {usage}", description, allow_abbrev=False)
        self._options: Collection[str] = ()
        self.foreign: Collection[str] = ()
        """Other tools' names, which are taken before this reads. A typing slip may be of one."""

    def add_options(self, names: Collection[str], **helps: str) -> None:
        self._options = names
        for section in SECTIONS:
            group = self.add_argument_group(section.__doc__)
            for name, field in section.model_fields.items():
                if name in names:
                    text = helps.get(name) or describe(field)
                    how = {"dest": name, "default": argparse.SUPPRESS, **_flag_style(name, field)}
                    group.add_argument(flag(name), help=text.replace("%", "%%"), **how)
                    if field.annotation == bool | None:  # For name=null.
                        how |= {"action": "store_const", "const": None, "help": argparse.SUPPRESS}
                        group.add_argument(flag(f"auto_{name}"), **how)

    def read(self, argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any], list[str]]:
        """The command's own arguments, the options that were given, and the other words."""
        argv = _with_states(argv) if self.foreign else argv  # Elsewhere, "true" may be a prompt.
        end = argv.index("--") if "--" in argv else len(argv)
        own, words = self.parse_known_args([self._as_flag(argv, i) for i in range(end)])
        for word in words:
            if re.match(r"--?[A-Za-z]\S*$", word):
                self._refuse(word.partition("=")[0])
        given = {name: _value(name, v) for name, v in vars(own).items() if name in self._options}
        return own, given, [*words, *argv[end + 1 :]]

    def _as_flag(self, argv: Sequence[str], index: int) -> str:
        """Spell `--a_b` and `a_b=value` as argparse knows them, so that the last one wins."""
        word = argv[index]
        if word.startswith("--") and " " not in (name := word.partition("=")[0]):
            field = Config.model_fields.get(option_name(name[2:]))
            if not (field and _is_switch(field) and "=" in word):
                return name.replace("_", "-") + word[len(name) :]
            word = word[2:]
        before = (
            self._option_string_actions.get(argv[index - 1].replace("_", "-")) if index else None
        )
        is_value = before is not None and before.nargs is None
        match = _ASSIGNMENT.fullmatch(word)
        if is_value or not match or option_name(match[1]) not in self._options:
            return word
        name, value = option_name(match[1]), match[2]
        if not _is_switch(Config.model_fields[name]):
            return f"{flag(name)}={value}"
        kind: Any = Config.model_fields[name].annotation
        try:
            state = TypeAdapter(kind).validate_python(None if value == "null" else value)
        except ValidationError:
            raise UsageError(f"{name} cannot be {value!r}. Give true or false.") from None
        return flag({True: name, False: f"no_{name}", None: f"auto_{name}"}[state])

    def refuse_extra(self, words: Sequence[str]) -> None:
        for word in words:
            if match := _ASSIGNMENT.fullmatch(word):
                self._refuse(match[1])
            self.error(f"unexpected argument {word!r}")

    def _refuse(self, spelling: str) -> NoReturn:
        known = [*self._options, *self.foreign]
        if spelling.startswith("-"):
            known = [*self._option_string_actions, *map(flag, self.foreign)]
        hint = suggestion(spelling, known)
        raise UsageError(
            f"{self.prog} has no option {spelling}.{hint or f' See {self.prog} --help.'}"
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def _with_states(argv: Sequence[str]) -> list[str]:
    """With `--switch true` as one word."""
    words: list[str] = []
    for word in argv:
        is_flag = words and words[-1].startswith("--")
        field = Config.model_fields.get(option_name(words[-1][2:])) if is_flag else None
        if field and _is_switch(field) and word.lower() in ("true", "false"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def describe(field: FieldInfo) -> str:
    """An option's description with its default, for `--help` and the reference page."""
    text = " ".join((field.description or "").split())
    default = field.default
    if default in (None, [], {}):
        return text
    shown = ",".join(default) if isinstance(default, list) else default
    shown = str(shown).lower() if isinstance(shown, bool) else shown
    return f"{text} Default: {shown}."


def _is_switch(field: FieldInfo) -> bool:
    return bool in (field.annotation, *get_args(field.annotation))


def _flag_style(name: str, field: FieldInfo) -> dict[str, Any]:
    if _is_switch(field):
        return {"action": argparse.BooleanOptionalAction}
    metavar = "|".join(choices(field)) or name.rpartition("_")[2].upper()
    return {"action": "append" if name == "stop" else "store", "metavar": metavar}


def _value(name: str, given: Any) -> Any:
    """Text stays text, for the schema to convert. Only null, lists and mappings are read here."""
    field = Config.model_fields[name]
    if not isinstance(given, str):
        return given
    if given == "null":
        return None
    kinds = {get_origin(kind) for kind in (field.annotation, *get_args(field.annotation))}
    if dict in kinds or (list in kinds and given.startswith("[")):
        return parse_yaml(given, flag(name))
    return given
