"""The one answer parser, shared by reward and eval."""

from collections.abc import Sequence
from dataclasses import dataclass

from immo.tasks.example import Example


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


def parse_choice(reply: str, choices: Sequence[str]) -> int | None:
    return choices.index(reply.strip()) if reply.strip() in choices else None


def judge(example: Example, reply: str | None) -> Verdict:
    choices = example.problem.choices
    if not reply:
        return Verdict()
    if not choices:
        return Verdict(None, reply, float(reply == example.answer))
    choice = parse_choice(reply, choices)
    if choice is None:
        return Verdict()
    return Verdict(choice, choices[choice], float(choices[choice] == example.answer))
