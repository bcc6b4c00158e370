"""Stops an eval whose episodes keep failing, since its score would measure the fault and not the models."""

from collections import Counter
from collections.abc import Sequence
from itertools import count, takewhile

from immo.evaluation.folder import EpisodeKey
from immo.utils.errors import UserError


class FailureStreaks:
    """Counts failures in a row in the task's order, not in the order in which episodes end.

    Failed episodes end sooner than others, and a resumed eval may play nothing else. So `order` also holds
    the episodes that are already done.
    """

    def __init__(self, order: Sequence[EpisodeKey], limit: int | None) -> None:
        self._places = {key: place for place, key in enumerate(order)}
        self._limit = limit
        self._errors: dict[int, str] = {}

    def add(self, key: EpisodeKey, error: str) -> None:
        """Raises if this failure makes too long a streak."""
        if self._limit is None:
            return
        place = self._places[key]
        self._errors[place] = error
        neighbours = (takewhile(self._errors.__contains__, count(place + way, way)) for way in (-1, 1))
        streak = [error, *(self._errors[at] for side in neighbours for at in side)]
        if len(streak) >= self._limit:
            raise outage(f"{len(streak)} episodes in a row", streak)


def outage(which: str, errors: Sequence[str]) -> UserError:
    [(cause, _)] = Counter(errors).most_common(1)
    return UserError(
        f"Stopped, because {which} failed. The commonest cause:\n  {cause}\n"
        "Mend that, then run the command again. To go on whatever fails, "
        "--set eval.max_failures_in_a_row=null."
    )
