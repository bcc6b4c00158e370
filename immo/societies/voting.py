"""Votes, counted by code. A tie goes to the tied option that got its first vote earliest."""

import string
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Tally:
    """`counts` runs from the winner down, and holds only options that got a vote."""

    counts: dict[str, int]
    abstentions: int

    @property
    def winner(self) -> str | None:
        """None if everybody abstained."""
        return next(iter(self.counts), None)

    def to_json(self) -> dict[str, Any]:
        return {"counts": dict(self.counts), "abstentions": self.abstentions, "winner": self.winner}


def tally(ballots: Iterable[str | None]) -> Tally:
    """Count ballots that are already read, in the voters' order. None is an abstention."""
    counts = Counter(ballots)
    abstentions = counts.pop(None, 0)
    # most_common keeps equal counts in the order first met, which is the tie rule.
    return Tally({option: n for option, n in counts.most_common() if option is not None}, abstentions)


def count_votes(replies: Iterable[str], options: Sequence[str] = ()) -> Tally:
    """A reply that names no single option abstains. With no options, replies that read alike vote together."""
    replies = list(replies)
    if not options:
        options = list(
            {_plain(reply): reply.strip() for reply in reversed(replies) if _plain(reply)}.values()
        )
    return tally(read_vote(reply, options) for reply in replies)


def read_vote(reply: str, options: Sequence[str]) -> str | None:
    if reply in options:
        return reply
    alike = {option for option in options if _plain(option) == _plain(reply)}
    return alike.pop() if len(alike) == 1 and _plain(reply) else None


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip(string.whitespace + ".!\"'*")
