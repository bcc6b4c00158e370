"""Which choice a reply names. Strict, because reinforcement learning exploits any guess."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from immo.core.thoughts import split_thought
from immo.tasks.statements import ANNOUNCEMENT, CONCLUSION, HEDGE, MAX_REPLY_CHARACTERS, RETRACTION

_NEARBY = 200


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


_OPENERS = " \n*_`\"'([{$#>:"
_CLOSERS = r"[ *_`\"')\]}$]{0,12}"
_PLAIN = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2212\uff08\uff09\uff1a\u3002\uff0e\uff0c\u3001或", "''\"\"-():..,,|"
)
_MARKUP = _pattern(r"</answer>|</?(?:b|strong)>|\\text(?:bf)?(?=\{)|\\[()\[\]]")
_LABEL = _pattern(
    r"(?P<word>(?:(?:option|choice|letter|answer) |选项)[(\[*]{0,3})?"
    r"(?P<letter>[a-z])(?:选项)?(?![\w+#]|['-]\w)"
)
_LABEL_IN_PROSE = re.compile(
    r"(?<!\w)[(\[][A-Za-z][)\]]|\*\*[A-Z]\*\*|\b(?:[Oo]ption|[Cc]hoice) [A-Z]\b"
    r"|(?:\b(?:is|be|choose|pick|select|say|think|meant?|with|probably|or|and)|'s) "
    r"(?P<bare>[A-Z])(?=[.,!)]|$| or | because )"
)
_AFTER_LABEL = re.compile(r"[ *_)\].:,\u2013\u2014-]{0,8}")
_REASON = r"\b(?:because|since|as|which|not|rather than|instead of|unlike|whereas|while)\b"
_BREAK = r"[.,;:!](?!\w)|,(?!\d)|\n|[\u2013\u2014(]|(?<= )- |/(?!\d)|[|&]|\b(?:or|and|but)\b"
_ENDS_CLAUSE = _pattern(rf"{_CLOSERS}(?:$|{_BREAK}|{_REASON}|is (?:the )?(?:correct|right|best|answer)\b)")
_ENDS_REPLY = re.compile(rf"{_CLOSERS}[.!]?{_CLOSERS}$")
_NEXT_CLAUSE = _pattern(rf"(?P<reason>{_REASON})|{_BREAK}")
_HEDGES = _pattern(r"(?: ?(?:maybe|perhaps|possibly|probably|also|actually|else|it's|it is|an?|the) )*")
_SENTENCE_END = re.compile(r"[.!](?=\s|$)|\n")
_ENDS_LINE = re.compile(rf"{_CLOSERS}[.!]?{_CLOSERS}\n")
_EXPLAINED = _pattern(rf"{_CLOSERS}[:(\u2013\u2014-][ *]{{0,3}}(?!also|maybe|possibl)\w+ \w")
_OFFER = _pattern(r"\b(?:or|also|too|actually|wait)\b|^\W*(?:and|but)\b")
_DOUBT = _pattern(
    r"\b(?:not|no|never|neither|nor|cannot|wrong|incorrect|except|without|unsure|unclear|unlikely|whether)\b"
    r"|n't\b|\?"
)
_JOINED_BEFORE = re.compile(r"(?:[^\W_]|\w'|-|\d[,/:]|(?<![^\W\d])\.)\Z")
_JOINED_AFTER = re.compile(r"[^\W_]|['-]\w|[+#%]|[.,/:]\d")
# These turn up in sentences that choose nothing ("I have no idea"), so they count only standing alone.
_EVERYDAY_WORDS = {"no", "yes", "one", "none", "both", "neither", "all", "an", "the", "it", "is", "in", "on"}


class _Found(NamedTuple):
    """The choices that the text up to `end` could mean."""

    choices: frozenset[int]
    end: int


def parse_choice(reply: str, choices: Sequence[str], *, letters: bool = True) -> int | None:
    """The index of the one choice that the reply names, by text or letter; None for none or several."""
    for exact in (reply, reply.strip()):
        if exact in choices:
            return choices.index(exact)
    if len(reply) > MAX_REPLY_CHARACTERS:
        return None
    named = _Reader.of(tuple(choices), letters).read(_tidy(_MARKUP.sub("", split_thought(reply)[1])))
    return min(named) if len({choices[index] for index in named}) == 1 else None


def _tidy(text: str) -> str:
    lines = unicodedata.normalize("NFC", text).translate(_PLAIN).splitlines()
    return "\n".join(" ".join(line.split()) for line in lines if line.strip())


def _fold(text: str) -> str:
    """Lower case on one line, with every character still in its place."""
    return text.replace("\u0130", "i").lower().replace("\u03c2", "\u03c3").replace("\n", " ")


class _Reader:
    """Each method returns all the choices that its text names, so that doubt is never lost on the way."""

    def __init__(self, choices: tuple[str, ...], letters: bool) -> None:
        self.letter_count = len(choices) if letters else 0
        self.texts = [_tidy(choice).replace("\n", " ") for choice in choices]
        self.spellings: dict[str, list[int]] = {}
        for index, text in enumerate(self.texts):
            for spelling in {_fold(text), _fold(text).rstrip(".,!?")} - {""}:
                self.spellings.setdefault(spelling, []).append(index)
        self.longest_first = sorted(self.spellings, key=len, reverse=True)

    @staticmethod
    @lru_cache(maxsize=256)
    def of(choices: tuple[str, ...], letters: bool) -> "_Reader":
        return _Reader(choices, letters)

    def read(self, reply: str) -> frozenset[int]:
        whole = self._choice_at(reply, 0)
        if whole and _ENDS_REPLY.match(reply, whole.end):
            return whole.choices
        first, *announced = ANNOUNCEMENT.split(reply)
        opening = self._opening(first)
        if not announced:
            return opening or self._mentions(reply) or self._conclusion(reply)
        named: frozenset[int] = frozenset()
        for text in announced:
            named |= self._opening(text) or self._mentions(_SENTENCE_END.split(text.lstrip(), maxsplit=1)[0])
        # A reply may go through the options before it announces one.
        return named | opening if len(opening) == 1 else named

    def _opening(self, text: str) -> frozenset[int]:
        """The choice that the text begins with, and any others that it goes on to offer."""
        found = self._choice_at(text, 0)
        if not found:
            return frozenset()
        named, at = found
        has_own_line = _ENDS_LINE.match(text, at) is not None
        while len(named) == 1 and (clause := _NEXT_CLAUSE.search(text, at)):
            at = clause.end()
            starts_sentence = _SENTENCE_END.match(text, clause.start()) is not None
            if clause["reason"]:
                at = _sentence_end(text, at)
            elif other := self._choice_at(text, at) or self._choice_at(text, _skip(_HEDGES, text, at)):
                if has_own_line and starts_sentence and _EXPLAINED.match(text, other.end):
                    at = _sentence_end(text, other.end)
                else:
                    named, at = named | other.choices, other.end
            else:
                ahead = _SENTENCE_END.split(text[at : at + _NEARBY], maxsplit=1)[0]
                if clause[0].lower() == "or" or HEDGE.search(ahead):
                    named |= self._mentions(ahead)
                elif retraction := RETRACTION.match(ahead):
                    named |= self._mentions(ahead[retraction.end() :])
                elif starts_sentence and not _OFFER.search(ahead):
                    # It explains the choice, and may well name the others.
                    at = _sentence_end(text, at)
        return named

    def _conclusion(self, text: str) -> frozenset[int]:
        """What a last sentence that begins with "So" names, after reasoning that names several choices."""
        last = _SENTENCE_END.split(text.rstrip(".!"))[-1].strip()
        if not (word := CONCLUSION.match(last)) or HEDGE.search(last):
            return frozenset()
        return self._opening(last[word.end() :].lstrip(", ")) or self._mentions(last)

    def _choice_at(self, text: str, start: int) -> _Found | None:
        """A choice's text, letter or both, that fills a clause from `start` on."""
        for at in _past_openers(text, start):
            spelt, labelled = self._text_at(text, at), self._label_at(text, at)
            if spelt and not _ENDS_CLAUSE.match(text, spelt.end):
                spelt = None
            if spelt and labelled and spelt.end == labelled.end:
                # "(A)" may be the first choice, or the choice whose text is A.
                return _Found(spelt.choices | labelled.choices, spelt.end)
            if found := max(filter(None, (spelt, labelled)), key=lambda found: found.end, default=None):
                return found
        return None

    def _text_at(self, text: str, at: int) -> _Found | None:
        ahead = _fold(text[at : at + len(self.longest_first[0])]) if self.longest_first else ""
        for spelling in self.longest_first:
            end = at + len(spelling)
            if ahead.startswith(spelling) and not _JOINED_AFTER.match(text, end):
                return _Found(self._closest(spelling, text[at:end]), end)
        return None

    def _closest(self, spelling: str, written: str) -> frozenset[int]:
        """Case and final punctuation count only where they alone tell choices apart."""
        fitting, written = self.spellings[spelling], written.replace("\n", " ")
        exact = [index for index in fitting if self.texts[index] == written]
        same_case = [index for index in fitting if self.texts[index].startswith(written)]
        return frozenset(exact or same_case or fitting)

    def _label_at(self, text: str, at: int) -> _Found | None:
        label = _LABEL.match(text, at)
        if not label or not label["letter"].isascii():
            return None
        index = ord(label["letter"].lower()) - ord("a")
        if index >= self.letter_count:
            return None
        marked = bool(label["word"]) or text.startswith((")", "]"), label.end())
        stands_alone = marked or _ENDS_CLAUSE.match(text, label.end())
        for after in _past_openers(text, _skip(_AFTER_LABEL, text, label.end())):
            spelt = self._text_at(text, after)
            if spelt and _ENDS_CLAUSE.match(text, spelt.end):
                if index in spelt.choices and "," not in text[label.end() : after]:
                    return _Found(frozenset({index}), spelt.end)
                return _Found(spelt.choices | {index}, spelt.end) if stands_alone else None
        # A bare letter that is also a choice means that choice. Only B beside the choice b stays in doubt.
        is_a_choice = label["letter"] in self.texts or label["letter"] in self.spellings
        if not stands_alone or (is_a_choice and not marked) or _denied(text, label.end()):
            return None
        return _Found(frozenset({index}), label.end())

    def _mentions(self, text: str) -> frozenset[int]:
        """The choices named anywhere in plain prose. Prose that denies or asks names none."""
        named: set[int] = set()
        rest = _fold(text)
        for spelling in self.longest_first:
            if spelling in _EVERYDAY_WORDS or (len(spelling) == 1 and not spelling.isdigit()):
                continue
            at = -1
            while (at := rest.find(spelling, at + 1)) >= 0:
                end = at + len(spelling)
                if not _JOINED_BEFORE.search(text, max(at - 2, 0), at) and not _JOINED_AFTER.match(text, end):
                    named |= self._closest(spelling, text[at:end])
                    rest = rest[:at] + "\0" * len(spelling) + rest[end:]
        for label in _LABEL_IN_PROSE.finditer(text):
            at = label.start("bare") if label["bare"] else label.start()
            if rest[label.end() - 1] != "\0" and (found := self._choice_at(text, at)):
                named |= found.choices
        everyday = _EVERYDAY_WORDS & self.spellings.keys() & set(re.findall(r"\w+", rest))
        if named and everyday:
            return frozenset()
        return frozenset() if _DOUBT.search(rest) else frozenset(named)


def _denied(text: str, at: int) -> bool:
    return (
        re.match(rf"{_CLOSERS}(?:is ?n[o']t|is wrong|is incorrect|\?)", text[at : at + 30], re.I) is not None
    )


def _sentence_end(text: str, at: int) -> int:
    end = _SENTENCE_END.search(text, at)
    return end.start() if end else len(text)


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _past_openers(text: str, start: int) -> Iterator[int]:
    """Every place up to the first word, since a choice may itself begin with a bracket or a quote."""
    for at in range(start, min(start + 12, len(text))):
        yield at
        if text[at] not in _OPENERS and not text.startswith(("- ", "\u2022 "), at):
            return
