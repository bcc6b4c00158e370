"""Refuses a file whose pictures, videos or sounds no model would be given."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, cast

from immo.data.arrow import CLIP_SUFFIXES
from immo.data.layouts.cells import IMAGE_SUFFIXES, embeds_image
from immo.data.layouts.columns import key_of
from immo.data.layouts.entries import Entry
from immo.data.layouts.rows import BLANK, Source
from immo.utils.errors import UserError
from immo.utils.files import Record

_CLIP = re.compile(r"(?:video|audio)s?(?:path|file|filename|url)?s?")
_ID = re.compile(r"(?:image|img|photo|picture|(?P<clip>video|audio))(?:id|name)s?")
_PASTED = "there is no image, and no model would see the pasted pictures. Name their files in an image column"
_HAS_CLIP = "the column {0!r} has a video or a sound, and members take only images. Add a column of frames"
_HAS_IMAGE = "the column {0!r} has an image that no model would see. Read it: --set data.columns.image={0}"


def refuse_unseen_media(source: Source, entries: Sequence[Entry]) -> None:
    for entry, fault in _unseen(source, entries):
        cure = "or go without: --set data.columns.image=null"
        raise UserError(f"In {source.path}, {entry.row.where}, {fault}, {cure}.")


def _unseen(source: Source, entries: Sequence[Entry]) -> Iterator[tuple[Entry, str]]:
    """Beside an image, a path or an id is most often that image's own, or that of its video."""
    yield from ((entry, _PASTED) for entry in entries if source.has_pasted_pictures and not entry.images)
    have_images = any(entry.images for entry in entries)
    for name in dict.fromkeys(name for entry in entries for name in entry.unread):
        filled = [(e, list(_values(cast(Record, e.row.cells)[name]))) for e in entries if name in e.unread]
        id = None if have_images else _ID.fullmatch(key_of(name))
        if id or _CLIP.fullmatch(key_of(name)):
            fault = _HAS_IMAGE if id and not id["clip"] else _HAS_CLIP
            yield from ((entry, fault.format(name)) for entry, values in filled if values)
        yield from ((e, _HAS_IMAGE.format(name)) for e, values in filled if any(map(embeds_image, values)))
        for suffixes, fault in ((IMAGE_SUFFIXES, _HAS_IMAGE), (CLIP_SUFFIXES, _HAS_CLIP)):
            files = [(e, v) for e, values in filled for v in values if _ending(v).endswith(suffixes)]
            # Several words that end in a file's name are a sentence, unless most of the column ends so.
            most = 2 * len(files) > sum(bool(values) for _, values in filled)
            yield from ((e, fault.format(name)) for e, v in files if not e.images and (most or " " not in v))


def _values(cell: Any) -> Iterator[Any]:
    if isinstance(cell, list | dict):
        for item in cell.values() if isinstance(cell, dict) else cell:
            yield from _values(item)
    elif cell not in BLANK:
        yield cell


def _ending(value: Any) -> str:
    return value[-12:].rstrip("'\"]").lower() if isinstance(value, str) else ""
