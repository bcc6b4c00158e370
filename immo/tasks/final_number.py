"""The one number that a reply gives as its answer. The key plays no part in finding it."""

import re
from dataclasses import dataclass
from itertools import pairwise

from immo.tasks.quantities import Quantity, find_quantities, plain
from immo.tasks.statements import CONCLUSION, HEDGE, Statement, announced, opening, sentences

_OPERATOR = r"[-+*/^:\u00f7\u00b1]"
# Next to one of these, a number is part of a sum, a list, a range, a bound or a word.
_BOUND_BEFORE = re.compile(
    rf"(?:[\d)%] ?{_OPERATOR} ?\(?|\d[.,]|\d,? (?:and|to|x) |\d, "
    r"|[a-z][-+*/^_]|\b[a-z] [-+*/] |[\^\u221a\u00b1{]"
    r"|[<>\u2264\u2265\u2260] ?|\\[a-z]+ ?|[a-z]\("
    r"|(?:\b(?:or|nor|not|than|at least|at most|up to|over|under|above|below|between"
    r"|except|anything but|twice|root of|half of)|n't) )$"
)
_BOUND_AFTER = re.compile(
    rf"[a-z\d^!+\u03c0\u221a]|[.,:]\d|,? ?(?:{_OPERATOR}|x|and|to|plus|minus|times|,) ?[-$(]?\d"
    r"| ?[-+*/] ?[a-z]\b"
    r"|\(| ?[\\?<>\u2264\u2265\u03c0\u221a]| [b-z]\b(?!-[a-z]{2})| [ap]\.? ?m\b"
    r"|(?: [a-z]+)?,? \(?or (?:[-$]?\d|more|less|fewer|so\b|maybe|perhaps)|,? \(?or\b"
    r"| (?:squared|cubed|factorial|pi|and a half|is (?:not|wrong|incorrect)|isn't"
    r"|half|halves|(?:third|quarter|fourth|fifth|sixth|eighth|tenth)s?(?! [a-z])|trillion)\b"
)
_DOUBT = re.compile(r"\b(?:not|never|cannot|unsure|whether|either|if|wrong|incorrect)\b|n't\b|\?")
_ONE_AS_A_NUMBER = re.compile(r"(?:^|\b(?:is|are|was|has|only|just|exactly) )$")
_ASIDE = re.compile(r" \((?=[^()]*\d)[^()]*[a-z+*=][^()]*\)")
_LIST_MARK = re.compile(r"^(?:\d{1,2}[.)]|[*\u2022]) (?=\S)", re.MULTILINE)
_BETWEEN_ITEMS = re.compile(r"[ ;|(]+")
_LABEL = re.compile(r"(?:a|ans|result|total): ?")
_ASSIGNED = re.compile(r"\b([a-z]) ?= ?-?[\d.]+(?:[,;]| and) .*\b\1 ?=")
_OR = re.compile(r"\bor\b")
_INFERENCE = re.compile(r"[,;] (?:and )?(?:so|therefore|thus|hence),? ")
_MAX_SENTENCE = 1000
_NEARBY = 20


@dataclass(frozen=True, slots=True)
class Stated:
    quantity: Quantity
    text: str


def final_number(reply: str, question: str = "") -> Stated | None:
    """None for a reply that gives no number, or several, or doubts its own. The reply must be tidy."""
    reader = _Reader(plain(question))
    if len(_LIST_MARK.findall(reply)) > 1:
        reply = _LIST_MARK.sub("", reply)
    statements = [each for each in announced(reply) if each.enclosed or _has_number(each.text)]
    statements = [s for s in statements[:-1] if reader.read(s) or not _leads_up(s)] + statements[-1:]
    first = opening(reply)
    if _is_bare(first.text):
        statements.append(first)
    if not statements:
        return reader.conclusion(sentences(reply))
    found = [reader.read(statement) for statement in statements]
    values = {stated and stated.quantity.value for stated in found}
    if len(values) > 1 or found[0] is None:
        return None
    return None if any(_offers_another(each, found[0]) for each in statements) else found[0]


