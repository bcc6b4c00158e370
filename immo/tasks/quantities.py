"""Numbers as people write them, with their units, compared by value."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: n for n, word in enumerate(_SMALL.split())} | {
    word: 10 * n for n, word in enumerate(_TENS.split(), 2)
}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
# Each unit's spellings, the first being its name. A plural s is understood.
_SPELLINGS = (
    "% percent|\u00b0 degree deg|\u00b0c celsius|\u00b0f fahrenheit|rad radian|"
    "$ dollar usd|\u00a2 cent|\u20ac euro eur|\u00a3 gbp|\u00a5 yen yuan|"
    "mm millimeter millimetre|cm centimeter centimetre|m meter metre|km kilometer kilometre|"
    "inch inches|ft foot feet|yd yard|mi mile|mg milligram|g gram|kg kilogram|oz ounce|lb pound|"
    "ml milliliter millilitre|l liter litre|s sec second|min minute|h hr hour|day|week|month|year|"
    "mph|km/h kph|m/s|unit"
)
_UNITS = {
    spelling + plural: unit.split()[0]
    for unit in _SPELLINGS.split("|")
    for spelling in unit.split()
    for plural in ("", "s")[: 1 + (len(spelling) > 1)]
}
_DEGREES = ({"\u00b0", "\u00b0c"}, {"\u00b0", "\u00b0f"})
_CURRENCY = "$\u20ac\u00a3\u00a5"
_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3}){1,20}(?!\d)|\d{1,100})(?:\.\d{1,100})?|\.\d{1,100}"
_QUANTITY = re.compile(
    rf"(?:(?<![\w)\]])(?P<sign>-|\+|negative |(?<!\d )minus ))?(?:(?P<currency>[{_CURRENCY}]) ?(?P<late>-)?)?"
    rf"(?:(?<![a-z\d])(?:(?P<whole>\d{{1,100}}) (?=\d+/\d))?(?P<top>{_DIGITS})(?: ?/ ?(?P<bottom>{_DIGITS}))?"
    r"(?:(?:e| ?[*x] ?10\^)\(?(?P<exponent>[-+]?\d{1,3})\)?)?"
    rf"|\b(?P<words>(?:{_TENS.replace(' ', '|')})[- ](?:{'|'.join(_SMALL.split()[1:10])})"
    rf"|{'|'.join(_WORDS)})\b)"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
    r"(?: ?(?P<power>square |sq\.? |cubic )?"
    rf"(?P<unit>{'|'.join(map(re.escape, sorted(_UNITS, key=len, reverse=True)))})"
    r"(?:\^?(?P<raised>[23]))?(?![a-z\d]))?"
)
_POWERS = {"sq": "2", "cu": "3"}
_PLAIN = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00d7": "*", "\u00b7": "*", "\u2248": "=", "\u00ba": "\u00b0"}
    | {"\u00b2": "^2", "\u00b3": "^3", "\u2019": "'"}
    | {chr(code): f" {chr(code)}" for code in (*range(0xBC, 0xBF), *range(0x2150, 0x215F))}
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"<<[^<>]{0,200}>>", ""),  # GSM8K's notes for its calculator.
        (r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}", r" \1 "),
        (r"\^ ?(?:\\circ|\{\\circ\})|\\degree", "\u00b0"),
        (r"(?<!\\)\$(?=\S)([^$\n]{1,200})(?<=[^\s\\,/(=-])\$(?![\d.])", r"\1"),
        (r"\{,\}|,\\!", ","),
        (r"\\[dt]?frac ?(?:\{(-?)([\d.,]+)\}|(\d)) ?(?:\{([\d.,]+)\}|(\d))", r" \1\2\3/\4\5"),
        (r"\\(?:times|cdot)", "*"),
        (r"\\approx", "="),
        (r"\^\{([-+]?\d+)\}", r"^\1"),
        (r"\\(?=[$%])|\$\$|`|</?(?:b|strong)>|(?<!\d)\*\*|\*\*(?!\d)", ""),
        (r"\\[,;:! ()\[\]]|\\left|\\right|~", " "),
        (r" +", " "),
        (r"(?<![\w)] )(?<![\w)])- (?=[\d.,]+/)", "-"),
        (r"(\bis|\bwas|=) - (?=\$?\d)", r"\1 -"),
        (r"(?:\u00b0 ?|degrees )(?:(c)(?:elsius)?|(f)(?:ahrenheit)?)\b", "\u00b0\\1\\2"),
    )
]
_MOST_ERROR = Fraction(1, 10**6)


@dataclass(frozen=True, slots=True)
class Quantity:
    """`start` and `end` are its place in the plain text."""

    value: Fraction
    unit: str
    start: int
    end: int
    in_words: bool


def plain(text: str) -> str:
    """In lower case, with LaTeX, Markdown and Unicode's signs turned into what a keyboard has."""
    text = unicodedata.normalize("NFKC", text.translate(_PLAIN)).replace("\u2044", "/").lower()
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def find_quantities(text: str) -> Iterator[Quantity]:
    """In plain text. Digits with a leading zero are a code, not a number."""
    for match in _QUANTITY.finditer(text):
        if match["words"]:
            value = Fraction(sum(_WORDS[word] for word in re.split("[- ]", match["words"])))
        else:
            top, bottom = (Fraction((match[part] or "1").replace(",", "")) for part in ("top", "bottom"))
            if not bottom or re.match(r"0\d", match["top"]):
                continue
            value = (int(match["whole"] or 0) + top / bottom) * Fraction(10) ** int(match["exponent"] or 0)
        value *= _SCALES.get(match["scale"], 1)
        negative = match["late"] or match["sign"] not in (None, "+")
        unit = _UNITS.get(match["unit"]) or match["currency"] or ""
        unit += match["raised"] or _POWERS.get((match["power"] or "")[:2], "")
        yield Quantity(-value if negative else value, unit, *match.span(), bool(match["words"]))


def read_quantity(text: str) -> Quantity | None:
    """The number that the whole text is, with or without a unit of measure."""
    text = plain(text).removesuffix(".")
    first = next(find_quantities(text), None)
    return first if first and (first.start, first.end) == (0, len(text)) else None


def same_quantity(key: Quantity, said: Quantity, decimals: int | None = None) -> bool:
    """A unit may be left out, but not changed. 50% is 50, and also 0.5."""
    units = {key.unit, said.unit} - {""}
    if len(units) > 1 and units not in _DEGREES:
        return False
    if _same_value(key.value, said.value, decimals):
        return True
    right, given = (each.value / 100 if each.unit == "%" else each.value for each in (key, said))
    return _same_value(right, given, decimals)


def _same_value(right: Fraction, given: Fraction, decimals: int | None) -> bool:
    if decimals is not None:
        return round(right, decimals) == round(given, decimals)
    # 0.333333 passes for a third, but 0 does not pass for a very small key.
    return abs(right - given) <= _MOST_ERROR * min(Fraction(1, 2), 10 * abs(right))
