"""Records from JSON and JSON Lines."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from immo.data.faults import BadRow, Faults
from immo.utils.errors import UserError
from immo.utils.files import Record
from immo.utils.text_files import BLANKS, open_text

_WRAPPERS = ("data", "records", "rows", "items", "examples", "questions", "problems")


class _Written(float):
    """A JSON number that prints as it was written, so that the answer 1.10 keeps its zero."""

    def __init__(self, text: str) -> None:
        self._text = str(text)

    def __str__(self) -> str:
        return self._text


def read_records(path: Path) -> Iterator[tuple[str, Record]]:
    """Each object with its place, such as "line 3". Bad lines are refused together, after the last."""
    faults = Faults(str(path))
    for position, (where, record) in enumerate(scan_records(path)):
        if isinstance(record, BadRow):
            faults.add(position, where, record)
        else:
            yield where, record
    if faults:
        raise UserError(f"{faults.report()}\nMend or delete them.")


def scan_records(
    path: Path, encoding: str | None = None, setting: str = ""
) -> Iterator[tuple[str, Record | BadRow]]:
    """Reads JSON Lines, a list of objects or an object that holds them, whatever the file's suffix."""
    decoder = json.JSONDecoder(parse_float=_Written, parse_constant=lambda _: None, object_pairs_hook=_object)
    with open_text(path, encoding, setting=setting) as file:
        lines = ((f"line {n}", text) for n, line in enumerate(file, 1) if (text := line.strip(BLANKS)))
        first = list(islice(lines, 2))
        if not first or (first[1:] and _are_json_lines(first[0][1], first[1][1])):
            for where, text in chain(first, lines):
                try:
                    yield where, _as_record(decoder.decode(text))
                except json.JSONDecodeError as error:
                    yield where, BadRow(f"not valid JSON at column {error.colno} ({error.msg})")
                except (BadRow, ValueError, RecursionError) as error:
                    yield where, BadRow(str(error))
            return
        file.seek(0)
        text = file.read().rstrip(BLANKS)
    try:
        document = decoder.decode(text)
    except (BadRow, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Mend it there.") from error
    if (records := _records_in(document)) is None:
        yield first[0][0], _as_record(document)
    yield from ((f"record {n}", _as_record(record)) for n, record in enumerate(records or (), 1))


def _are_json_lines(first: str, second: str) -> bool:
    return not (first.startswith("[") or first.endswith(("{", "["))) and second.startswith("{")


def _records_in(document: Any) -> list[Any] | None:
    """The records of a whole document; None if it is itself one."""
    if not isinstance(document, dict) or not document:
        return document if isinstance(document, list) else None
    if all(isinstance(value, dict) for value in document.values()):
        rows = next(iter(document.values()))
        if rows and all(key.isdigit() for key in rows):  # By default, pandas writes column by column.
            return [{name: column.get(row) for name, column in document.items()} for row in rows]
        return [{"id": key} | record for key, record in document.items()]
    wrapped = [document[name] for name in _WRAPPERS if isinstance(document.get(name), list)]
    return wrapped[0] if len(wrapped) == 1 else None


def _as_record(value: Any) -> Record | BadRow:
    return value if isinstance(value, dict) else BadRow('not an object such as {"key": "value"}')


def _object(pairs: list[tuple[str, Any]]) -> Record:
    if len(record := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadRow(f"the key {key!r} is given twice")
    return record