class _Reader:
    """Numbers and words that a reply repeats from the question are not its own claims."""

    def __init__(self, question: str) -> None:
        self.given = {quantity.value for quantity in find_quantities(question)}
        self.given_doubts = set(_DOUBT.findall(question)) - {"?"}

    def read(self, statement: Statement) -> Stated | None:
        if len(statement.text) > _MAX_SENTENCE:
            return None
        text = plain(statement.claim if _has_number(statement.claim) else statement.text)
        if HEDGE.search(text) or set(_DOUBT.findall(text)) - self.given_doubts:
            return None
        if "=" in text and (_OR.search(text) or _ASSIGNED.search(text)):
            return None
        if not _OR.search(text) and _has_number(shorter := _ASIDE.sub("", text)):
            text = shorter
        # "5!" alone is a factorial, but a sentence may end in an exclamation mark.
        if re.search("[a-z]", text) or (statement.announced and not statement.enclosed):
            text = text.rstrip("!")
        return self._only_number(text.rpartition("=")[2].strip())

    def conclusion(self, steps: list[str]) -> Stated | None:
        """Without an announcement, the last sentence with a number counts if it plainly concludes."""
        numeric = [at for at, step in enumerate(steps) if _has_number(step)]
        if not numeric:
            return None
        *earlier, last = (steps[at] for at in numeric)
        *premises, inferred = _INFERENCE.split(last)
        if premises and _has_number(inferred) and not any(map(HEDGE.search, premises)):
            last = f"So {inferred}"
        statement = Statement(last, "\n".join(steps[numeric[-1] + 1 :]))
        stated = self.read(statement)
        if not stated or statement.second_thoughts or any(map(HEDGE.search, earlier)):
            return None
        if any(_same_but_for_numbers(step, last) for step in earlier):
            return None
        if not earlier or CONCLUSION.match(last) or _LABEL.match(plain(last)) or "=" in plain(last):
            return stated
        if before := self.read(Statement(earlier[-1])):
            return stated if before.quantity.value == stated.quantity.value else None
        return stated if _is_bare(last) else None

    def _only_number(self, text: str) -> Stated | None:
        found = _numbers(text)
        own = [quantity for quantity in found if quantity.value not in self.given] or found
        if len({_share(quantity) for quantity in own}) != 1:
            return None
        if any(
            _share(a) != _share(b)
            and _BETWEEN_ITEMS.fullmatch(text, a.end, b.start)
            and (a in own or b in own)
            for a, b in pairwise(found)
        ):
            return None
        first, last = own[0], own[-1]
        if len(own) > 1 and re.search(_OPERATOR, text[first.end : last.start]):
            return None
        if _BOUND_BEFORE.search(text, max(first.start - _NEARBY, 0), first.start):
            return None
        if _BOUND_AFTER.match(text, last.end):
            return None
        return Stated(first, text[first.start : first.end])


def _numbers(text: str) -> list[Quantity]:
    """Those in digits, or else those in words."""
    found = list(find_quantities(text))
    return [quantity for quantity in found if not quantity.in_words] or [
        quantity
        for quantity in found
        if quantity.value != 1 or _ONE_AS_A_NUMBER.search(text[: quantity.start][-_NEARBY:])
    ]


def _share(quantity: Quantity) -> object:
    return quantity.value / 100 if quantity.unit == "%" else quantity.value


def _has_number(sentence: str) -> bool:
    return bool(_numbers(plain(sentence)))


def _is_bare(sentence: str) -> bool:
    text = plain(sentence)
    found = _numbers(text)
    return len(found) == 1 and not re.search(r"[\w:]", text[: found[0].start] + text[found[0].end :])


def _leads_up(statement: Statement) -> bool:
    """As "The answer is the sum of 20 and 4" does to a later statement."""
    text = plain(statement.text)
    is_work = re.search(r"[=*+]|\b(?!and\b)[a-z]{3}", text)
    return bool(is_work) and not (statement.enclosed or HEDGE.search(text) or _OR.search(text))


def _offers_another(statement: Statement, stated: Stated) -> bool:
    following = [each for each in sentences(statement.rest) if _has_number(each)][:1]
    listed = [each for each in following if _is_bare(each)]
    others = (q for each in statement.second_thoughts + listed for q in _numbers(plain(each)))
    return any(other.value != stated.quantity.value for other in others)


def _same_but_for_numbers(one: str, other: str) -> bool:
    """As are "It is 3" and "It is 4", which list answers. Two sums of one form are steps of a solution."""
    one, other = plain(one).rstrip("."), plain(other).rstrip(".")
    forms = {re.sub(r"-?\d[\d.,/]*", "0", each) for each in (one, other)}
    return one != other and len(forms) == 1 and not ("=" in one and len(_numbers(one)) > 1)
