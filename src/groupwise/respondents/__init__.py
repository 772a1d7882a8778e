"""Models that only answer, here or on a server: the judge, the auxiliary, and `eval`'s subject."""

from groupwise.config import Config
from groupwise.respondents.local import LocalModel
from groupwise.respondents.protocol import Asking, Respondent

__all__ = ["Asking", "Respondent", "open_respondent"]


def open_respondent(config: Config, url: str | None) -> Respondent:
    """`config.model`, loaded here or, with `url`, as that server's name for a model."""
    if url is None:
        return LocalModel(config)
    from groupwise.respondents.server import ServedModel  # httpx takes a while to import.

    return ServedModel(config, url)
