"""Text and lists of choices, out of cells."""

import ast
import json
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

from immo.core.episode import ImageRef
from immo.tasks.faults import BadRow
from immo.utils.text_files import BLANKS, normalize_text

MAX_CHARACTERS = 100_000

_SEPARATORS = ("|", "\n", ";", ",")
_ITEM = re.compile(
    r"""\s*(?:(?P<quoted>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\s*,?|(?P<bare>[^,\[\]"'\s][^,\[\]]*)(?:,|$))""",
    re.DOTALL,
)
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def text_of(cell: Any, column: str) -> str:
    if isinstance(cell, str):
        if len(cell) > MAX_CHARACTERS:
            raise BadRow(f"the {column} is over the limit of {MAX_CHARACTERS:,} characters")
        if not cell.isascii() and _LONE_SURROGATE.search(cell):
            raise BadRow(f"the {column} holds half of a Unicode character")
        return normalize_text(cell)
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, BadRow):
        raise cell
    if isinstance(cell, ImageRef):
        raise BadRow(f"the {column} is stored as bytes, not as text")
    if isinstance(cell, list) and len(cell) <= 1:
        return text_of(cell[0], column) if cell else ""
    if isinstance(cell, dict) and "path" in cell:
        return text_of(cell["path"], column)
    if isinstance(cell, list | dict):
        raise BadRow(f"the {column} must be one value, not several")
    return str(cell)


def texts_of(cell: Any, column: str) -> tuple[str, ...]:
    return tuple(text_of(item, column) for item in (cell if isinstance(cell, list) else [cell]))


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
    return tuple(item.strip(BLANKS) for item in items)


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
