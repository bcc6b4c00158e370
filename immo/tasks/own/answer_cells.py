"""What one cell of the answer column holds."""

import re
from collections import Counter
from typing import Any, NamedTuple

from immo.tasks.annotators import VQA_ANNOTATORS
from immo.tasks.faults import BadRow
from immo.tasks.own.cells import text_of, texts_of
from immo.tasks.own.choices import written_list
from immo.tasks.parquet import ClassLabel

_CALCULATOR_NOTE = re.compile(r"<<[^<>=]*=[^<>]*>>")
_POSITION = re.compile(r"(?:(?:choice|option|answer|ending)[ _]?)?(?:[a-z]|\d+)", re.IGNORECASE | re.ASCII)


class AnswerCell(NamedTuple):
    text: str = ""
    rationale: str = ""
    direct_answers: tuple[str, ...] | None = None
    label: ClassLabel | None = None


def read_answer_cell(cell: Any) -> AnswerCell:
    if isinstance(cell, ClassLabel):  # Data sets mark a hidden label with -1.
        return AnswerCell(cell.names[cell], label=cell) if 0 <= cell < len(cell.names) else AnswerCell()
    if isinstance(cell, str) and cell.startswith(("['", '["')):
        listed = written_list(text_of(cell, "answer")) or ()
        cell = list(listed) if len(listed) == VQA_ANNOTATORS else cell
    if isinstance(cell, list) and cell:
        return _from_list([item.get("answer", item) if isinstance(item, dict) else item for item in cell])
    text = text_of(cell, "answer")
    solution, mark, final = text.rpartition("####")
    if mark and final.strip() and "\n" not in final.strip() and not solution.endswith("#"):
        return AnswerCell(final.strip(), _CALCULATOR_NOTE.sub("", solution).strip())
    return AnswerCell(text)


def choice_of_label(label: ClassLabel, choices: tuple[str, ...], *, own_choices: bool) -> str:
    """Classes such as A to D point at a row's own choices. `data.choices` may reorder or rename any."""
    name = label.names[label]
    by_position = all(map(_POSITION.fullmatch, label.names)) if own_choices else name not in choices
    return choices[label] if by_position and label < len(choices) else name


def _from_list(items: list[Any]) -> AnswerCell:
    answers = texts_of(items, "answer")
    if len(answers) == VQA_ANNOTATORS and any(answers):
        return AnswerCell(Counter(filter(None, answers)).most_common(1)[0][0], direct_answers=answers)
    if len(set(answers)) > 1:
        raise BadRow(f"the answer must be one value or VQA's ten, not a list of {len(answers)}")
    return read_answer_cell(answers[0])
