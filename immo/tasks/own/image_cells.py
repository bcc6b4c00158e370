"""The images that a cell names or holds."""

import base64
import re
from contextlib import suppress
from functools import partial
from typing import Any

from immo.core.episode import ImageRef
from immo.core.images import SUFFIXES, check_image
from immo.tasks.faults import BadRow
from immo.tasks.own.cells import text_of
from immo.tasks.parquet import embedded_name
from immo.utils.errors import UserError

# How JPEG, PNG, GIF, WebP, BMP and TIFF files begin in base64.
_BASE64 = re.compile(
    r"data:image/[\w.+-]+;base64,|(?=(?:/9j/|iVBORw0KGgo|R0lGOD|UklGR|Qk[0-3]|SUkq|TU0A)[A-Za-z0-9+/]{40})"
)
_QUOTED_ITEM = re.compile(r"'([^']*)'|\"([^\"]*)\"")
_SEPARATOR = re.compile(r"[|;,\n]")
_SUFFIXES = tuple(SUFFIXES)


def images_of(cell: Any) -> list[str | ImageRef]:
    """Paths and embedded images, from one value, a list, or a list written as text."""
    if isinstance(cell, ImageRef):
        return [cell]
    if isinstance(cell, list):
        return [image for item in cell for image in images_of(item)]
    if isinstance(cell, dict) and (keys := [key for key in ("image", "path", "url") if key in cell]):
        return next(filter(None, (images_of(cell[key]) for key in keys)), [])  # All name the same image.
    if isinstance(cell, str):
        if start := _BASE64.match(cell):
            return [_decoded(cell[start.end() :])]
        if cell.startswith(("['", '["', "[]")) and cell.endswith("]"):
            return images_of([single or double for single, double in _QUOTED_ITEM.findall(cell)])
    text = text_of(cell, "image")
    listed = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    paths = [path.strip() for path in _SEPARATOR.split(listed)]
    if len(paths) > 1 and all(path.lower().endswith(_SUFFIXES) for path in paths):
        return list(paths)
    return [text] if text else []


def embeds_image(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_BASE64.match(cell[:100].lstrip("['\"")))
    if isinstance(cell, list | dict):
        return any(map(embeds_image, cell.values() if isinstance(cell, dict) else cell))
    if isinstance(cell, ImageRef):
        with suppress(UserError):  # Any column of bytes comes as an image, even one of hashes.
            check_image(cell)
            return True
    return False


def names_image(cell: Any) -> bool:
    if isinstance(cell, list | dict):
        return any(map(names_image, cell.values() if isinstance(cell, dict) else cell))
    return isinstance(cell, str) and cell[-12:].rstrip("'\"]").lower().endswith(_SUFFIXES)


def _decoded(text: str) -> ImageRef:
    try:
        content = base64.b64decode(text + "==")  # Some programs leave the padding out.
    except ValueError as error:
        raise BadRow("the image is not valid base64; it may have been cut short") from error
    return ImageRef(embedded_name("base64", content), partial(bytes, content))
