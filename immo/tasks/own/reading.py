"""From a user's rows to examples, with every bad row reported at once."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from immo.config.data import DataSettings
from immo.core.episode import ImageRef, Problem
from immo.tasks.example import Example
from immo.tasks.faults import BadRow, Faults, quoted
from immo.tasks.own.answer_key import Entry, read_answers
from immo.tasks.own.cells import choices_of, find_separator, split_choices, text_of, texts_of, written_list
from immo.tasks.own.columns import Layout, find_layout, has_column
from immo.tasks.own.photos import Photos, folder_rows
from immo.tasks.own.tables import Row, no_columns, read_rows
from immo.tasks.splits import SPLITS, split_name
from immo.utils.errors import UserError, unknown
from immo.utils.terminal import say

MAX_ROWS = 5_000_000
MAX_CHOICES = 2_000


@dataclass(slots=True)
class _Draft:
    """A row whose cells are read, but whose choices and answer depend on the other rows."""

    position: int
    where: str
    id: str = ""
    question: str = ""
    hint: str = ""
    answer: str = ""
    split: str = ""
    group: str = ""
    rationales: tuple[str, ...] = ()
    image: ImageRef | None = None
    image_name: str = ""
    choices: tuple[str, ...] = ()
    choices_cell: str = ""


def read_own(path: Path, settings: DataSettings) -> tuple[list[Example], int]:
    """Every good row of a table or a folder of photos, and how many rows were skipped."""
    if path.is_dir():
        rows, photos = folder_rows(path, settings), Photos(path)
    else:
        rows, photos = read_rows(path, settings), Photos(Path(settings.images or path.parent).expanduser())
    faults = Faults(str(path))
    drafts = _draft_all(rows, path, photos, settings, faults)
    _split_choices(drafts, settings)
    are_photos = not any(draft.question or draft.choices for draft in drafts)
    if are_photos and drafts and not settings.question:
        raise UserError(f'{path} holds no questions. Give one for all its images with --question "TEXT".')
    shared = settings.choices or (_labels(drafts, path, faults) if are_photos else ())
    for draft in drafts:
        if are_photos and not draft.image and draft.position not in faults:
            faults.add(draft.position, draft.where, "no image")
        draft.question = draft.question or settings.question or ""
        draft.choices = draft.choices or shared
    _check(drafts, shared, faults)
    _resolve_answers(drafts, shared if are_photos else (), settings, faults)
    good = [draft for draft in drafts if draft.position not in faults]
    faults.settle(settings.skip_bad_rows)
    if not good:
        raise UserError(f"{path} holds no problems. It needs a question or an image on each row.")
    return _examples(good, by_class=bool(shared)), len(faults)


def _draft_all(
    rows: Iterable[Row], path: Path, photos: Photos, settings: DataSettings, faults: Faults
) -> list[_Draft]:
    layouts: dict[tuple[str, ...], Layout] = {}
    drafts = []
    for position, row in enumerate(rows, 1):
        if position > MAX_ROWS:
            raise UserError(f"{path} is over the limit of {MAX_ROWS:,} rows. Split it.")
        if row.fault:
            faults.add(position, row.where, row.fault)
            continue
        if row.header not in layouts:
            try:
                layouts[row.header] = find_layout(row.header, settings)
            except BadRow as fault:
                raise UserError(f"In {path}, {fault}.") from fault
        draft = _Draft(position, row.where)
        try:
            _fill(draft, row, layouts[row.header], photos, faults)
            drafts.append(draft)
        except BadRow as fault:
            faults.add(position, row.where, fault)
    _check_columns(layouts, path, settings)
    return drafts


def _check_columns(layouts: dict[tuple[str, ...], Layout], path: Path, settings: DataSettings) -> None:
    names = list(dict.fromkeys(name for header in layouts for name in header if name))
    for column in settings.columns:
        for name in settings.column_names(column):
            if names and not has_column(names, name):
                raise UserError(f"data.columns.{column}: {unknown(f'column of {path}', name, names)}")
    if layouts and not any(layout.columns.keys() & {"question", "image"} for layout in layouts.values()):
        raise no_columns(path, names)
    if unread := dict.fromkeys(name for layout in layouts.values() for name in layout.unread):
        say(f"Columns of {path} that are not read (see data.columns): {', '.join(list(unread)[:20])}")


def _fill(draft: _Draft, row: Row, layout: Layout, photos: Photos, faults: Faults) -> None:
    cells: dict[str, Any] = {column: row.cells[position] for column, position in layout.columns.items()}
    for column in ("id", "question", "hint", "answer", "split", "group"):
        if column in cells:
            setattr(draft, column, text_of(cells[column], column))
    if "rationale" in cells:
        draft.rationales = tuple(filter(None, texts_of(cells["rationale"], "rationale")))
    if "choices" in cells:
        choices = choices_of(cells["choices"])
    else:
        choices = tuple(
            "" if at is None else text_of(row.cells[at], "choice") for at in layout.choice_columns
        )
    if isinstance(choices, str):
        draft.choices_cell = choices
    elif any(choices):
        draft.choices = choices
    image = cells.get("image")
    if image := image if isinstance(image, ImageRef) else text_of(image, "image"):
        try:
            draft.image, draft.image_name = photos.find(image)
        except BadRow as fault:
            faults.add(draft.position, draft.where, fault)


def _split_choices(drafts: list[_Draft], settings: DataSettings) -> None:
    delimited = []
    for draft in drafts:
        if draft.choices_cell:
            try:
                listed = None if settings.choice_separator else written_list(draft.choices_cell)
            except BadRow:
                listed = None
            if listed is None:
                delimited.append(draft)
            else:
                draft.choices = listed
    separator = settings.choice_separator or find_separator([draft.choices_cell for draft in delimited])
    for draft in delimited:
        draft.choices = split_choices(draft.choices_cell, separator)


def _labels(drafts: list[_Draft], path: Path, faults: Faults) -> tuple[str, ...]:
    """The labels of all splits together, so that every split has the same choices."""
    usual: dict[str, str] = {}
    for label, _ in Counter(draft.answer for draft in drafts if draft.answer).most_common():
        usual.setdefault(label.casefold(), label)
    if len(usual) == 1:
        raise UserError(
            f"{path} has only one label. Name all the classes with --set data.choices=[ONE,OTHER]."
        )
    if len(usual) > MAX_CHOICES:
        raise UserError(
            f"{path} has {len(usual):,} different labels, over the limit of {MAX_CHOICES:,}. "
            "For open-ended answers, put the question in a column."
        )
    for draft in drafts:
        if draft.answer and (label := usual[draft.answer.casefold()]) != draft.answer:
            fault = f"the label {quoted(draft.answer)} is elsewhere {quoted(label)}"
            faults.add(
                draft.position, draft.where, f"{fault} (if they are two classes, list all in data.choices)"
            )
    return tuple(sorted(usual.values(), key=_natural_order))


def _natural_order(label: str) -> list[tuple[int, str]]:
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", label.casefold())]


def _check(drafts: list[_Draft], shared: tuple[str, ...], faults: Faults) -> None:
    have_ids = any(draft.id for draft in drafts)
    have_splits = any(draft.split for draft in drafts)
    first_with: dict[str, _Draft] = {}
    for draft in drafts:
        found = []
        if not draft.question:
            found.append("no question (--question gives one to the rows that have none)")
        count = len(draft.choices) - draft.choices.count("") if draft.choices is not shared else len(shared)
        if count == 1:
            found.append("only one choice (several in a cell are separated by | or data.choice_separator)")
        if count > MAX_CHOICES:
            found.append(f"over the limit of {MAX_CHOICES:,} choices")
        # Rows without an id are numbered, in a way that the given ids cannot clash with.
        draft.id = draft.id or (f"(row {draft.position})" if have_ids else str(draft.position))
        if (first := first_with.setdefault(draft.id, draft)) is not draft:
            found.append(f"the id {quoted(draft.id)} repeats that of {first.where}")
        if have_splits and split_name(draft.split) not in SPLITS:
            found.append(
                f"the split {quoted(draft.split)} is not train, val or test (see data.columns.split)"
            )
        for fault in found:
            faults.add(draft.position, draft.where, fault)


def _resolve_answers(
    drafts: list[_Draft], labels: tuple[str, ...], settings: DataSettings, faults: Faults
) -> None:
    keyed = [draft for draft in drafts if draft.answer and draft.choices]
    known = {label.casefold() for label in labels}
    form = settings.answer_format
    if labels and (not settings.choices or (not form and all(d.answer.casefold() in known for d in keyed))):
        form = "text"
    entries = [Entry(draft.where, draft.answer, draft.choices) for draft in keyed]
    for draft, answer in zip(keyed, read_answers(entries, form, faults.source), strict=True):
        if answer is None:
            choices = quoted(" | ".join(filter(None, draft.choices)))
            fault = f"the answer {quoted(draft.answer)} is not among the choices {choices}"
            faults.add(draft.position, draft.where, fault)
        draft.answer = answer or ""


def _examples(drafts: list[_Draft], *, by_class: bool) -> list[Example]:
    families = _families(drafts)
    examples = []
    for draft in drafts:
        choices = tuple(filter(None, draft.choices)) if "" in draft.choices else draft.choices
        examples.append(
            Example(
                draft.id,
                Problem(draft.question, choices, draft.hint, draft.image),
                draft.answer or None,
                draft.rationales,
                groups=(draft.answer,) if by_class and draft.answer else (),
                family=families.get(draft.group)
                or families.get(f"/{draft.image_name}")
                or _own_family(draft),
                split=split_name(draft.split),
            )
        )
    return examples


def _own_family(draft: _Draft) -> str:
    return draft.image_name or f"{draft.hint}{draft.question}"


def _families(drafts: list[_Draft]) -> dict[str, str]:
    """Union-find over groups and images (named /IMAGE), so that groups sharing a photo stay together."""
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while (parent := parents.setdefault(name, name)) != name:
            parents[name] = parents[parent]
            name = parent
        return name

    for draft in drafts:
        if draft.group:
            first, second = sorted(
                (root(draft.group), root(f"/{draft.image_name}" if draft.image else draft.group))
            )
            parents[first] = second
    return {name: root(name) for name in parents}
