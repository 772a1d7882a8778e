"""The flags of the commands that only run a model, which may be a run's."""

from collections.abc import Collection

from groupwise.cli.parser import Parser, absolute_path
from groupwise.runs.settings import SAMPLING

SAMPLING_HELP = {
    "model": "A run, a folder in one or an export, whose prompt settings become the defaults; a "
    "Hub name; or a model's or an adapter's folder.",
    "max_completion_length": "The most tokens in an answer. Default: as in a run's evaluations.",
}


def add_answering(
    parser: Parser, more: Collection[str] = (), without: Collection[str] = (), **helps: str
) -> None:
    """Add the flags of `generate`, `chat` and `serve`, with the options in `more`."""
    helps = SAMPLING_HELP | {"temperature": "Default: 0, which is greedy."} | helps
    parser.add_options([name for name in (*SAMPLING, *more) if name not in without], **helps)
    parser.add_argument(
        "--task", help="Which of a run's tasks gives the system prompt. Default: its first."
    )
    parser.add_trust()


def add_images(parser: Parser, shown_with: str) -> None:
    parser.add_argument(
        "--image",
        action="append",
        default=[],
        type=absolute_path,
        metavar="FILE",
        help=f"An image to show with {shown_with}. Repeat the flag for several.",
    )
