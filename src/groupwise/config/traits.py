"""Facts about options that the rest of Groupwise acts on. Each stands on its field."""

from enum import Enum, auto


class Trait(Enum):
    PATH = auto()
    """The option may name a local file, which a saved recipe makes absolute and a card cuts."""
    PRIVATE = auto()
    """No error message repeats the option's value."""
    PUBLIC = auto()
    """A model card may show this text option. It may show any number or choice."""
    RESUMABLE = auto()
    """The option may change when a run is resumed."""
    TUNABLE = auto()
    """The option may change on a resume, but alters what is learned, so the run records it."""
    CHOSEN = auto()
    """If the option is unset, `train` may choose it for the job, in place of its default."""
    MACHINE = auto()
    """The option suits the machine that trained, and does not carry over to using the result."""
    EXPORTED = auto()
    """The option is saved in an export. Anyone may write one, so it names no code or server."""
    LOCAL = auto()
    """The option applies to a model in this process. A server decides it for itself."""
    SERVER = auto()
    """The option means nothing without a server."""
    TASK = auto()
    """The option means nothing without a task, or a reward that runs programs or asks a judge."""
