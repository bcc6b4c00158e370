"""How much a debate still moves, from the cosines between its statements' embeddings."""

from collections.abc import Callable, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

Embed = Callable[[Sequence[str]], Any]


class DebateMetrics:
    """`embed` gives one vector of length 1 for each text."""

    def __init__(self, embed: Embed, topic: str) -> None:
        self._embed = embed
        self._heard = list(embed([topic]))
        self._latest: dict[str, Any] = {}

    def measure(self, statements: Sequence[tuple[str, str]]) -> tuple[float, float | None]:
        """The novelty and convergence of one round of (speaker, text).

        novelty: the mean over the round of 1 - cosine to the nearest earlier statement, or the topic.
        convergence: the mean cosine between different speakers' latest statements; None with one speaker.
        """
        novelties = []
        for (speaker, _), vector in zip(statements, self._embed([t for _, t in statements]), strict=True):
            novelties.append(max(0.0, 1 - max(float(vector @ earlier) for earlier in self._heard)))
            self._heard.append(vector)
            self._latest[speaker] = vector
        cosines = [float(a @ b) for a, b in combinations(self._latest.values(), 2)]
        return fmean(novelties), fmean(cosines) if cosines else None
