"""The limits of one episode, and of its tool calls."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from immo.config.base import Settings


class EpisodeSettings(Settings):
    max_rounds: PositiveInt = 500
    """Calls that one episode may make one after another. Calls that are made together count once."""
    max_calls: PositiveInt = 100_000
    """All calls in one episode, including those to tools and those of societies within it."""
    timeout: PositiveFloat = 600
    """Seconds that a society's own code may run or sleep. Waiting for a member or a tool is not counted.

    It also limits one call of your reward, or of your function that writes dialogues.
    """


class ToolSettings(Settings):
    max_calls: NonNegativeInt = 8
    """Tool calls in one episode, over all its roles. After that, members reply without tools."""
    timeout: PositiveFloat = 10
    """Seconds that one call may take. Its episode then fails."""
    max_characters: PositiveInt = 1000
    """A longer result is cut, and the member is told so."""
