"""One row's cells, read into drafts of problems."""

import itertools
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from immo.config.data import DataSettings
from immo.core.episode import ImageRef
from immo.tasks.faults import BadRow
from immo.tasks.own.answer_cells import AnswerCell, read_answer_cell
from immo.tasks.own.cells import text_of, texts_of
from immo.tasks.own.choices import choices_of, labels_of
from immo.tasks.own.columns import Layout
from immo.tasks.own.conversations import images_in_messages, is_conversation, read_exchanges
from immo.tasks.own.image_cells import images_of
from immo.tasks.own.image_marks import PLACEHOLDER, numbered, numbers_in, renumbered, without_placeholders
from immo.tasks.own.row_columns import RowColumns
from immo.tasks.own.tables import Row

MAX_IMAGES = 64

_NO_ANSWER = AnswerCell()
_NO_COLUMNS = RowColumns((), ())


@dataclass(slots=True)
class Draft:
    """A problem whose cells are read, but whose choices, answer and image depend on the other rows."""

    position: int
    where: str
    id: str = ""
    default_id: str = ""
    turn: int = 0
    """Its place in a conversation of several questions, from 1."""
    first_question: str = ""
    """Of that conversation."""
    index: str = ""
    """What other rows of a VLMEvalKit table write in place of this row's image."""
    question: str = ""
    hint: str = ""
    answer_cell: AnswerCell = _NO_ANSWER
    other_answer_cell: AnswerCell = _NO_ANSWER
    answer: str = ""
    split: str = ""
    dataset_split: str = ""
    group: str = ""
    rationales: tuple[str, ...] = ()
    image_cells: tuple[str | ImageRef, ...] = ()
    images: tuple[ImageRef, ...] = ()
    image_names: tuple[str, ...] = ()
    images_so_far: int | None = None
    """How many of a conversation's images have been shown by this question, if it places them."""
    choices: tuple[str, ...] = ()
    choice_labels: tuple[str, ...] = ()
    choices_cell: str = ""
    columns: RowColumns = field(default_factory=lambda: _NO_COLUMNS)


def read_drafts(position: int, row: Row, layout: Layout, settings: DataSettings) -> list[Draft]:
    """One draft, or one for each question of a conversation."""
    cells: dict[str, Any] = {column: row.cells[at] for column, at in layout.columns.items()}
    messages = cells.pop("question") if is_conversation(cells.get("question")) else []
    draft = Draft(position, row.where, default_id=row.default_id, dataset_split=row.split)
    draft.columns = RowColumns(row.header, row.cells)
    if row.split:
        cells.pop("split", None)
    for column in ("id", "question", "hint", "split", "group"):
        if column in cells:
            setattr(draft, column, text_of(cells[column], column))
    if "rationale" in cells:
        draft.rationales = tuple(filter(None, texts_of(cells["rationale"], "rationale")))
    draft.answer_cell = read_answer_cell(cells.get("answer"))
    if layout.other_answer is not None:
        with suppress(BadRow):  # The column may hold anything, so it makes no row bad.
            draft.other_answer_cell = read_answer_cell(row.cells[layout.other_answer])
    _read_choices(draft, row, layout)
    wants_images = settings.columns.get("image", "") is not None
    images = _read_images(row, layout, messages) if wants_images else {}
    draft.image_cells = tuple(images.values())
    if images and isinstance(draft.image_cells[0], ImageRef) and "index" in row.header:
        draft.index = text_of(row.cells[row.header.index("index")], "index")
    drafts = _from_conversation(draft, messages) if messages else [draft]
    if messages and wants_images and not images and any(PLACEHOLDER in d.question for d in drafts):
        raise BadRow("its messages show an image, but it has none (see data.columns.image)")
    if len(images) > 1:
        _match_marks(drafts, images)
        _number_placeholders(drafts)
    for each in drafts if images or messages else ():
        each.question, each.hint = without_placeholders(each.question), without_placeholders(each.hint)
    return drafts


def _read_choices(draft: Draft, row: Row, layout: Layout) -> None:
    if (at := layout.columns.get("choices")) is not None:
        choices, draft.choice_labels = choices_of(row.cells[at]), labels_of(row.cells[at])
    else:
        choices = tuple(
            "" if at is None else text_of(row.cells[at], "choice") for at in layout.choice_columns
        )
    if isinstance(choices, str):
        draft.choices_cell = choices
    elif any(choices):
        draft.choices = choices


def _read_images(row: Row, layout: Layout, messages: list[Any]) -> dict[int, str | ImageRef]:
    """By the number that the row's marks give each: its column's, or else its place in a list."""
    by_number: dict[int, str | ImageRef] = {}
    plain: list[str | ImageRef] = []
    for at, number in layout.image_columns.items():
        found = images_of(row.cells[at])
        if number is None or number in by_number or len(found) != 1:
            plain += found
        else:
            by_number[number] = found[0]
    if messages:
        plain += [image for image in images_of(images_in_messages(messages)) if image not in plain]
    # A plain column beside numbered ones often repeats the first.
    others = [image for image in plain if image not in by_number.values()]
    free = (number for number in itertools.count(1) if number not in by_number)
    images = dict(sorted((by_number | dict(zip(free, others, strict=False))).items()))
    if len(images) > MAX_IMAGES:
        raise BadRow(f"it has {len(images):,} images, over the limit of {MAX_IMAGES}")
    return images


def _match_marks(drafts: list[Draft], images: dict[int, str | ImageRef]) -> None:
    """Numbers the marks from 1, without gaps. An image that only the rationale names is left out."""
    last = drafts[-1]
    asked = numbers_in(last.question, last.hint, last.choices_cell, *last.choices)
    if missing := asked - images.keys():
        raise BadRow(f"its text names image {min(missing)}, but its images are {', '.join(map(str, images))}")
    privileged = numbers_in(*last.rationales) - asked if asked else set()
    kept = [number for number in images if number not in privileged]
    renumber = partial(renumbered, numbers={old: new for new, old in enumerate(kept, 1)})
    for draft in drafts:
        draft.image_cells = tuple(images[number] for number in kept)
        draft.question, draft.hint = renumber(draft.question), renumber(draft.hint)
        draft.choices, draft.choices_cell = tuple(map(renumber, draft.choices)), renumber(draft.choices_cell)
        draft.answer_cell = draft.answer_cell._replace(text=renumber(draft.answer_cell.text))


def _number_placeholders(drafts: list[Draft]) -> None:
    """There must be one for each image, or a single one for all."""
    counts = [f"{draft.hint}{draft.question}".count(PLACEHOLDER) for draft in drafts]
    if counts[-1] < 2:
        return
    if counts[-1] != (images := len(drafts[-1].image_cells)):
        raise BadRow(f"it has {images} image(s), but {counts[-1]} {PLACEHOLDER} marks")
    for draft, count in zip(drafts, counts, strict=True):
        draft.images_so_far = count
        if count > 1:
            draft.hint, draft.question = numbered(draft.hint, draft.question)


def _from_conversation(draft: Draft, messages: list[Any]) -> list[Draft]:
    """An answer column answers the last question. Without one, each reply answers its own."""
    exchanges = read_exchanges(messages)
    asked = exchanges[-1:] if draft.answer_cell.text else exchanges
    return [
        replace(
            draft,
            turn=turn if len(asked) > 1 else 0,
            first_question=exchanges[0].question,
            question=exchange.question,
            hint="\n".join(filter(None, (draft.hint, exchange.history))),
            answer_cell=draft.answer_cell if draft.answer_cell.text else read_answer_cell(exchange.reply),
        )
        for turn, exchange in enumerate(asked, 1)
    ]
