"""From a user's rows to examples, with every bad row reported at once."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from immo.config.data import DataSettings
from immo.core.episode import ImageRef, Problem
from immo.tasks.example import Example
from immo.tasks.faults import BadRow, Faults, quoted
from immo.tasks.own.answer_cells import choice_of_label
from immo.tasks.own.answer_key import Entry, read_answers
from immo.tasks.own.choices import find_separator, split_choices, without_letters, written_list
from immo.tasks.own.column_checks import check_columns, refuse_unread_images, report_unread
from immo.tasks.own.columns import Layout, find_layout
from immo.tasks.own.drafts import Draft, read_drafts
from immo.tasks.own.photos import Photos, folder_of_images, folder_rows
from immo.tasks.own.tables import Row, read_rows
from immo.tasks.own.vqa import is_vqa_file, vqa_rows
from immo.tasks.splits import SPLITS, linked, split_name
from immo.utils.errors import UserError

MAX_ROWS = 5_000_000
MAX_CHOICES = 2_000


def read_own(path: Path, settings: DataSettings) -> tuple[list[Example], int]:
    """Every good row of a table or a folder of photos, and how many rows were skipped."""
    if path.is_dir():
        return read_examples(folder_rows(path, settings), path, path, settings)
    rows = vqa_rows(path, settings) if is_vqa_file(path) else read_rows(path, settings)
    return read_examples(rows, path, Path(settings.images or path.parent), settings)


def read_examples(
    rows: Iterable[Row], path: Path, images: Path, settings: DataSettings
) -> tuple[list[Example], int]:
    """`path` names the rows in messages. Their image paths are relative to `images`."""
    faults = Faults(str(path))
    drafts = _draft_all(rows, path, settings, faults)
    names = [cell for draft in drafts for cell in draft.image_cells if isinstance(cell, str)]
    embeds = any(isinstance(cell, ImageRef) for draft in drafts for cell in draft.image_cells)
    root = images.expanduser() if embeds else folder_of_images(path, images.expanduser(), names, settings)
    _find_images(drafts, Photos(root), faults)
    _split_choices(drafts, settings)
    _remove_letters(drafts)
    are_photos = not any(draft.question or draft.choices for draft in drafts)
    if are_photos and drafts and not settings.question:
        raise UserError(f'{path} holds no questions. Give one for all its images with --question "TEXT".')
    classes = next((d.answer_cell.label.names for d in drafts if d.answer_cell.label is not None), ())
    if any(draft.choices for draft in drafts):
        classes = ()
    shared = settings.choices or classes or (_labels(drafts, path, faults) if are_photos else ())
    for draft in drafts:
        if are_photos and not draft.images and draft.position not in faults:
            faults.add(draft.position, draft.where, "no image")
        draft.question = draft.question or settings.question or ""
        draft.choices = draft.choices or shared
    _check(drafts, shared, faults)
    _resolve_answers(drafts, shared, are_photos, settings, faults)
    good = [draft for draft in drafts if draft.position not in faults]
    faults.settle(settings.skip_bad_rows)
    if not good:
        raise UserError(f"{path} holds no problems. It needs a question or an image on each row.")
    return _examples(good, by_class=bool(shared)), len(faults)


def _draft_all(rows: Iterable[Row], path: Path, settings: DataSettings, faults: Faults) -> list[Draft]:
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
        try:
            found = read_drafts(position, row, layouts[row.header], settings)
        except BadRow as fault:
            faults.add(position, row.where, fault)
            continue
        if "image" not in settings.columns:
            refuse_unread_images(row, layouts[row.header], bool(found[0].image_cells), path)
        drafts += found
    check_columns(layouts, path, settings)
    report_unread(layouts, path, read_other_answer=_fill_blank_answers(drafts))
    for draft in drafts:
        draft.answer = draft.answer_cell.text
    return drafts


def _fill_blank_answers(drafts: list[Draft]) -> bool:
    """From a second column such as `label`, unless some row shows that it holds something else."""
    others = [draft for draft in drafts if draft.other_answer_cell.text]
    blank = [draft for draft in others if not draft.answer_cell.text]
    if any(draft.answer_cell.text not in ("", draft.other_answer_cell.text) for draft in others):
        return False
    for draft in blank:
        draft.answer_cell = draft.other_answer_cell
    return bool(blank)


def _find_images(drafts: list[Draft], photos: Photos, faults: Faults) -> None:
    by_index: dict[object, tuple[str | ImageRef, ...]] = {
        (d.index,): d.image_cells for d in drafts if d.index
    }
    for draft in drafts:
        if cells := by_index.get(draft.image_cells, draft.image_cells):
            try:
                draft.images, draft.image_names = zip(*map(photos.find, cells), strict=True)
            except BadRow as fault:
                faults.add(draft.position, draft.where, fault)


def _split_choices(drafts: list[Draft], settings: DataSettings) -> None:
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


def _remove_letters(drafts: list[Draft]) -> None:
    """Only if most rows have them, since "A. Lincoln" and "B. Franklin" are names."""
    lettered = [(draft, texts) for draft in drafts if (texts := without_letters(draft.choices))]
    if 2 * len(lettered) <= sum(bool(draft.choices) for draft in drafts):
        return
    for draft, texts in lettered:
        if draft.answer in draft.choices:
            draft.answer = texts[draft.choices.index(draft.answer)]
        draft.choices, draft.choice_labels = texts, tuple(string.ascii_uppercase[: len(texts)])


def _labels(drafts: list[Draft], path: Path, faults: Faults) -> tuple[str, ...]:
    """The labels of all splits together, so that every split has the same choices."""
    usual: dict[str, str] = {}
    for label, _ in Counter(draft.answer for draft in drafts if draft.answer).most_common():
        usual.setdefault(_plain(label), label)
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
        if draft.answer and (label := usual[_plain(draft.answer)]) != draft.answer:
            fault = f"the label {quoted(draft.answer)} is elsewhere {quoted(label)}"
            faults.add(
                draft.position, draft.where, f"{fault} (if they are two classes, list all in data.choices)"
            )
    return tuple(sorted(usual.values(), key=_natural_order))


def _plain(label: str) -> str:
    """Labels that differ only in case, width or a full stop are most likely one class, mistyped."""
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


def _natural_order(label: str) -> list[tuple[int, str]]:
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", label.casefold())]


def _check(drafts: list[Draft], shared: tuple[str, ...], faults: Faults) -> None:
    have_ids = any(draft.id for draft in drafts)
    have_splits = any(draft.split for draft in drafts)
    first_with: dict[str, Draft] = {}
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
        draft.id = (
            draft.id or draft.default_id or (f"(row {draft.position})" if have_ids else str(draft.position))
        )
        if draft.turn:
            draft.id += f"#{draft.turn}"
        if (first := first_with.setdefault(draft.id, draft)) is not draft:
            found.append(f"the id {quoted(draft.id)} repeats that of {first.where} (see data.columns.id)")
        if have_splits and split_name(draft.split) not in SPLITS:
            found.append(
                f"the split {quoted(draft.split)} is not train, val or test (see data.columns.split)"
            )
        for fault in found:
            faults.add(draft.position, draft.where, fault)


def _resolve_answers(
    drafts: list[Draft], shared: tuple[str, ...], are_photos: bool, settings: DataSettings, faults: Faults
) -> None:
    keyed = [draft for draft in drafts if draft.answer and draft.choices]
    labels = shared if are_photos else ()
    known = {label.casefold() for label in labels}
    form = settings.answer_format
    if labels and (not settings.choices or (not form and all(d.answer.casefold() in known for d in keyed))):
        form = "text"
    for draft in keyed:
        if (label := draft.answer_cell.label) is not None:
            draft.answer = choice_of_label(label, draft.choices, own_choices=draft.choices is not shared)
            form = "text"
    entries = [Entry(draft.where, draft.answer, draft.choices, draft.choice_labels) for draft in keyed]
    for draft, answer in zip(keyed, read_answers(entries, form, faults.source), strict=True):
        if answer is None:
            choices = quoted(" | ".join(filter(None, draft.choices)))
            fault = f"the answer {quoted(draft.answer)} is not among the choices {choices}"
            faults.add(draft.position, draft.where, fault)
        draft.answer = answer or ""


def _examples(drafts: list[Draft], *, by_class: bool) -> list[Example]:
    families = linked(_links(draft) for draft in drafts if draft.group or len(draft.images) > 1)
    examples = []
    for draft in drafts:
        choices = tuple(filter(None, draft.choices)) if "" in draft.choices else draft.choices
        examples.append(
            Example(
                draft.id,
                Problem(draft.question, choices, draft.hint, images=draft.images[: draft.images_so_far]),
                draft.answer or None,
                tuple(filter(None, (*draft.rationales, draft.answer_cell.rationale))),
                direct_answers=None if choices else draft.answer_cell.direct_answers,
                groups=(draft.answer,) if by_class and draft.answer else (),
                family=families.get(next(iter(_links(draft)), "")) or _own_family(draft),
                split=draft.dataset_split or split_name(draft.split),
                columns=draft.columns,
            )
        )
    return examples


def _own_family(draft: Draft) -> str:
    return next(iter(draft.image_names), "") or draft.first_question or f"{draft.hint}{draft.question}"


def _links(draft: Draft) -> list[str]:
    """Its group and its images (named /IMAGE). Rows that share any of them stay in one split."""
    return [draft.group] * bool(draft.group) + [f"/{name}" for name in draft.image_names]
