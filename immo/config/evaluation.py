from typing import Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from immo.config.base import Auto, PositiveSize, Settings
from immo.core.episode import Choose


class EvalSettings(Settings):
    choose: Choose = "constrained"
    """How a local model picks a choice: decoding restricted to them, their likelihood, or free text."""
    width: PositiveSize = Auto(32)
    """Episodes under way at once. auto fills the members' batches on a GPU, and is 32 without one."""
    judge: str | None = None
    """The member who gives a second opinion on open answers that the rules find wrong."""
    temperature: NonNegativeFloat = 0.0
    """The temperature at which every member is sampled in eval and predict. 0 is greedy."""
    samples: PositiveInt = 1
    """Episodes for each problem. With several, the answer is their majority vote, and eval gives pass@k."""
    max_failures_in_a_row: PositiveInt | None = 10
    """Stop eval and predict once this many episodes in a row have failed, or all have. Null never stops."""

    @model_validator(mode="after")
    def _samples_can_differ(self) -> Self:
        if self.samples > 1 and not self.temperature:
            raise ValueError(
                "Greedy samples would all be the same. Set eval.temperature too, such as to 0.7."
            )
        return self
