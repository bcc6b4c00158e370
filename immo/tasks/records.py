"""JSON and JSON Lines as people save them."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from immo.tasks.faults import BadRow, Faults
from immo.utils.errors import UserError
from immo.utils.text_files import BLANKS, CODE_FENCE, open_text

Record = dict[str, Any]

_BETWEEN_VALUES = re.compile(f"(?:[{BLANKS},]|//.*|{CODE_FENCE.pattern})*+")
_WRAPPERS = ("data", "records", "rows", "items", "examples", "questions", "problems")


class NumberText(str):
    """A JSON number as it was written, so that the answer 1.10 keeps its zero."""

    __slots__ = ()


def with_numbers(value: Any) -> Any:
    """Undoes `numbers_as_text`."""
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    return json.loads(value) if isinstance(value, NumberText) else value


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
    path: Path, encoding: str | None = None, *, numbers_as_text: bool = False
) -> Iterator[tuple[str, Record | BadRow]]:
    """Reads JSON Lines, a list of objects or an object that holds them, whatever the file's suffix."""
    number = NumberText if numbers_as_text else None
    decoder = json.JSONDecoder(
        parse_float=number,
        parse_int=number,
        parse_constant=lambda _: None,
        object_pairs_hook=_refuse_repeated_keys,
        strict=False,
    )
    with open_text(path, encoding) as file:
        stripped = ((f"line {number}", line.strip(BLANKS)) for number, line in enumerate(file, 1))
        lines = ((where, text) for where, text in stripped if not _BETWEEN_VALUES.fullmatch(text))
        first = list(islice(lines, 2))
        if len(first) == 2 and _are_json_lines(first[0][1], first[1][1]):
            for where, text in chain(first, lines):
                yield where, _parse_line(decoder, text)
            return
        file.seek(0)
        values = list(_parse_values(decoder, file.read(), path))
    if len(values) == 1 and (records := _records_in(values[0][1])) is not None:
        values = [(f"record {position}", record) for position, record in enumerate(records, 1)]
    for where, value in values:
        yield where, _as_record(value)


def _are_json_lines(first: str, second: str) -> bool:
    opens_a_document = first.startswith("[") or first.endswith(("{", "["))
    return not opens_a_document and second.startswith("{")


def _parse_line(decoder: json.JSONDecoder, text: str) -> Record | BadRow:
    try:
        return _as_record(decoder.decode(text.removesuffix(",")))
    except json.JSONDecodeError as error:
        return BadRow(f"not valid JSON at column {error.colno} ({error.msg}); check its quotes and commas")
    except (BadRow, ValueError, RecursionError) as error:
        return BadRow(str(error))


def _parse_values(decoder: json.JSONDecoder, text: str, path: Path) -> Iterator[tuple[str, Any]]:
    at = counted = 0
    line = 1
    while (gap := _BETWEEN_VALUES.match(text, at)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except (BadRow, ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {error}. Mend it there.") from error
        yield f"line {line}", value


def _records_in(document: Any) -> list[Any] | None:
    """The records of a whole document; None if it is itself one."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or not document:
        return None
    if all(isinstance(value, dict) for value in document.values()):
        rows = next(iter(document.values()))
        if rows and all(key.isdigit() for key in rows):  # by column, as pandas writes by default
            return [{name: column.get(row) for name, column in document.items()} for row in rows]
        return [{"id": key} | record for key, record in document.items()]
    wrapped = [document[name] for name in _WRAPPERS if isinstance(document.get(name), list)]
    return wrapped[0] if len(wrapped) == 1 else None


def _as_record(value: Any) -> Record | BadRow:
    return value if isinstance(value, dict) else BadRow('not an object such as {"key": "value"}')


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadRow(f"the key {key!r} is given twice")
    return record
