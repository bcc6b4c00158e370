from typing import Annotated, Literal, Self, TypeVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from immo.config.base import Auto, PositiveSize, Settings

Share = Annotated[float, Field(ge=0, le=1)]
Number = TypeVar("Number", int, float)
ByMember = Annotated[dict[str, Number], Field(min_length=1)]


class PrepSettings(Settings):
    task: str = "aokvqa"
    """The source task, whose rationales become dialogues."""
    limit: PositiveInt | None = None
    """Take a seeded sample of this many problems."""
    teacher: str = "teacher"
    """Who writes dialogues: a member, your own `file.py:function`, or `rules` for the shapes world."""
    replies: dict[str, str | tuple[str, ...]] = {}  # noqa: RUF012
    """In place of a teacher: the column that holds each role's reply, or one column for each of its turns."""
    turns: NonNegativeInt = 2
    """Questions in each dialogue."""
    attempts: PositiveInt = 3
    """Tries per problem before it is rejected."""
    temperature: PositiveFloat = 0.7
    """For every try but the first, which is greedy."""
    min_accepted: Share = 0.2
    """Stop if a smaller share is accepted once `patience` problems are done."""
    patience: PositiveInt = 32
    """See `min_accepted`."""
    direct_share: Share = 0.1
    """The share of problems that also get a dialogue without an image, the Observer's part as context."""
    width: PositiveSize = Auto(16)
    """Problems under way at once. auto fills the members' batches on a GPU, and is 16 without one."""


class CheckpointSettings(Settings):
    every_steps: PositiveInt | None = None
    """Save after this many steps."""
    every_minutes: PositiveFloat = 5
    """Save after this much time."""
    keep: Annotated[int, Field(ge=2)] = 2
    """Checkpoints kept. At least two, so that a torn one has a fallback."""


def for_member(value: Number | dict[str, Number], member: str) -> Number:
    """One number for all, or one by name. A member that is not named gets the smallest."""
    return value.get(member, min(value.values())) if isinstance(value, dict) else value


class UpdateSettings(Settings):
    members: list[str] | None = None
    """Who trains, in this order. Default: every local member that speaks, in order of first speaking."""
    learning_rate: PositiveFloat | ByMember[PositiveFloat] = 1e-4
    """One rate, or one by member (those not named get the smallest)."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are clipped to this norm."""
    micro_batch_tokens: PositiveSize = Auto(2048)
    """Tokens, padding included, in one forward pass. It changes memory use, not the update.

    auto fits the GPU's free memory, and is 2048 without one.
    """


class SftSettings(UpdateSettings):
    dialogues: str | None = None
    """Your own dialogues file, in place of the run's."""
    limit: PositiveInt | None = None
    """Take a seeded sample of this many dialogues."""
    epochs: PositiveFloat | ByMember[PositiveFloat] = 1.0
    """Passes over the dialogues: one number, or one by member (those not named get the smallest)."""
    batch_size: PositiveInt = 16
    """Dialogues in one optimizer step."""
    warmup_steps: NonNegativeInt = 10
    """The rate rises over this many steps, then falls linearly."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The share of dialogues kept for the held-out loss, split by image."""


class PpoSettings(UpdateSettings):
    task: str = "scienceqa"
    """The target task. It needs answers, not dialogues."""
    start: Literal["sft", "base"] = "sft"
    """The weights that PPO starts from, which are also its KL reference."""
    limit: PositiveInt | None = None
    """Take a seeded sample of this many training problems; for a member that sees, of those with an image."""
    epochs: PositiveInt = 2
    """Epochs in all. Each trains one member, and the members take turns."""
    epoch_size: PositiveInt | ByMember[PositiveInt] | None = None
    """Problems in one epoch, or that by member (those not named get the smallest). Default: all."""
    max_minutes: PositiveFloat | None = None
    """A cap on training time, divided evenly among the epochs. Each takes at least one step."""
    batch_size: PositiveInt = 64
    """Problems in one step."""
    num_mini_batches: PositiveInt = 1
    """Optimizer steps in one pass over a batch."""
    num_ppo_epochs: PositiveInt = 4
    """Passes over a batch."""
    anneal: bool = False
    """Lower the learning rate linearly over the epochs."""
    temperature: PositiveFloat = 1.0
    """The active member's sampling temperature."""
    frozen_temperature: NonNegativeFloat = 0.0
    """The other members' temperature. 0 is greedy, as in eval."""
    advantage: Literal["gae", "group", "branch"] = "gae"
    """gae uses a value head; group compares a problem's rollouts; branch, one turn's alternatives."""
    group_size: Annotated[int, Field(ge=2)] = 4
    """Rollouts of each problem, for group and branch."""
    gamma: Share = 1.0
    """The discount per token."""
    lam: Share | ByMember[Share] = 1.0
    """GAE's lambda, or that by member (those not named get 1). The Observer's blind critic needs 1."""
    cliprange: PositiveFloat = 0.2
    """How far the probability ratio may leave 1."""
    cliprange_value: PositiveFloat = 0.2
    """How far a value may leave its old estimate."""
    vf_coef: NonNegativeFloat = 0.1
    """The weight of the value loss."""
    value_rate_scale: PositiveFloat = 1.0
    """The value head's learning rate, as a multiple of its member's. The head starts from nothing."""
    kl_coef: NonNegativeFloat = 0.05
    """The weight of the KL against the member's SFT weights; with `kl_target`, its starting value."""
    kl_target: PositiveFloat | None = None
    """Adapt `kl_coef` toward this KL per trajectory."""
    kl_horizon: PositiveInt = 10_000
    """Trajectories over which `kl_coef` adapts."""
    max_kl: PositiveFloat = 100
    """Stop when the KL per trajectory exceeds this."""
    reward: str = "exact_match"
    """exact_match, judge, earnings (for the economy), or `file.py:function` of (example, episode)."""
    question_cost: NonNegativeFloat = 0.0
    """Taken from the reward for each question asked."""
    validation_size: NonNegativeInt = 256
    """Problems (at most `limit`) validated at the start and after each epoch. 0 keeps the last weights."""

    @model_validator(mode="after")
    def _mini_batches_fit(self) -> Self:
        if self.num_mini_batches > self.batch_size:
            raise ValueError("num_mini_batches cannot exceed batch_size.")
        return self
