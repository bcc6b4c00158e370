"""Numbers as people write them, compared by value."""

import re
from fractions import Fraction
from typing import NamedTuple

_MAX_CHARACTERS = 200
_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+"
_CURRENCY = "$\u20ac\u00a3\u00a5"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?[{_CURRENCY}]? ?(?P<late_sign>-?)"
    rf"(?:(?P<whole>\d+) (?=\d+/))?(?P<top>{_DIGITS})(?: ?/ ?(?P<bottom>{_DIGITS}))?"
    rf"(?: ?[%\u00b0{_CURRENCY}],?)?(?P<words>(?: [^\W\d_][^\W\d_]*(?:-[^\W\d_]+)?){{0,5}})"
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([-\d.,]+)\}\{([\d.,]+)\}")
_NOT_A_UNIT = re.compile(
    r"\b(?:or|and|not|no|is|maybe|perhaps|plus|minus|hundred|thousand|million|billion|dozen|squared|pi|[a-z])\b"
)


class Number(NamedTuple):
    value: Fraction
    words: str


def read_number(text: str) -> Number | None:
    """The number that the whole text is, with or without a unit."""
    if len(text) > _MAX_CHARACTERS:
        return None
    text = _LATEX_FRACTION.sub(r" \1/\2", text.replace("\u2212", "-").replace("\\$", "$"))
    match = _NUMBER.fullmatch(" ".join(text.lower().split()))
    if not match or _NOT_A_UNIT.search(match["words"]) or re.match(r"0\d", match["top"]):
        return None
    top, bottom = (Fraction((match[part] or "1").replace(",", "")) for part in ("top", "bottom"))
    if not bottom:
        return None
    value = int(match["whole"] or 0) + top / bottom
    return Number(-value if "-" in match["sign"] + match["late_sign"] else value, match["words"])


def same_number(key: str, said: str, decimals: int | None) -> bool:
    right, given = read_number(key), read_number(said)
    if not right or not given or right.words:
        return False
    if decimals is None:
        return right.value == given.value
    return round(right.value, decimals) == round(given.value, decimals)
