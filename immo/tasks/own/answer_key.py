"""What an answer column means: texts, letters or positions. It is decided once for the whole file."""

import re
from collections.abc import Sequence
from typing import NamedTuple, get_args

from immo.config.data import AnswerFormat
from immo.tasks.faults import quoted
from immo.utils.errors import UserError

_LETTER = re.compile(r"(?:(?:option|choice)[ _]?)?\(?([a-z])[.)]?", re.IGNORECASE | re.ASCII)
_INDEX = re.compile(r"([0-9]{1,6})(?:\.0+)?")
_STARTS_AS_NUMBER = re.compile(r"\W?\d")
_FORMATS: tuple[AnswerFormat, ...] = get_args(AnswerFormat)
_WORDING = {
    "text": "the choice's text",
    "letter": "a letter",
    "index0": "a position counted from 0",
    "index1": "a position counted from 1",
}


class Entry(NamedTuple):
    """`choices` keeps its blanks, so that a letter still points at its column."""

    where: str
    answer: str
    choices: tuple[str, ...]
    labels: tuple[str, ...] = ()


Answers = list[str | None]


def read_answers(entries: Sequence[Entry], form: AnswerFormat | None, source: str) -> Answers:
    """The right choice of each entry; None where the answer is not among the choices."""
    if form:
        return [_read(entry, form) for entry in entries]
    readings = {name: [_read(entry, name) for entry in entries] for name in _FORMATS}
    # A file that labels its choices answers with those labels, unless their texts fit more rows.
    by_label = [_read_label(entry) if entry.labels else None for entry in entries]
    if any(by_label) and all(
        sum(map(bool, by_label)) >= sum(map(bool, other)) for other in readings.values()
    ):
        return by_label
    readable = [any(answers) for answers in zip(*readings.values(), strict=True)]

    def fits(answers: Answers) -> bool:
        return all(answer or not wanted for answer, wanted in zip(answers, readable, strict=True))

    if fitting := {name: answers for name, answers in readings.items() if fits(answers)}:
        return _agreed(fitting, entries, source)
    bases: tuple[AnswerFormat, ...] = ("index0", "index1")
    mixed = {base: _mixed(entries, readings, base) for base in bases}
    if fitting := {base: answers for base, answers in mixed.items() if fits(answers)}:
        return _agreed(fitting, entries, source)
    # No format fits every row, so the commonest is used. For positions, counting from 0 and 1 must agree.
    best = max(_FORMATS, key=lambda name: sum(map(bool, readings[name])))
    return _agreed({name: readings[name] for name in (bases if best in bases else [best])}, entries, source)


def _read(entry: Entry, form: AnswerFormat) -> str | None:
    answer, choices = entry.answer, entry.choices
    if form == "text":
        if answer in choices:
            return answer
        loose = _folded_words(answer)
        alike = {choice for choice in choices if _folded_words(choice) == loose}
        return alike.pop() if len(alike) == 1 else None
    if form == "letter":
        place = ord(match[1].lower()) - ord("a") if (match := _LETTER.fullmatch(answer)) else -1
    else:
        place = int(match[1]) - (form == "index1") if (match := _INDEX.fullmatch(answer)) else -1
    return (choices[place] or None) if 0 <= place < len(choices) else None


def _read_label(entry: Entry) -> str | None:
    return dict(zip(entry.labels, entry.choices, strict=False)).get(entry.answer) or None


def _folded_words(text: str) -> list[str]:
    return text.casefold().replace("\u2019", "'").split()


def _mixed(entries: Sequence[Entry], readings: dict[AnswerFormat, Answers], base: AnswerFormat) -> Answers:
    """Rows may differ in form, but only where a row's own choices leave no doubt about it."""
    answers: Answers = []
    rows = zip(entries, readings["text"], readings["letter"], readings[base], strict=True)
    for entry, text, letter, index in rows:
        if letter and letter != text and any(_LETTER.fullmatch(choice) for choice in entry.choices):
            answers.append(None)
        elif index and any(_STARTS_AS_NUMBER.match(choice) for choice in entry.choices):
            answers.append(text if text == index else None)
        else:
            answers.append(text or letter or index)
    return answers


def _agreed(readings: dict[AnswerFormat, Answers], entries: Sequence[Entry], source: str) -> Answers:
    """The answers, if all the readings give the same."""
    for entry, *answers in zip(entries, *readings.values(), strict=True):
        if len(set(answers)) > 1:
            options = [
                f"  --set data.answer_format={name}  {_WORDING[name]}: "
                + (quoted(answer) if answer else "no choice")
                for name, answer in zip(readings, answers, strict=True)
            ]
            raise UserError(
                f"The answers in {source} can be read in more than one way. "
                f"Say what {quoted(entry.answer)} in {entry.where} means:\n" + "\n".join(options)
            )
    return next(iter(readings.values()))
