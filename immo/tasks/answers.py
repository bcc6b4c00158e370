"""Judging a reply, for reward and eval alike: find its final answer, then compare it by the key's type."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from immo.tasks.annotators import VQA_ANNOTATORS, aokvqa_score, vqa_score
from immo.tasks.example import Example
from immo.tasks.final_number import final_number
from immo.tasks.final_text import final_formulas, final_texts, normalise, predicate
from immo.tasks.maths import is_formula, same_formula
from immo.tasks.parser import parse_choice
from immo.tasks.quantities import read_quantity, same_quantity
from immo.tasks.statements import ANNOUNCEMENT, MAX_REPLY_CHARACTERS, called_wrong, tidy

__all__ = ["Verdict", "judge", "normalise"]

_YES_OR_NO = (("yes", "no"), ("true", "false"))
# A reply that also gives a letter and is unparsed has named two choices.
_LETTER = re.compile(r"\b[A-H](?:[.):,]|\s*$| or )|\bor [A-H]\b", re.MULTILINE)
_ASKS_WHAT_IS_WRONG = re.compile(r"\b(?:wrong|incorrect|false|not (?:right|correct|true))\b", re.IGNORECASE)
_LABELLED = re.compile(r"[\s*(]*[A-H][*.):]+ (?P<value>[^\s=]+(?: [a-z]+)?)\.?$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Verdict:
    """`answer` is the chosen text, or an open reply's answer. `score` is 0 or 1 but for direct answers."""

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
    """No reply, and one that gives no answer or several, is unparsed and wrong."""
    if reply is None:
        return Verdict()
    verdict = _judge_reply(example, reply)
    if verdict.score and not _ASKS_WHAT_IS_WRONG.search(example.problem.question):
        disowned = called_wrong(tidy(reply))
        if disowned and _judge_reply(example, disowned).score:
            return Verdict()
    return verdict


def _judge_reply(example: Example, reply: str) -> Verdict:
    if example.problem.choices:
        return _judge_choice(example, reply)
    if len(reply) > MAX_REPLY_CHARACTERS or not (reply := tidy(reply)):
        return Verdict()
    answers = example.direct_answers
    if answers is not None and example.exact_direct_answers:
        texts = final_texts(reply)
        return _best([Verdict(None, text.lower(), aokvqa_score(text, answers)) for text in texts])
    if answers and len(answers) >= VQA_ANNOTATORS:
        found = _judge_open(example, example.answer, reply).answer
        texts = [found, *final_texts(reply)] if found else final_texts(reply)
        return _best([Verdict(None, text, vqa_score(text, answers)) for text in texts])
    # Too few for VQA's rule, by which two answers could never give full credit. Each is a right wording.
    return _best([_judge_open(example, key, reply) for key in answers or [example.answer]])


def _best(verdicts: Sequence[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: verdict.score, default=Verdict())


def _judge_choice(example: Example, reply: str) -> Verdict:
    choices = example.problem.choices
    choice = parse_choice(reply, choices)
    if choice is None:
        choice = _choice_by_value(example, reply)
    elif _labels_another(example, reply, choice):
        return Verdict()
    if choice is None:
        return Verdict()
    by_text = example.answer_index is None
    right = choices[choice] == example.answer if by_text else choice == example.answer_index
    return Verdict(choice, choices[choice], float(right))


def _choice_by_value(example: Example, reply: str) -> int | None:
    """Where the choices are numbers, "24" names the choice "24 cm"."""
    values = [read_quantity(choice) for choice in example.problem.choices]
    if not all(values) or len(reply) > MAX_REPLY_CHARACTERS or _LETTER.search(reply):
        return None
    stated = final_number(tidy(reply), example.problem.question)
    if stated is None:
        return None
    named = [index for index, value in enumerate(values) if value and same_quantity(value, stated.quantity)]
    return named[0] if len(named) == 1 else None


def _labels_another(example: Example, reply: str, choice: int) -> bool:
    """Whether the answer is a letter with another choice's value, as "C. 45" is where B is "45 cm"."""
    choices, said = example.problem.choices, ANNOUNCEMENT.split(tidy(reply))[-1]
    labelled = _LABELLED.match(said) if reply.strip() not in choices else None
    named = _choice_by_value(example, labelled["value"]) if labelled else None
    return named is not None and choices[named] != choices[choice]


def _judge_open(example: Example, key: str | None, reply: str) -> Verdict:
    if key is None:
        return Verdict(None, next(iter(final_texts(reply)), reply))
    if reply == key:
        return Verdict(None, reply, 1.0)
    if right := read_quantity(key):
        stated = final_number(reply, example.problem.question)
        if stated is None:
            return Verdict()
        return Verdict(None, stated.text, float(same_quantity(right, stated.quantity, example.decimals)))
    if is_formula(key):
        formulas = final_formulas(reply)
        if not any(formulas):
            return Verdict()
        return Verdict(None, formulas[-1], float(all(same_formula(key, each) for each in formulas)))
    wording = normalise(key)
    for pair in _YES_OR_NO:
        if wording in pair and (choice := parse_choice(reply, pair, letters=False)) is not None:
            return Verdict(None, pair[choice], float(pair[choice] == wording))
    restated = predicate(reply, example.problem.question)
    texts = [
        *filter(None, [restated]),
        *final_texts(reply),
        *([reply] if normalise(reply) == wording else []),
    ]
    return _best([Verdict(None, text, float(normalise(text) == wording)) for text in texts])
