"""A row's cells by column, as a reward sees them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from immo.tasks.faults import BadRow
from immo.tasks.records import with_numbers
from immo.utils.errors import UserError, unknown


class NoSuchColumn(UserError, KeyError):
    """A KeyError too, so that `get` and `in` work."""

    __str__ = UserError.__str__


class RowColumns(Mapping[str, Any]):
    """A view, so that a million rows share one header."""

    __slots__ = ("_cells", "_header")

    def __init__(self, header: Sequence[str], cells: Sequence[Any]) -> None:
        self._header, self._cells = header, cells

    def __getitem__(self, name: str) -> Any:
        if name not in self._header:
            raise NoSuchColumn(f"example.columns: {unknown('column', str(name), self)}")
        cell = self._cells[self._header.index(name)]
        if isinstance(cell, BadRow):
            raise UserError(f"example.columns: a cell of {name!r} cannot be read: {cell}.")
        return with_numbers(cell)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(filter(None, self._header)))

    def __len__(self) -> int:
        return len(set(self._header) - {""})

    def __repr__(self) -> str:
        return repr(dict(zip(self._header, self._cells, strict=False)))
