"""A workbook's cells, as the text that a spreadsheet shows."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from immo.tasks.faults import BadRow
from immo.utils.errors import UserError, unknown
from immo.utils.terminal import say

MAX_UNPACKED_BYTES = 2**30
_MAX_MERGED_ROWS = 100_000

Cells = list[str | BadRow]

_MERGED = re.compile(rb"<(?:\w+:)?mergeCell\s+ref=.([A-Z]+\d+:[A-Z]+\d+)")
_DIGITS_FORMAT = re.compile(r"(?P<thousands>#,##)?(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%)?")
_ESCAPED_CHARACTER = re.compile(r"_x(00[01][0-9A-F])_")


@contextmanager
def sheets(path: Path, wanted: str | None) -> Iterator[dict[str, Iterator[Cells]]]:
    """The rows of the wanted sheet, or else of each visible one, by the sheet's name."""
    import openpyxl

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=UserWarning))

        @cache
        def book(results: bool) -> Any:
            return stack.enter_context(
                closing(openpyxl.load_workbook(path, read_only=True, data_only=results))
            )

        with _refusing_damage(path):
            archive = stack.enter_context(zipfile.ZipFile(path))
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UserError(f"{path} unpacks to over the limit of 1 GiB. Save it as CSV.")
            found = {sheet.title: sheet for sheet in book(False).worksheets}
        if any(name.startswith("xl/media/") for name in archive.namelist()):
            say(f"Pictures pasted into {path} are not read. Only files named in its image column are.")
        if wanted is not None and wanted not in found:
            raise UserError(f"{path}: {unknown('sheet', wanted, found)}")
        visible = [name for name, sheet in found.items() if sheet.sheet_state == "visible"] or list(found)
        if not visible:
            raise UserError(f"{path} has no sheet of cells. Add one with your problems.")
        yield {name: _rows(path, archive, book, name) for name in ([wanted] if wanted else visible)}


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        LookupError,
        ValueError,
        TypeError,
        SyntaxError,
    ) as error:
        raise UserError(
            f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx, without a password."
        ) from error


def _rows(path: Path, archive: zipfile.ZipFile, book: Callable[[bool], Any], name: str) -> Iterator[Cells]:
    with _refusing_damage(path):
        merged = _merged_downward(archive.read(book(False)[name]._worksheet_path))
        carried: dict[int, tuple[int, str | BadRow]] = {}
        results = _numbered(book, name, results=True)
        for number, row in _numbered(book, name, results=False):
            cells = [_shown(cell) for cell in row]
            if any(cell.data_type == "f" for cell in row):
                saved = next(cells for at, cells in results if at == number)
                cells = [_result(*pair) for pair in zip(row, saved, strict=False)]
            for column, last in merged.get(number, ()):
                carried[column] = (last, cells[column] if column < len(cells) else "")
            for column, (last, value) in carried.items():
                if number <= last:
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = value
            yield cells


def _numbered(book: Callable[[bool], Any], name: str, *, results: bool) -> Iterator[tuple[int, Any]]:
    sheet = book(results)[name]
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    yield from enumerate(sheet.iter_rows(), 1)


def _merged_downward(xml: bytes) -> dict[int, list[tuple[int, int]]]:
    """First row to (column, last row). A cell merged over several rows, such as an image, is in each."""
    from openpyxl.utils import range_boundaries

    merged: dict[int, list[tuple[int, int]]] = {}
    for cells in _MERGED.findall(xml):
        left, top, _, bottom = range_boundaries(cells.decode())
        if top < bottom:
            merged.setdefault(top, []).append((left - 1, min(bottom, top + _MAX_MERGED_ROWS)))
    return merged


def _result(formula: Any, saved: Any) -> str | BadRow:
    if formula.data_type == "f" and saved.value is None and saved.data_type != "str":
        return BadRow(
            f"the formula in {formula.coordinate} has no saved result; open the workbook and save it"
        )
    return _shown(saved)


def _shown(cell: Any) -> str | BadRow:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e" and value != "#N/A":
        return BadRow(f"{cell.coordinate} holds the error {value}")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "")
    if isinstance(value, datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return _ESCAPED_CHARACTER.sub(lambda escape: chr(int(escape[1], 16)), str(value))


def _number(value: float, number_format: str) -> str:
    """7 formatted as 000 is 007, and 1.1 formatted as 0.00 is 1.10."""
    form = _DIGITS_FORMAT.fullmatch(number_format)
    if not form:
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    decimals = len(form["decimals"] or "")
    width = len(form["whole"]) + (decimals + 1 if decimals else 0)
    return format(value, f"0{width}{',' if form['thousands'] else ''}.{decimals}{form['percent'] or 'f'}")
