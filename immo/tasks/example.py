from collections.abc import Sequence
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
    """The reported groups that it counts toward."""
    direct_answers: tuple[str, ...] = ()
    """What each of A-OKVQA's annotators answered, when the question is asked without its choices."""
    family: str = ""
    """Examples of one family never fall in different splits. Without one, the image is the family."""


@dataclass(frozen=True)
class Task:
    """One split of a benchmark or a user's file. `size` counts the split before any limit."""

    name: str
    split: str
    examples: Sequence[Example]
    size: int = 0
    skipped: int = 0
    """Rows left out: bad ones under `data.skip_bad_rows`, and SNLI-VE's pairs without a label."""
    has_ids: bool = True
    """False when the ids are only row numbers."""
