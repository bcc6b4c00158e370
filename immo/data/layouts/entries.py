"""From a row's cells to its fields, such as `question`, as far as they can be read without the other rows."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from immo.config.data import DataSettings
from immo.core.episode import ToolSchema
from immo.data.arrow import ClassLabel, without_nulls
from immo.data.example import RecordedCall
from immo.data.faults import BadRow, Faults
from immo.data.layouts.cells import Image, text_of, texts_of, written_list
from immo.data.layouts.choices import Choices, choices_of, class_choices
from immo.data.layouts.columns import find_columns, key_of, no_columns
from immo.data.layouts.known import Layout
from immo.data.layouts.marks import with_images
from immo.data.layouts.rows import BLANK, RawRow, Source, cell_at
from immo.utils.errors import UserError, unknown
from immo.utils.files import Record
from immo.utils.terminal import say

_TEXTS = ("id", "question", "hint", "split", "group")
_CALCULATOR_NOTE = re.compile(r"<<[^<>=]*=[^<>]*>>")


class Entry(NamedTuple):
    """turn: ends the id of one question among several. family: a conversation's first question."""

    position: int
    row: RawRow
    answers: tuple[str, ...]
    rationales: tuple[str, ...]
    choices: Choices
    id: str
    question: str
    hint: str
    split: str
    group: str
    images: tuple[Image, ...]
    shown: int | None
    unread: Sequence[str] = ()
    family: str = ""
    turn: str = ""
    calls: tuple[RecordedCall, ...] = ()
    tools: tuple[ToolSchema, ...] = ()

    @property
    def answer(self) -> str:
        return next(filter(None, self.answers), "")

    def refuse(self, faults: Faults, fault: object) -> None:
        faults.add(self.position, self.row.where, fault)


def read_entry(position: int, row: RawRow, fields: Record, settings: DataSettings) -> Entry:
    texts = {name: text_of(fields[name], name) if name in fields else "" for name in _TEXTS}
    texts["split"] = "" if row.split else texts["split"]
    fields = with_images(fields | texts, settings.columns.get("image", ""))
    cell, choices = fields.get("answer"), choices_of(fields.get("choices"))
    if isinstance(cell, ClassLabel):  # Data sets mark a hidden label with -1.
        choices = class_choices(choices, cell.names, settings.choices)
        cell = cell.names[cell] if 0 <= cell < len(cell.names) else None
    answers, rationales = _answers(cell), texts_of(fields.get("rationale") or [], "rationale")
    solution, mark, final = answers[0].rpartition("####") if len(answers) == 1 else ("", "", "")
    if mark and final.strip() and "\n" not in final.strip() and not solution.endswith("#"):
        answers, rationales = (final.strip(),), (*rationales, _CALCULATOR_NOTE.sub("", solution).strip())
    rest = {name: fields[name] for name in Entry._fields[5:] if name in fields}
    return Entry(position, row, answers, tuple(filter(None, rationales)), choices, **rest)


def _answers(cell: Any) -> tuple[str, ...]:
    if isinstance(cell, str) and cell.startswith(("['", '["')):
        cell = written_list(text_of(cell, "answer")) or cell
    if isinstance(cell, dict):
        cell = json.dumps(without_nulls(cell), ensure_ascii=False, default=str)
    if isinstance(cell, list):
        cell = [item.get("answer", item) if isinstance(item, dict) else item for item in cell]
    answers = texts_of(cell, "answer")
    if len(set(answers)) > 1 and all(isinstance(item, int | float) for item in cell):
        raise BadRow("the answer is a list of numbers; write one answer as a text, and several as texts")
    return answers


def read_fields(source: Source, layout: Layout, settings: DataSettings) -> Iterator[Record]:
    """The rows of a JSON file may differ in their columns, so each set of columns is matched by itself."""
    path, named = source.path, {**layout.columns, **settings.columns}
    records = [row.cells if isinstance(row.cells, dict) else {} for row in source.rows]
    found = {
        header: find_columns([name for name in header if name not in layout.uses], named, settings, path)
        for header in dict.fromkeys(map(tuple, records))
    }
    names = list(dict.fromkeys(name for header in found for name in header))
    for column, name in ((c, name) for c in settings.columns for name in settings.column_names(c) if names):
        if key_of(name) not in map(key_of, names) and all(cell_at(cells, name) is None for cells in records):
            raise UserError(f"data.columns.{column}: {unknown(f'column of {path}', name, names)}")
    for name in (name for name in settings.shown if names and name not in names):
        raise UserError(f"data.shown: {unknown(f'column of {path}', name, names)}")
    is_posed = settings.shown or any(
        each.keys() & {"question", "image", "numbered"} for each in found.values()
    )
    if names and not is_posed:
        raise no_columns(path, names)
    # A blank answer is taken from a second column, unless some row shows that it holds something else.
    both = (_picked(cells, each) for cells in records if "spare" in (each := found[tuple(cells)]))
    fills = all(fields["spare"] in BLANK or fields["answer"] in (*BLANK, fields["spare"]) for fields in both)
    unread = (n for f in found.values() for n in f.get("unread", ()) if not fills or n != f.get("spare"))
    if listed := ", ".join([name for name in dict.fromkeys(unread) if name not in settings.shown][:20]):
        say(f"Columns of {path} that are not read (see data.columns): {listed}")
    for fields in (_picked(cells, found[tuple(cells)]) for cells in records):
        yield fields | {"answer": fields.get("spare")} if fills and fields.get("answer") in BLANK else fields


def _picked(cells: Record, names: Any) -> Any:
    if isinstance(names, dict):
        return {key: each if key == "unread" else _picked(cells, each) for key, each in names.items()}
    return cell_at(cells, names) if isinstance(names, str) else [cell_at(cells, name) for name in names]
