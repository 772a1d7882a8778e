"""A dialect is another tool's settings, as tables. A translation turns them into our options."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from pydantic import ConfigDict, PositiveInt, TypeAdapter, ValidationError

from groupwise.compat.flags import Setting
from groupwise.config import Config
from groupwise.config.presets import overridden
from groupwise.errors import UsageError, suggestion

T = TypeVar("T")

COUNT: TypeAdapter[int] = TypeAdapter(PositiveInt)
SWITCH = TypeAdapter(bool)
TEXT = TypeAdapter(str, config=ConfigDict(coerce_numbers_to_str=True))


@dataclass(frozen=True)
class Plan:
    """What a `train` command asks for."""

    config: Config
    notes: Sequence[str] = ()
    """Lines that tell the user how another tool's settings were read."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The user's spelling of each of our options that was set by another name."""
    trains: bool = True
    test: Callable[[], Config] | None = None
    """Returns the config to evaluate after training. It is called once the weights exist."""
    listing: Sequence[str] = ()
    """Lines to print in place of a run, as for --list-reward-functions."""


@dataclass(frozen=True)
class Dialect:
    """Another tool's settings. Each table is keyed by that tool's names, with underscores."""

    tool: str
    translate: Callable[["Translation"], Plan]
    """Translates the settings that need more than a table, and returns the plan."""
    translated: Collection[str]
    """The settings that `translate` reads."""
    renames: Mapping[str, str]
    """Our option for each setting that differs from it only in name."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The tool's main name for each setting that has two."""
    no_effect: Mapping[str, str] = field(default_factory=dict)
    """For each setting that Groupwise has no use for, the reason that the user is given."""
    only: Mapping[str, tuple[Collection[Any], str]] = field(default_factory=dict)
    """For each fixed setting, the values that Groupwise accepts, and the remedy for any other."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The tool's defaults, by the names of its settings or of our options."""
    defaults_with: str | None = None
    """The setting that shows a whole command to be that tool's. Without it, our defaults hold."""
    switches: Collection[str] = ()
    """The settings that need no value on a command line."""
    spell: Callable[[str], str] = str
    """Returns a setting's name as the tool's users write it, for one that was not given."""

    @property
    def names(self) -> set[str]:
        return {*self.translated, *self.renames, *self.aliases, *self.no_effect, *self.only}


