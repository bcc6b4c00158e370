"""Mistakes that the user can mend, how they are worded, and failures in a row."""

import difflib
import importlib
import os
import sysconfig
import traceback
from collections.abc import Iterable
from itertools import count, takewhile
from pathlib import Path
from types import ModuleType
from typing import Generic, TypeVar

_LIBRARIES = (
    f"{Path(__file__).parents[1]}{os.sep}",
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
)
Failure = TypeVar("Failure")


class UserError(Exception):
    """Names a cause and its cure. The command line prints it without a traceback and exits 2."""


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    options = sorted(known)
    nearest = difflib.get_close_matches(name, options, n=1, cutoff=0.5)
    cure = f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(options) or 'none'}."
    return f"Unknown {what} {name!r}. {cure}"


def users_line(error: BaseException) -> str:
    """Where the error left the user's code, as ` (own.py, line 12)`. Empty if it never was there."""
    places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__))
    own = [(file, line) for file, line in places if not file.startswith((*_LIBRARIES, "<frozen"))]
    return f" ({Path(own[-1][0]).name}, line {own[-1][1]})" if own else ""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"{module} is needed for this but cannot be imported ({error}). "
            f'In your clone of immo, run: pip install ".[{extra}]"'
        ) from error


class FailureStreaks(Generic[Failure]):
    """Failures in a row tell an outage or a broken program from a few hard problems.

    limit: how many in a row are too many. None allows any number.
    """

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._failures: dict[int, Failure] = {}

    def add(self, failure: Failure, place: int | None = None) -> list[Failure]:
        """The streak that this failure is in, if that is too long, and otherwise nothing.

        place: for attempts that end in another order than they are counted in. Default: after the last.
        """
        if self._limit is None:
            return []
        place = len(self._failures) if place is None else place
        self._failures[place] = failure
        sides = (takewhile(self._failures.__contains__, count(place + way, way)) for way in (-1, 1))
        streak = [failure, *(self._failures[at] for side in sides for at in side)]
        return streak if len(streak) >= self._limit else []

    def clear(self) -> None:
        self._failures.clear()
