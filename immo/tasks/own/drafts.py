"""One row's cells, read into drafts of problems."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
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
from immo.tasks.own.tables import Row

_IMAGE_PLACEHOLDER = re.compile(r"<image>\s*")
_NO_ANSWER = AnswerCell()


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
    image_cell: str | ImageRef = ""
    image: ImageRef | None = None
    image_name: str = ""
    choices: tuple[str, ...] = ()
    choice_labels: tuple[str, ...] = ()
    choices_cell: str = ""


def read_drafts(position: int, row: Row, layout: Layout, settings: DataSettings) -> list[Draft]:
    """One draft, or one for each question of a conversation."""
    cells: dict[str, Any] = {column: row.cells[at] for column, at in layout.columns.items()}
    messages = cells.pop("question") if is_conversation(cells.get("question")) else []
    draft = Draft(position, row.where, default_id=row.default_id, dataset_split=row.split)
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
    if wants_images:
        _read_image(draft, row, layout, messages)
    drafts = _from_conversation(draft, messages) if messages else [draft]
    if messages and wants_images and not draft.image_cell and any("<image>" in d.question for d in drafts):
        raise BadRow("its messages show an image, but it has none (see data.columns.image)")
    for each in drafts if draft.image_cell or messages else ():
        each.question, each.hint = _without_placeholder(each.question), _without_placeholder(each.hint)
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


def _read_image(draft: Draft, row: Row, layout: Layout, messages: list[Any]) -> None:
    cells = [row.cells[at] for at in layout.image_columns]
    if messages:
        cells += images_in_messages(messages)
    images = dict.fromkeys(images_of(cells))
    if len(images) > 1:
        names = ", ".join(row.header[at] for at in layout.image_columns if row.cells[at]) or "its messages"
        raise BadRow(f"it has {len(images)} images (in {names}), and immo reads only one for a problem")
    draft.image_cell = next(iter(images), "")
    if isinstance(draft.image_cell, ImageRef) and "index" in row.header:
        draft.index = text_of(row.cells[row.header.index("index")], "index")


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


def _without_placeholder(text: str) -> str:
    """A model's processor places the image itself."""
    return _IMAGE_PLACEHOLDER.sub("", text).strip() if "<image>" in text else text
