"""Rows from CSV, TSV, xlsx, JSON, JSON Lines and Parquet, with every number left as text."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from immo.config.data import DataSettings
from immo.tasks.faults import BadRow, quoted
from immo.tasks.own.columns import header_score
from immo.tasks.own.workbooks import open_sheets
from immo.tasks.parquet import read_parquet
from immo.tasks.records import Record, scan_records
from immo.utils.errors import UserError
from immo.utils.terminal import say
from immo.utils.text_files import BLANKS, CODE_FENCE, open_text

HEADER_WITHIN_ROWS = 50
_MAX_FIELD_CHARACTERS = 2**27
_MMLU_HEADER = ("question", "A", "B", "C", "D", "answer")
_NESTED = ("question", "reward_model")
_DELIMITERS = ",;\t|"
_DECLARED_DELIMITER = re.compile(r'"?sep=([^"\r\n])"?\s*$', re.IGNORECASE)


class Row(NamedTuple):
    """A cell is text, None, a list, a mapping, an image, or a BadRow that says why it cannot be read."""

    where: str
    header: tuple[str, ...]
    cells: Sequence[Any]
    fault: BadRow | None = None
    split: str = ""
    """Set where the split is outside the table, as in a Hugging Face data set."""
    default_id: str = ""


def read_rows(path: Path, settings: DataSettings) -> Iterator[Row]:
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise UserError(f"immo cannot read {path}. Save it as one of: {', '.join(_READERS)}.")
    return reader(path, settings)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _READERS


def record_row(where: str, record: Record, settings: DataSettings) -> Row:
    """Fields become columns such as `reward_model.ground_truth` where a layout or a setting needs them."""
    named = (name for column in settings.columns for name in settings.column_names(column))
    nested = [*_NESTED, *(name[: dot.start()] for name in named for dot in re.finditer(r"\.", name))]
    for name in nested:
        if isinstance(record.get(name), dict):
            record |= {f"{name}.{field}": value for field, value in record.pop(name).items()}
    return Row(where, tuple(record), tuple(record.values()))


def _from_json(path: Path, settings: DataSettings) -> Iterator[Row]:
    for where, record in scan_records(path, settings.encoding, numbers_as_text=True):
        if isinstance(record, BadRow):
            yield Row(where, (), (), record)
        elif any(record.values()):
            yield record_row(where, record, settings)


def _from_parquet(path: Path, settings: DataSettings) -> Iterator[Row]:
    for number, record in enumerate(read_parquet(path), 1):
        if any(value not in (None, "") for value in record.values()):
            yield record_row(f"row {number}", record, settings)


def _from_workbook(path: Path, settings: DataSettings) -> Iterator[Row]:
    with open_sheets(path, settings.sheet) as found:
        tops = {name: list(islice(rows, HEADER_WITHIN_ROWS)) for name, rows in found.items()}
        names = [name for name, top in tops.items() if _best_header(top, settings)[0]]
        if len(names) > 1:
            # A page of notes may well have a cell that says "Question".
            names = [name for name in names if _best_header(tops[name], settings)[0] > 1] or names
        if len(names) > 1:
            raise UserError(
                f"{path} has problems on several sheets: {', '.join(names)}. "
                "Choose with --set data.sheet=NAME."
            )
        rows = (row for name in (names or list(found))[:1] for row in chain(tops[name], found[name]))
        yield from _below_header(rows, path, settings, ragged=True)


def _from_text(path: Path, settings: DataSettings) -> Iterator[Row]:
    # The limit is the whole process's, and its default is too low for an image in base64.
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD_CHARACTERS))
    with open_text(path, settings.encoding, newline="") as file:
        if _is_mmlu(file, path, settings):
            say(f"{path} has no header, so it is read as MMLU's files are: {', '.join(_MMLU_HEADER)}.")
            yield from _rows(enumerate(_split(file, path, ",", quoting=True), 1), _MMLU_HEADER, ragged=False)
            return
        file.seek(0)
        delimiter = _delimiter(list(islice(file, HEADER_WITHIN_ROWS)), settings)
        quoting = delimiter != "\t" or _has_paired_quotes(file, path)
        yield from _below_header(_split(file, path, delimiter, quoting), path, settings, ragged=False)


def _is_mmlu(file: TextIO, path: Path, settings: DataSettings) -> bool:
    """Most of the first rows have six cells and end in A to D, and none of them is a header."""
    try:
        rows = [row for row in islice(_split(file, path, ",", quoting=True), HEADER_WITHIN_ROWS) if any(row)]
    except UserError:
        return False
    others = [row for row in rows if len(row) != 6 or row[5].strip() not in ("A", "B", "C", "D")]
    # A choice such as "Q" or "file" can look like a column's name, so the first row needs more than one.
    has_header = any(header_score(row, settings) for row in others) or (
        bool(rows) and header_score(rows[0][:2], settings) > 1
    )
    return 2 * len(others) < len(rows) and rows[0] not in others and not has_header


def _delimiter(lines: list[str], settings: DataSettings) -> str:
    """The delimiter that splits one of the lines into the most known column names."""
    if lines and (declared := _DECLARED_DELIMITER.match(lines[0])):
        return declared[1]

    def header_fit(delimiter: str) -> tuple[int, int]:
        rows = [next(csv.reader([line[:20_000].rstrip("\r\n")], delimiter=delimiter), []) for line in lines]
        score, at = _best_header(rows, settings)
        return score, len(rows[at]) if rows else 0

    return max(_DELIMITERS, key=header_fit)


def _has_paired_quotes(file: TextIO, path: Path) -> bool:
    """Spreadsheets quote the cells of a TSV file. Other programs write quotes as plain text."""
    try:
        return all(True for _ in _split(file, path, "\t", quoting=True))
    except UserError:
        return False


def _split(file: TextIO, path: Path, delimiter: str, quoting: bool) -> Iterator[list[str]]:
    file.seek(0)
    reader = csv.reader(
        file,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = 0
    try:
        for cells in reader:
            line = reader.line_num
            yield cells
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line + 1}: a cell is far too long, or its quotes do not pair up ({error}). "
            'Put the whole cell in quotes, and write each quote within it twice: "a 5"" nail".'
        ) from error


def _best_header(rows: Sequence[Sequence[Any]], settings: DataSettings) -> tuple[int, int]:
    """The best score among the rows, and the first of the widest rows that have it."""
    scores = [header_score([cell for cell in row if isinstance(cell, str)], settings) for row in rows]
    at = max(range(len(rows)), key=lambda at: (scores[at], sum(map(bool, rows[at]))), default=0)
    return (scores[at] if rows else 0), at


def _below_header(
    rows: Iterable[Sequence[Any]], path: Path, settings: DataSettings, *, ragged: bool
) -> Iterator[Row]:
    """Numbers rows as a spreadsheet does."""
    numbered = enumerate(rows, 1)
    top = list(islice(numbered, HEADER_WITHIN_ROWS))
    score, at = _best_header([cells for _, cells in top], settings)
    if not score:
        widest = max((cells for _, cells in top), key=lambda cells: sum(map(bool, cells)), default=())
        raise no_columns(path, [str(cell) for cell in widest if cell])
    header = tuple(str(cell).strip(BLANKS) for cell in top[at][1])
    return _rows(chain(top[at + 1 :], numbered), header, ragged=ragged)


def _rows(
    numbered: Iterable[tuple[int, Sequence[Any]]], header: tuple[str, ...], *, ragged: bool
) -> Iterator[Row]:
    """Unless `ragged`, more cells than the header has make a bad row."""
    width = max(position for position, name in enumerate(header, 1) if name)
    for number, raw in numbered:
        cells = [cell.strip(BLANKS) if isinstance(cell, str) else cell for cell in raw]
        if not any(cells) or tuple(cells[:width]) == header[:width]:
            continue
        if cells[0] and not any(cells[1:]) and CODE_FENCE.fullmatch(str(cells[0])):
            continue
        fault = None
        if not ragged and any(cells[width:]):
            fault = BadRow(
                f"more cells than the header's {width}; put quotes around a cell that holds the delimiter"
            )
        yield Row(f"row {number}", header, cells + [""] * (len(header) - len(cells)), fault)


def no_columns(path: Path, names: Sequence[str]) -> UserError:
    if not names:
        return UserError(f"{path} is empty. It needs a question or an image on each row.")
    return UserError(
        f"{path} has no column named question or image; it has {', '.join(map(quoted, names[:12]))}. "
        "Add a header row, or name your column with --set data.columns.question=NAME (or data.columns.image)."
    )


_READERS = {
    ".csv": _from_text,
    ".tsv": _from_text,
    ".txt": _from_text,
    ".xlsx": _from_workbook,
    ".xlsm": _from_workbook,
    ".json": _from_json,
    ".jsonl": _from_json,
    ".ndjson": _from_json,
    ".parquet": _from_parquet,
}
