"""Facts about options that the rest of Groupwise acts on. Each stands on its field."""

from enum import Enum, auto


class Trait(Enum):
    PATH = auto()
    """It may name a local file, so a saved recipe makes it absolute and a model card cuts it."""
    PRIVATE = auto()
    """No error repeats it."""
    PUBLIC = auto()
    """A model card may show it, though it is text. Numbers and choices always can be shown."""
    RESUMABLE = auto()
    """It may change when a run is resumed."""
    TUNABLE = auto()
    """It may change on a resume too, but it changes what is learned, so the run records where."""
    MACHINE = auto()
    """It suits the machine that trained, so it does not carry over to using the result."""
    EXPORTED = auto()
    """It travels in an export. Exports come from anyone, so it must name no code and no server."""
    LOCAL = auto()
    """It applies to a model in this process. A server decides it for itself."""
    SERVER = auto()
    """It means nothing without a server."""
    TASK = auto()
    """It means nothing without a task, or a reward that runs programs or asks a judge."""
