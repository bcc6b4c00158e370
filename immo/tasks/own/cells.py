"""Text out of cells."""

import math
import re
from typing import Any

from immo.core.episode import ImageRef
from immo.tasks.faults import BadRow
from immo.utils.text_files import normalize_text

MAX_CHARACTERS = 100_000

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
    if isinstance(cell, dict):
        fields = ", ".join(list(cell)[:8])
        raise BadRow(f"the {column} has several fields ({fields}); name one in data.columns, as COLUMN.FIELD")
    if isinstance(cell, list):
        raise BadRow(f"the {column} must be one value, not several")
    return str(cell)


def texts_of(cell: Any, column: str) -> tuple[str, ...]:
    return tuple(text_of(item, column) for item in (cell if isinstance(cell, list) else [cell]))