class Translation:
    """One command's settings in a dialect, as they are turned into a config.

    A setting becomes options in the layer where it was given, so the command line still overrides
    the recipe, which overrides the defaults.
    """

    def __init__(
        self,
        dialect: Dialect,
        settings: Sequence[Setting],
        recipe: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        self._dialect, self._recipe, self._command = dialect, dict(recipe), dict(options)
        self._defaults = {k: v for k, v in dialect.defaults.items() if k in Config.model_fields}
        self._given: dict[str, Setting] = {}
        self._spellings: dict[str, str] = {}
        self._notes = [f"Read as {dialect.tool}'s, with its defaults."] if dialect.defaults else []
        for name in sorted(recipe.keys() - Config.model_fields.keys()):
            hint = suggestion(name, [*dialect.names, *Config.model_fields]) or " Leave it out."
            raise UsageError(f"The recipe's {name!r} has no meaning here.{hint}")
        for setting in sorted(settings, key=lambda given: not given.in_file):
            self._accept(setting)
        self._apply_tables()

    def _accept(self, setting: Setting) -> None:
        name = self._dialect.aliases.get(setting.name, setting.name)
        if (rival := self._given.pop(name, None)) and rival.in_file == setting.in_file:
            raise UsageError(f"{rival.spelling} and {setting.spelling} are the same. Give one.")
        if setting.value not in (None, "null"):
            self._given[name] = setting

    def _apply_tables(self) -> None:
        dialect = self._dialect
        for name, (values, remedy) in dialect.only.items():
            if name in self and _plain(self.value(name)) not in map(_plain, values):
                self.refuse(name, remedy)
        for theirs, ours in dialect.renames.items():
            if (value := self.value(theirs)) is not None:
                self.rename(theirs, ours, value)
        for reason in dict.fromkeys(dialect.no_effect.values()):
            self.ignore([name for name, why in dialect.no_effect.items() if why == reason], reason)

    def __contains__(self, name: str) -> bool:
        """Whether the user gave this setting."""
        return name in self._given

    def has_option(self, ours: str) -> bool:
        return ours in self._recipe or ours in self._command

    def spelling(self, name: str) -> str:
        """Return a setting's name as the user wrote it, or as the tool's users would."""
        return self._given[name].spelling if name in self else self._dialect.spell(name)

    def value(self, name: str) -> Any:
        """Return a setting as it was given, or else the dialect's default, or else None."""
        return self._given[name].value if name in self else self._dialect.defaults.get(name)

    def get(self, name: str, kind: TypeAdapter[T]) -> T:
        """Return a setting's value as the type `kind`, or refuse it."""
        try:
            return kind.validate_python(self.value(name))
        except ValidationError as error:
            self.refuse(name, error.errors()[0]["msg"] + ".")

    def choose(self, name: str, table: Mapping[str, T]) -> T:
        """Return what `table` has for a setting's value, or refuse that value."""
        if (word := _plain(self.value(name))) not in table:
            self.refuse(name, f"Choose from {', '.join(table)}.")
        return table[word]

    def set(self, *sources: str, **options: Any) -> None:
        """Set the options that these settings lead to. If none was given, they are defaults."""
        given = [self._given[name] for name in sources if name in self]
        if not given:
            self._defaults |= options
            return
        source = min(given, key=lambda setting: setting.in_file)
        layer = self._recipe if source.in_file else self._command
        for name in options:
            if layer.get(name) is not None:
                raise UsageError(f"{source.spelling} sets {name}, which is given too. Give one.")
        if "steps" in options and layer.pop("epochs", None) is not None:
            epochs = "epochs" if source.in_file else "--epochs"
            self.note(f"{epochs} has no effect beside {source.spelling}, as in its own tool.")
        layer |= options

    def rename(self, theirs: str, ours: str, value: Any) -> None:
        """Set an option that messages are to call by the setting's name."""
        is_ours = ours in self._command or (ours in self._recipe and theirs not in self)
        self.set(theirs, **{ours: value})
        if not is_ours:
            self._spellings[ours] = self.spelling(theirs)

    def is_renamed(self, ours: str) -> bool:
        """Return whether our option was set through the other tool's name or default."""
        return ours in self._spellings

    def revise(self, **options: Any) -> None:
        """Override options, in every layer, with values that were worked out from them."""
        self._command |= options

    def note(self, text: str) -> None:
        self._notes.append(text)

    def ignore(self, names: Sequence[str], reason: str) -> None:
        """Note that those of these settings that were given have no effect, and why."""
        if given := [self.spelling(name) for name in names if name in self]:
            self.note(f"{', '.join(given)} {'have' if given[1:] else 'has'} no effect: {reason}.")

    def refuse(self, name: str, remedy: str) -> NoReturn:
        raise UsageError(f"{self.spelling(name)} cannot be {self.value(name)!r}. {remedy}")

    def config(self) -> Config:
        """Return the config that the settings translated so far come to."""
        defaults = dict(self._defaults)
        if (self._recipe | self._command).get("algorithm"):  # Then the loss is that one's.
            defaults.pop("loss_normalization", None)
        with respelled(self._spellings):
            return Config(**overridden(overridden(defaults, self._recipe), self._command))

    def plan(self) -> Plan:
        """Another tool's command means what it did there, so nothing is chosen for it."""
        return Plan(self.config().with_defaults_set(), self._notes, self._spellings)


def limit_prompts(translation: Translation) -> None:
    """Read max_seq_length, which two tools have, as a prompt and its completion together."""
    if "max_seq_length" not in translation:
        return
    completion = translation.config().max_completion_length
    if (room := translation.get("max_seq_length", COUNT) - completion) < 1:
        translation.refuse(
            "max_seq_length",
            f"That leaves no room beside {completion} completion tokens. Raise it, or lower "
            "--max-completion-length.",
        )
    translation.set("max_seq_length", max_prompt_length=room)
    spelling = translation.spelling("max_seq_length")
    translation.note(f"{spelling} leaves {room} tokens for a prompt, beside its completion.")


@contextmanager
def respelled(spellings: Mapping[str, str]) -> Iterator[None]:
    """Within the block, make error messages name our options as the user spelled them."""
    try:
        yield
    except UsageError as error:
        message = str(error)
        for ours, theirs in spellings.items():
            # A name of one word, such as steps, is also English.
            name = ours if "_" in ours else f"^{ours}(?= cannot be)"
            pattern = rf"(?m)(?<![\w/.'-])(?:--{ours.replace('_', '-')}|{name})(?![\w/=-])"
            message = theirs.join(re.split(pattern, message))
        error.args = (message,)
        raise


def _plain(value: Any) -> Any:
    """Return a value as a float or lower-case text, so that YAML's `1.0` equals a flag's "1"."""
    text = str(value).strip().lower()
    try:
        return float(text)
    except ValueError:
        return text
