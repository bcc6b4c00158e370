"""Partial credit, where several people answered the question."""

import re
from collections.abc import Sequence

VQA_ANNOTATORS = 10
_FOR_FULL_CREDIT = 3
_COUNTS = "zero one two three four five six seven eight nine ten"
_DIGITS = {word: str(n) for n, word in enumerate(_COUNTS.split())} | {"none": "0"}
_DROPPED = re.compile(r"(?<=\d),(?=\d)|\.(?!\d)")
_SPACED = re.compile(r"[;/\[\]\"{}()=+\\_\-><@`,?!]")
_CONTRACTION = re.compile(r"(?<=n)'(?=t\b)|'(?=(?:ve|re|clock)\b)|\b(he|that|there|what|where|who)'(?=s\b)")


def aokvqa_score(said: str, answers: Sequence[str]) -> float:
    """The official script compares exactly, with answers that are in lower case."""
    return min(1.0, answers.count(said.lower()) / _FOR_FULL_CREDIT)


def vqa_score(said: str, answers: Sequence[str]) -> float:
    """VQA's accuracy (Antol et al., 2015): the mean, over each annotator left out, of min(1, matches / 3)."""
    wording = _normalise(said)
    matches = [_normalise(answer) == wording for answer in answers]
    credits = (min(_FOR_FULL_CREDIT, sum(matches) - left_out) for left_out in matches)
    return sum(credits) / (_FOR_FULL_CREDIT * len(answers))


def _normalise(text: str) -> str:
    text = _CONTRACTION.sub(r"\1", text.lower().replace("\u2019", "'"))
    words = _SPACED.sub(" ", _DROPPED.sub("", text)).split()
    return " ".join(_DIGITS.get(word, word) for word in words if word not in ("a", "an", "the")) or text
