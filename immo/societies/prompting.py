"""What the question-answering societies have in common."""

import string
from collections.abc import Sequence

from immo.core.episode import ImageRef, Message, Problem
from immo.runtime import Role

DESCRIBE = "Describe the picture in one sentence."
READY = "Ready."
ACT = f"Call a tool, or say: {READY}"
CONCLUDE = "Now solve the problem."
ONE_LINE = ("\n",)
ONE_QUESTION = ("?", "\n")


def state(problem: Problem, *, caption: str = "", letters: bool = False) -> str:
    """The problem as text. Context comes first, because a prompt that is too long loses its beginning."""
    lines = [f"Context: {problem.hint}"] if problem.hint else []
    if caption:
        lines.append(f"Picture: {caption}")
    lines.append(f"Problem: {problem.question}")
    if labels := _letters(problem, letters):
        lines += [f"{label}. {choice}" for label, choice in zip(labels, problem.choices, strict=True)]
    elif problem.choices:
        lines.append(f"Choices: {' | '.join(problem.choices)}")
    return "\n".join(lines)


async def describe(observer: Role, image: ImageRef, prompt: str = DESCRIBE) -> str:
    return await observer(prompt, image=image, kind="caption", stop=ONE_LINE)


async def decide(
    role: Role,
    prompt: str | Sequence[Message],
    problem: Problem,
    *,
    letters: bool = False,
    image: ImageRef | None = None,
    start: str = "Answer:",
) -> str:
    """The final answer. A letter is turned back into its choice, since a choice may itself be a letter."""
    labels = _letters(problem, letters)
    reply = await role(
        prompt, image=image, kind="answer", choices=labels or problem.choices, start=start, stop=ONE_LINE
    )
    return problem.choices[labels.index(reply)] if reply in labels else reply


def can_be_lettered(problem: Problem) -> bool:
    return 0 < len(problem.choices) <= len(string.ascii_uppercase)


def _letters(problem: Problem, wanted: bool) -> tuple[str, ...]:
    fits = wanted and can_be_lettered(problem)
    return tuple(string.ascii_uppercase[: len(problem.choices)]) if fits else ()
