from pydantic import PositiveInt

from immo.config.base import Settings
from immo.core.episode import Choose


class EvalSettings(Settings):
    choose: Choose = "constrained"
    """How a local model picks a choice: decoding restricted to them, their likelihood, or free text."""
    width: PositiveInt = 32
    """Episodes under way at once."""
    judge: str | None = None
    """The member who gives a second opinion on open answers that the rules find wrong."""
