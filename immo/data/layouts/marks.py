"""A row's images, and the marks by which its texts name them."""

import itertools
import re
from functools import partial
from typing import Any

from immo.core.episode import image_mark
from immo.data.faults import BadRow
from immo.data.layouts.cells import Image, images_of
from immo.utils.files import Record

MAX_IMAGES = 64
PLACEHOLDER = "<image>"

_MARK = re.compile(r"<image[ _]?([0-9]{1,4})>", re.IGNORECASE)


def with_images(fields: Record, column: object) -> Record:
    """Adds `images` and, if a conversation places them, how many it has `shown`. `column` is the setting."""
    images = {} if column is None else _numbered_images(fields)
    question, hint, in_all = fields["question"], fields["hint"], fields.get("placeholders")
    asked = _marks(question, hint, fields.get("choices"))
    if asked - images.keys() and (len(images) > 1 or (column == "" and len(asked) > len(images))):
        have = ", ".join(map(str, images)) or "none (see data.columns.image)"
        raise BadRow(f"its text names image {min(asked - images.keys())}, but its images are {have}")
    if in_all and PLACEHOLDER in question and not images and column is not None:
        raise BadRow("its messages show an image, but it has none (see data.columns.image)")
    if len(images) > 1:
        # An image that only the rationale names is left out, and the rest are numbered from 1.
        privileged = _marks(fields.get("rationale")) - asked if asked else ()
        images = {number: image for number, image in images.items() if number not in privileged}
        marks = {old: image_mark(new) for new, old in enumerate(images, 1)}
        fields = fields | {n: _renumbered(fields.get(n), marks) for n in ("choices", "answer")}
        hint, question = _renumbered([hint, question], marks)
    here, places, shown = (hint + question).count(PLACEHOLDER), map(image_mark, itertools.count(1)), None
    if len(images) > 1 and (count := in_all or here) > 1:
        if count != len(images):
            raise BadRow(f"it has {len(images)} image(s), but {count} {PLACEHOLDER} marks")
        numbered, shown = partial(re.sub, PLACEHOLDER, lambda _: next(places)), here
        hint, question = map(numbered, (hint, question)) if here > 1 else (hint, question)
    if here and (images or in_all):  # A model's processor places a single image itself.
        hint, question = (re.sub(rf"{PLACEHOLDER}\s*", "", text).strip() for text in (hint, question))
    return fields | {"question": question, "hint": hint, "images": tuple(images.values()), "shown": shown}


def _numbered_images(fields: Record) -> dict[int, Image]:
    """By the number that the row's marks give each: its column's, or else its place in a list."""
    plain = images_of(fields.get("image"))
    if len(plain) < 2 and "numbered" not in fields and "pictures" not in fields:
        return dict(enumerate(plain, 1))
    columns = {number: images_of(cell) for number, cell in fields.get("numbered", {}).items()}
    by_number = {number: found[0] for number, found in columns.items() if len(found) == 1}
    plain += [image for found in columns.values() if len(found) > 1 for image in found]
    plain += [image for image in images_of(fields.get("pictures")) if image not in plain]
    # A plain column beside numbered ones often repeats the first.
    others = [image for image in plain if image not in by_number.values()]
    if (count := len(by_number) + len(others)) > MAX_IMAGES:
        raise BadRow(f"it has {count:,} images, over the limit of {MAX_IMAGES}")
    free = (number for number in itertools.count(1) if number not in by_number)
    return dict(sorted((by_number | dict(zip(free, others, strict=False))).items()))


def _marks(*cells: Any) -> set[int]:
    return set(map(int, _MARK.findall(str(cells))))


def _renumbered(cell: Any, marks: dict[int, str]) -> Any:
    if isinstance(cell, dict):
        return type(cell)({key: _renumbered(item, marks) for key, item in cell.items()})
    if isinstance(cell, list):
        return [_renumbered(item, marks) for item in cell]
    return _MARK.sub(lambda mark: marks.get(int(mark[1]), mark[0]), cell) if isinstance(cell, str) else cell
