import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from immo.config.base import Auto, MayChange, PositiveSize, Settings
from immo.utils.errors import unknown

Share = Annotated[float, Field(ge=0, le=1)]
Number = TypeVar("Number", int, float)
ByMember = Annotated[dict[str, Number], Field(min_length=1)]
StageName = Literal["prep", "sft", "ppo"]
STAGES: tuple[StageName, ...] = get_args(StageName)
ImportanceMode = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]

OwnFunction = Annotated[str, Field(pattern=r"(\.py|^<python \w+>):\w+$")]

_GROUP_MEAN = {"advantage": "group", "leave_one_out": False}
RECIPES: dict[str, dict[str, Any]] = {
    "ppo": {"advantage": "gae"},
    "grpo": _GROUP_MEAN | {"loss_type": "grpo", "scale_rewards": "group"},
    "dr_grpo": _GROUP_MEAN | {"loss_type": "dr_grpo", "kl_coef": 0},
    "dapo": _GROUP_MEAN
    | {"loss_type": "dapo", "scale_rewards": "group", "kl_coef": 0, "epsilon_high": 0.28}
    | {"max_resample_times": 3, "mask_truncated_completions": True},
    "rloo": {"advantage": "group", "loss_type": "rloo"},
    "rejection": {"advantage": "rejection", "kl_coef": 0},
}
"""Each names an estimator and a loss of `immo.training.rl`, with their settings."""

_FOR_GROUPS = ("leave_one_out", "scale_rewards", "loss_type", "max_resample_times", "revisit_share")
_TRL_NAMES = {
    "beta": "ppo.kl_coef",
    "epsilon": "ppo.cliprange",
    "max_completion_length": "members.NAME.max_new_tokens",
    "num_generations": "ppo.group_size, with ppo.advantage=group",
    "num_iterations": "ppo.num_ppo_epochs",
    "reward_funcs": "ppo.reward",
    "reward_weights": "ppo.reward, as a mapping from each reward to its weight",
}


class PrepSettings(Settings):
    task: str = "aokvqa"
    """The source task. Its rationales become dialogues. The teacher plays the problems that have none."""
    limit: MayChange[PositiveInt | None] = None
    """Take a seeded sample of this many problems."""
    teacher: str = "teacher"
    """Who writes dialogues: a member, your own `file.py:function`, or `rules` for the shapes world."""
    cast: dict[str, str] = {}  # noqa: RUF012
    """Who plays a role in prep. Default: the teacher, where a local member that is shown no image would."""
    reward: str = "exact_match"
    """What a played episode must earn to be kept: one of the rewards that `ppo.reward` takes."""
    min_reward: float = 1
    """The least reward for which a played episode is kept."""
    replies: dict[str, str | tuple[str, ...]] = {}  # noqa: RUF012
    """In place of a teacher: the column that holds each role's reply, or one column for each of its turns."""
    turns: NonNegativeInt = 2
    """Questions that the teacher writes for a rationale. With 0 it is never asked, and answers are taught."""
    attempts: PositiveInt = 3
    """Tries per problem before it is rejected."""
    temperature: PositiveFloat = 0.7
    """The teacher's temperature when it tries again. Its first try is greedy."""
    min_accepted: MayChange[Share] = 0.2
    """Stop prep if less than this share of the dialogues is accepted."""
    patience: MayChange[PositiveInt] = 32
    """Problems to try before `min_accepted` is checked."""
    direct_share: Share = 0.1
    """The share of problems that get a second dialogue, with the Observer's words in place of the image."""
    width: MayChange[PositiveSize] = Auto(16)
    """Problems under way at once on a rank. auto fills the members' batches on a GPU, and is otherwise 16."""


class CheckpointSettings(Settings):
    every_steps: PositiveInt | None = None
    """Save after this many steps."""
    every_minutes: PositiveFloat = 5
    """Save after this much time."""
    keep: Annotated[int, Field(ge=2)] = 2
    """Checkpoints kept. At least two, in case the newest is damaged."""


def for_member(value: Number | dict[str, Number], member: str) -> Number:
    """One number for all, or one by name. A member that is not named gets the smallest."""
    return value.get(member, min(value.values())) if isinstance(value, dict) else value


def before_recipe(ppo: Mapping[str, Any], recipe: object) -> dict[str, Any]:
    """A preset's or a run's values, less those that a newly named recipe decides."""
    if recipe == ppo.get("recipe"):
        return dict(ppo)
    decided = {key for values in RECIPES.values() for key in values} - {"kl_coef"}
    decided |= {*RECIPES.get(str(recipe), ()), *RECIPES.get(str(ppo.get("recipe")), ())}
    return {key: value for key, value in ppo.items() if key not in decided}


def reward_name(spec: str) -> str:
    return spec.rpartition(":")[2]


class UpdateSettings(Settings):
    members: list[str] | None = None
    """Who trains, in this order. Default: every local member that speaks, in order of first speaking."""
    learning_rate: PositiveFloat | ByMember[PositiveFloat] = 1e-4
    """One rate, or one by member: {reasoner: 1e-4}. A member that is not named gets the smallest."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradients are clipped to this norm."""
    micro_batch_tokens: MayChange[PositiveSize] = Auto(384)
    """Tokens whose activations are kept for one backward pass. It changes memory use, not the update.

    auto fits the GPU's free memory, and is 384 without one.
    """


