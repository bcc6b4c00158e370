from pydantic import PositiveInt

from immo.episode import Choose
from immo.settings import Settings


class EvalSettings(Settings):
    choose: Choose = "constrained"
    """How a local model picks a choice: decoding restricted to them, their likelihood, or free text."""
    width: PositiveInt = 32
    """Episodes under way at once."""
