"""Rows, as every kind of file gives them."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from immo.data.faults import BadRow
from immo.utils.errors import UserError, unknown
from immo.utils.files import Record

MAX_ROWS = 5_000_000
BLANK: tuple[object, ...] = (None, "", [])


class RawRow(NamedTuple):
    """A cell is a plain value, a list, a dict, an image, or a BadRow that says why it cannot be read.

    split, id: set where they are outside the table. draw: its turn in a seeded sample, if one is read.
    """

    where: str
    cells: Record | BadRow
    split: str = ""
    id: str = ""
    draw: int = 0


class Source(NamedTuple):
    """`share` is the part of all rows that was read."""

    path: Path
    rows: Sequence[RawRow]
    layout: str = ""
    share: float = 1
    has_pasted_pictures: bool = False


class NoSuchColumn(UserError, KeyError):
    """A KeyError too, as a mapping's callers expect."""

    __str__ = UserError.__str__


class Columns(dict[str, Any]):
    """A row's cells, as a reward sees them."""

    __slots__ = ()

    def __getitem__(self, name: str) -> Any:
        if (cell := cell_at(self, str(name))) is None and name not in self:
            raise NoSuchColumn(f"example.columns: {unknown('column', str(name), self)}")
        if isinstance(cell, BadRow):
            raise UserError(f"example.columns: a cell of {name!r} cannot be read: {cell}.")
        return cell


def within_limit(path: Path, rows: Iterable[RawRow]) -> list[RawRow]:
    """The rows that are not blank."""
    filled = (r for r in rows if isinstance(r.cells, BadRow) or any(c not in BLANK for c in r.cells.values()))
    if len(kept := list(islice(filled, MAX_ROWS + 1))) > MAX_ROWS:
        raise too_many_rows(path)
    return kept


def too_many_rows(path: Path) -> UserError:
    return UserError(f"{path} is over the limit of {MAX_ROWS:,} rows. Split it.")


def cell_at(cells: Record, name: str) -> Any:
    """The cell of a column, or of a COLUMN.FIELD. None if there is none."""
    if name in cells or "." not in name:
        return cells.get(name)
    column, _, field = name.rpartition(".")
    return parent.get(field) if isinstance(parent := cell_at(cells, column), dict) else None
