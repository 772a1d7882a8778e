"""What rank 0 and the other ranks have in common."""

import io
import os
import pickle
import sys
from typing import Any, NoReturn

from groupwise.errors import UsageError, first_line, printable
from groupwise.system.placement import Placement


class WorkerGroup:
    def __init__(self, place: Placement) -> None:
        self.place = place
        self._known: list[object] = []

    def introduce(self, own: object) -> None:
        """Name an object of which every rank has its own, such as its model.

        Wherever it stands in a call, each rank gets its own in its place. All ranks must introduce
        theirs in the same order.
        """
        self._known.append(own)

    def _pack(self, value: Any) -> bytes:
        numbers = {id(own): number for number, own in enumerate(self._known)}

        class Packer(pickle.Pickler):
            def persistent_id(self, item: Any) -> int | None:
                return numbers.get(id(item))

        try:
            Packer(file := io.BytesIO()).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(
                f"A row's column or a reward's log cannot pass between ranks: {first_line(error)}. "
                "Keep them to plain data."
            ) from error
        return file.getvalue()

    def _unpack(self, data: bytes) -> Any:
        known = self._known

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, number: Any) -> Any:
                return known[number]

        return Unpacker(io.BytesIO(data)).load()


def abandon(cause: str | None) -> NoReturn:
    """End this process now. Its main thread may be in a collective that will never return."""
    if cause:
        print(f"Error: {printable(cause)}", file=sys.stderr, flush=True)
    os._exit(1)
