"""The commands and files that docs/migrating.md shows, so that the tests run those very ones."""

import re
import shlex
from pathlib import Path

from tests import ROOT

PAGE = (ROOT / "docs/migrating.md").read_text("utf-8")
BLOCKS = re.findall(r"(?ms)^```\w+\n(.*?)^```", PAGE)


def command(start):
    """The arguments of the one command that starts so."""
    lines = "".join(BLOCKS).replace("\\\n", "").splitlines()
    (line,) = [line for line in lines if line.startswith(f"groupwise {start}")]
    return shlex.split(line)[1:]


def block(words):
    (text,) = [text for text in BLOCKS if words in text]
    return text


def write(name):
    Path(name).write_text(block(f"# {name}\n"))
