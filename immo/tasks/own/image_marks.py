"""How users' texts point at images: a bare `<image>` for the next one, or a mark with a number."""

import itertools
import re
from collections.abc import Mapping

from immo.core.episode import image_mark

PLACEHOLDER = "<image>"

_MARK = re.compile(r"<image[ _]?([0-9]{1,4})>", re.IGNORECASE)


def numbers_in(*texts: str) -> set[int]:
    return {int(number) for text in texts for number in _MARK.findall(text)}


def renumbered(text: str, numbers: Mapping[int, int]) -> str:
    """In the one spelling that members understand."""
    return _MARK.sub(lambda mark: image_mark(new) if (new := numbers.get(int(mark[1]))) else mark[0], text)


def numbered(*texts: str) -> list[str]:
    """The placeholders as marks, counted through all the texts."""
    count = itertools.count(1)
    return [re.sub(PLACEHOLDER, lambda _: image_mark(next(count)), text) for text in texts]


def without_placeholders(text: str) -> str:
    """A model's processor places a single image itself."""
    return re.sub(rf"{PLACEHOLDER}\s*", "", text).strip() if PLACEHOLDER in text else text
