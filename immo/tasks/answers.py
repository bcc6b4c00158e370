"""Judging a reply, for reward and eval alike."""

import re
import unicodedata
from dataclasses import dataclass

from immo.tasks.example import Example
from immo.tasks.numbers import same_number
from immo.tasks.parser import after_announcement, parse_choice

_ANNOTATORS_FOR_FULL_CREDIT = 3
_EDGES = " \t\n.,;:!?*_`\"'\u201c\u201d\u2018\u2019"
# Signs, and marks inside numbers, carry meaning: -3 is not 3, nor 1.5 15, nor C++ C.
_PUNCTUATION = re.compile(r"[!?;\"*_`()\[\]{}\u201c\u201d]|[.,:](?!\d)|(?<=[^\W\d])-(?=[^\W\d])")
_ARTICLE = re.compile(r"^(?:a|an|the) ")


@dataclass(frozen=True, slots=True)
class Verdict:
    """`answer` is the chosen text, or an open reply tidied. `score` is 0 or 1 but for direct answers."""

    choice: int | None = None
    answer: str | None = None
    score: float = 0.0

    @property
    def parsed(self) -> bool:
        return self.answer is not None

    @property
    def correct(self) -> bool:
        return self.score == 1


def judge(example: Example, reply: str | None) -> Verdict:
    """No reply, and one that names no choice or several, is unparsed and wrong."""
    if reply is None:
        return Verdict()
    choices = example.problem.choices
    if not choices:
        return _judge_open(example, reply)
    choice = parse_choice(reply, choices)
    if choice is None:
        return Verdict()
    by_text = example.answer_index is None
    right = choices[choice] == example.answer if by_text else choice == example.answer_index
    return Verdict(choice, choices[choice], float(right))


def normalise(text: str) -> str:
    """Without case, punctuation, extra spaces or a leading article."""
    text = unicodedata.normalize("NFKC", text).casefold()
    words = _PUNCTUATION.sub(" ", re.sub("['\u2018\u2019]", "", text)).split()
    return _ARTICLE.sub("", " ".join(words)) or text.strip()


def _judge_open(example: Example, reply: str) -> Verdict:
    said = " ".join(after_announcement(reply).split())
    said = said.rstrip(_EDGES).lstrip(_EDGES.replace(".", "")) or said
    if not said:
        return Verdict()
    if example.direct_answers is not None:
        # The official script compares exactly, with answers that are in lower case.
        matches = example.direct_answers.count(said.lower())
        return Verdict(None, said.lower(), min(1.0, matches / _ANNOTATORS_FOR_FULL_CREDIT))
    key = example.answer
    right = key is not None and (
        same_number(key, said, example.decimals) or normalise(key) in (normalise(said), normalise(reply))
    )
    return Verdict(None, said, float(right))