class SftSettings(UpdateSettings):
    dialogues: str | None = None
    """In place of the run's dialogues: your own file, or an eval's folder for its right episodes."""
    limit: PositiveInt | None = None
    """Take a seeded sample of this many dialogues."""
    epochs: MayChange[PositiveFloat | ByMember[PositiveFloat]] = 1.0
    """Passes over the dialogues: one number, or one by member, as for `learning_rate`."""
    batch_size: PositiveInt = 16
    """Dialogues in one optimizer step."""
    warmup_steps: NonNegativeInt = 10
    """The rate rises over this many steps, then falls linearly."""
    held_out: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The share of dialogues kept for the held-out loss, split by image."""
    max_dropped: MayChange[Share] = 0.1
    """Stop if more than this share of the dialogues was lost in prep's outages, or does not fit."""

    def steps(self, member: str, dialogues: int) -> int:
        return math.ceil(for_member(self.epochs, member) * math.ceil(dialogues / self.batch_size))


class PpoSettings(UpdateSettings):
    task: str = "scienceqa"
    """The target task. It needs answers, not dialogues."""
    start: Literal["sft", "base"] = "sft"
    """The weights that PPO starts from, which are also its KL reference."""
    limit: PositiveInt | None = None
    """Take a seeded sample of this many training problems. A vision member gets only those with images."""
    epochs: MayChange[PositiveInt] = 2
    """Epochs in all. Each trains one member, and the members take turns."""
    epoch_size: PositiveInt | ByMember[PositiveInt] | None = None
    """Problems in one epoch: one number, or one by member, as for `learning_rate`. Default: all."""
    max_minutes: MayChange[PositiveFloat | None] = None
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
    recipe: MayChange[Literal["ppo", "grpo", "dr_grpo", "dapo", "rloo", "rejection"] | None] = None
    """Stands for that method's `advantage`, `loss_type` and their settings. Those given beside it win."""
    advantage: Literal["gae", "group", "branch", "rejection"] | OwnFunction = "gae"
    """gae uses a value head. group compares a problem's rollouts. branch compares samples of one turn.

    rejection imitates the best rollouts. Your own is a `file.py:function` of a group's rewards.
    """
    group_size: Annotated[int, Field(ge=2)] = 4
    """Rollouts of each problem, for every `advantage` but gae."""
    leave_one_out: bool = True
    """Compare a rollout with the mean of the others in its group. If false, with the mean of all."""
    scale_rewards: Literal["none", "mean", "group", "batch"] | None = None
    """What a group's advantages are divided by. mean: its mean absolute reward, so that a rare success weighs
    as much as a common one. group and batch: the standard deviation of its rewards, or of the whole step's.
    Default: mean for `advantage: group` without a `loss_type`, and otherwise none.
    """
    loss_type: Literal["grpo", "dr_grpo", "dapo", "rloo"] | OwnFunction | None = None
    """How losses are averaged, as in TRL. Default: over the tokens of the groups whose rewards differ.

    grpo: within each trajectory, then over trajectories. dr_grpo: summed, and divided by `max_new_tokens` for
    each trajectory. dapo: over all tokens. rloo: summed in each trajectory, which is clipped as a whole and
    has its KL in the reward. Your own is a `file.py:function` of (logprobs, old_logprobs, advantages).
    """
    max_resample_times: NonNegativeInt = 0
    """Replace each group whose rewards are all equal by a group on another problem, up to this many times."""
    revisit_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Give up to this share of each step to problems whose rollouts differed in reward when last played."""
    mask_truncated_completions: bool = False
    """Give no loss to a reply that its token limit cut off. Its episode's reward still counts."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of a bonus for the mean entropy of a token, which keeps the replies varied."""
    gamma: Share = 1.0
    """The discount per token."""
    lam: Share | ByMember[Share] = 1.0
    """GAE's lambda: one number, or one by member. A member that is not named gets 1.

    Keep 1 for the Observer: its value head never sees the problem, so it predicts the reward poorly.
    """
    cliprange: PositiveFloat = 0.2
    """How far the probability ratio may leave 1."""
    epsilon_high: PositiveFloat | None = None
    """How far the probability ratio may rise above 1. Default: `cliprange`."""
    cliprange_value: PositiveFloat = 0.2
    """How far a value may leave its old estimate."""
    vf_coef: NonNegativeFloat = 0.1
    """The weight of the value loss."""
    value_rate_scale: PositiveFloat = 1.0
    """The value head's learning rate, as a multiple of its member's."""
    kl_coef: NonNegativeFloat = 0.05
    """The weight of the KL against the member's SFT weights; with `kl_target`, its starting value.

    With 0, no reference is loaded or run, and the KL is not measured.
    """
    kl_target: PositiveFloat | None = None
    """Adapt `kl_coef` toward this KL per trajectory."""
    kl_horizon: PositiveInt = 10_000
    """Trajectories over which `kl_coef` adapts."""
    max_kl: MayChange[PositiveFloat] = 100
    """Stop when the KL per trajectory exceeds this."""
    max_sampler_gap: MayChange[PositiveFloat] = 0.5
    """Stop when the sampler's and the learner's log-probabilities differ by more than this, on average."""
    vllm_importance_sampling_correction: bool = True
    """Weigh each token's loss by the learner's probability over the sampler's, where the two can differ."""
    vllm_importance_sampling_mode: ImportanceMode = "token_truncate"
    """One such weight for each token or trajectory. Outside its bounds, it is clipped or set to 0 (mask)."""
    vllm_importance_sampling_clip_max: PositiveFloat | None = 3.0
    """The upper bound of the importance weight."""
    vllm_importance_sampling_clip_min: PositiveFloat | None = None
    """The lower bound of the importance weight."""
    reward: str | list[tuple[str, float]] = "exact_match"
    """exact_match, judge, earnings (for the economy), or `file.py:function` of (example, episode).

    Several are added up: write a list of them, or a mapping from each to its weight.
    """
    question_cost: NonNegativeFloat = 0.0
    """Taken from the reward for each question asked."""
    validation_size: NonNegativeInt = 256
    """Validation problems, at most `limit`. They are scored at the start and after each epoch."""
    best_by: Literal["reward", "accuracy"] = "reward"
    """What validation compares, if a reward is your own and the problems have answers."""
    keep: MayChange[Literal["best", "last"]] = "best"
    """Which weights go to ppo/. Without validation, the last. It may be changed on a finished run."""

    @property
    def reward_weights(self) -> dict[str, float]:
        return {self.reward: 1.0} if isinstance(self.reward, str) else dict(self.reward)

    @property
    def reward_scale(self) -> str:
        """A published loss stays as it was published, and branches learn less when they are scaled."""
        return self.scale_rewards or ("mean" if self.advantage == "group" and not self.loss_type else "none")

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def rollouts(self) -> int:
        """How often each problem is played."""
        return 1 if self.has_critic else self.group_size

    @model_validator(mode="before")
    @classmethod
    def _fill_in_from_recipe(cls, values: Any) -> Any:
        return RECIPES.get(str(values.get("recipe")), {}) | values if isinstance(values, dict) else values

    @field_validator("advantage", "loss_type", mode="wrap")
    @classmethod
    def _name_the_choices(cls, value: Any, validate: Callable[[Any], Any], about: ValidationInfo) -> Any:
        try:
            return validate(value)
        except ValidationError:
            known = get_args(get_args(cls.model_fields[str(about.field_name)].annotation)[0])
            cure = "For your own, write file.py:function."
            raise ValueError(f"{unknown(str(about.field_name), str(value), known)} {cure}") from None

    @model_validator(mode="before")
    @classmethod
    def _point_from_trl_names(cls, values: Any) -> Any:
        if isinstance(values, dict) and (keys := [key for key in values if key in _TRL_NAMES]):
            raise ValueError(" ".join(f"For TRL's {key}, set {_TRL_NAMES[key]}." for key in keys))
        return values

    @field_validator("reward", mode="before")
    @classmethod
    def _as_weighted_list(cls, reward: Any) -> Any:
        """A list, so that new rewards replace a run's stored ones, where a mapping would join them."""
        if isinstance(reward, dict):
            return list(reward.items())
        if isinstance(reward, list | tuple):
            return [(entry, 1.0) if isinstance(entry, str) else entry for entry in reward]
        return reward

    @field_validator("reward")
    @classmethod
    def _have_names_of_their_own(cls, reward: str | list[tuple[str, float]]) -> Any:
        names = [reward] if isinstance(reward, str) else [reward_name(spec) for spec, _ in reward]
        if not names:
            raise ValueError("Name at least one reward.")
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"Two rewards are named {repeated[0]}. Give each function a name of its own.")
        return reward

    @model_validator(mode="after")
    def _mini_batches_fit(self) -> Self:
        if self.num_mini_batches > self.batch_size:
            raise ValueError("num_mini_batches cannot exceed batch_size.")
        return self

    @model_validator(mode="after")
    def _group_settings_have_groups(self) -> Self:
        changed = [key for key in _FOR_GROUPS if getattr(self, key) != PpoSettings.model_fields[key].default]
        for key in changed if self.advantage not in ("group", "branch") else ():
            if key in ("leave_one_out", "scale_rewards"):
                raise ValueError(
                    f"{key} is for the built-in comparison of rollouts. Set ppo.advantage=group."
                )
            if self.has_critic and not (key == "loss_type" and ":" in str(self.loss_type)):
                raise ValueError(f"{key} is for groups of rollouts. Also set ppo.advantage=group.")
        return self

    @model_validator(mode="after")
    def _importance_bounds_hold_1(self) -> Self:
        lowest, highest = self.vllm_importance_sampling_clip_min, self.vllm_importance_sampling_clip_max
        if not (lowest or 1) <= 1 <= (highest or 1):
            raise ValueError("vllm_importance_sampling_clip_min must be at most 1, and clip_max at least 1.")
        return self
