"""Lists of choices, out of cells."""

import ast
import json
import re
import string
import warnings
from collections.abc import Sequence
from typing import Any

from immo.tasks.own.cells import text_of, texts_of
from immo.utils.text_files import BLANKS

_SEPARATORS = ("|", "\n", ";", ",")
_ITEM = re.compile(
    r"""\s*(?:(?P<quoted>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\s*,?|(?P<bare>[^,\[\]"'\s][^,\[\]]*)(?:,|$))""",
    re.DOTALL,
)
_LETTERED = re.compile(r"\(?([A-Za-z]) ?[).:]\s*(\S.*)", re.DOTALL)
_BEFORE_LETTER = re.compile(r"(?<=[^\s,;|])[\s,;|]++(?=\(?[A-Za-z][).:] )")


def choices_of(cell: Any) -> tuple[str, ...] | str:
    """The choices, or else the cell's text, which only the whole column shows how to split."""
    if isinstance(cell, dict):
        if isinstance(cell.get("text"), list):
            return texts_of(cell["text"], "choice")
        cell = [cell[key] for key in sorted(cell, key=lambda key: (len(key), key))]
    if isinstance(cell, list):
        return texts_of(
            [item.get("text", item) if isinstance(item, dict) else item for item in cell], "choice"
        )
    return text_of(cell, "choices") or ()


def labels_of(cell: Any) -> tuple[str, ...]:
    """What the file itself calls each choice, as in ARC."""
    if isinstance(cell, dict) and isinstance(cell.get("label"), list):
        return texts_of(cell["label"], "choice's label")
    if isinstance(cell, list) and all(isinstance(item, dict) and "label" in item for item in cell):
        return texts_of([item["label"] for item in cell], "choice's label")
    return ()


def without_letters(choices: Sequence[str]) -> tuple[str, ...] | None:
    """The choices without their own "A)", "(B)" or "C.". None unless all have one, in order."""
    texts = []
    for place, choice in enumerate(choices):
        match = _LETTERED.fullmatch(choice)
        if choice and not (match and string.ascii_lowercase.index(match[1].lower()) == place):
            return None
        texts.append(match[2] if match else "")
    return tuple(texts) if sum(map(bool, texts)) > 1 else None


def find_separator(cells: Sequence[str]) -> str:
    """The first that half of the cells use, so that a comma within a choice splits nothing."""
    uses = {separator: sum(separator in cell for cell in cells) for separator in _SEPARATORS}
    common = [separator for separator, count in uses.items() if 2 * count >= len(cells)]
    return common[0] if common else max(uses, key=uses.__getitem__)


def split_choices(cell: str, separator: str) -> tuple[str, ...]:
    # In "1,000, 2,000" the spaces show which commas separate.
    items = (
        re.split(r"(?<!\d),|,(?!\d)", cell) if separator == "," and ", " in cell else cell.split(separator)
    )
    choices = tuple(item.strip(BLANKS) for item in items)
    if _LETTERED.match(cell) and not without_letters(choices):  # Such as "A) red, dark B) blue".
        at_letters = tuple(_BEFORE_LETTER.split(cell))
        return at_letters if without_letters(at_letters) else choices
    return choices


def written_list(cell: str) -> tuple[str, ...] | None:
    """A list as JSON, Python or NumPy prints it. Numbers stay as they are written."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    inside, at, items = cell[1:-1].strip(), 0, []
    while at < len(inside):
        if not (item := _ITEM.match(inside, at)):
            return None
        items.append(_unquoted(item["quoted"]) if item["quoted"] else item["bare"])
        at = item.end()
    return texts_of(items, "choice")


def _unquoted(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    for read in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                return str(read(literal))
        except (ValueError, SyntaxError):
            continue
    return literal[1:-1]
