from dataclasses import dataclass

from immo.episode import Problem


@dataclass(frozen=True, slots=True)
class Example:
    """A problem with its privileged fields. Only scoring and dialogue preparation may see these."""

    id: str
    problem: Problem
    answer: str | None = None
    rationales: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
