"""A run's adapter once more, as mlx-lm reads it."""

import re
from pathlib import Path

from groupwise.backends.adapters import read_adapter, write_mlx
from groupwise.runs import atomic


def copy_for_mlx(source: Path, folder: Path) -> None:
    """Put the adapter's two files in `folder`, beside what is there."""
    adapter = read_adapter(source)
    # What trains is counted from the last block, so the last that has factors is the model's.
    numbers = [int(found[1]) for name in adapter.layers if (found := re.search(r"\.(\d+)\.", name))]
    with atomic.new_files(folder) as draft:
        write_mlx(adapter, draft, blocks=max(numbers, default=0) + 1)
