"""The update's loss and gradient against TRL's trainers, on the same replies of a table of logits."""

import random
from types import SimpleNamespace

import pytest
import torch

from immo.config.loading import from_python, load_config
from immo.config.training import RECIPES, PpoSettings
from immo.core.episode import Call, Reply, Tokens, Turn
from immo.ensemble import open_ensemble
from immo.runs.folder import Run
from immo.training.rl.rollouts import Trajectory
from immo.training.rl.update import update
from immo.utils.errors import UserError
from tests import tiny

# One group is all equal, and one has a rollout at its mean.
REWARDS = [1.0, 0.0, 0.0, 0.25, 0.5, 0.5, 0.5, 0.5, 0.0, 1.0, 2.0, 1.0]
LONGEST, WORDS, BETA = 6, 12, 0.1
ONE_STEP = RECIPES["grpo"] | {"num_ppo_epochs": 1}


def table(seed, spread):
    """Logits by position and token."""
    return spread * torch.randn(LONGEST, WORDS, generator=torch.Generator().manual_seed(seed))


OLD = table(0, 1)
NEW, REFERENCE, SAMPLER = OLD + table(1, 0.3), OLD + table(2, 0.3), OLD + table(3, 0.7)


def logprobs(logits, ids):
    return logits.log_softmax(1)[range(len(ids)), ids]


def entropies(logits):
    return torch.distributions.Categorical(logits=logits).entropy()


class Policy:
    """Its own learner. Its first step takes it from OLD to NEW, so that clipping bites in the second."""

    name, settings = "m", SimpleNamespace(max_new_tokens=LONGEST)

    def __init__(self, before=OLD, samples_exactly=True):
        self.agent, self.samples_exactly = self, samples_exactly
        self.logits, self.scored, self.gradients = before.clone().requires_grad_(), [], []

    def score(self, turns):
        logits = self.logits
        replies = [list(turn.reply.tokens.reply_ids) for turn in turns]
        self.scored += replies
        by_token = torch.cat([logits[: len(ids)] for ids in replies])
        return SimpleNamespace(
            logprobs_N=torch.cat([logprobs(logits, ids) for ids in replies]),
            entropy_N=entropies(by_token).detach(),
            logprobs_NV=by_token.log_softmax(1),
        )

    def over_micro_batches(self, items, work):
        return [work(items[at : at + 5]) for at in range(0, len(items), 5)]

    def step(self, divisor, rate_scale):
        self.gradients.append(self.logits.grad / divisor)
        self.logits = NEW.clone().requires_grad_()
        return 1.0


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.saved_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def replies(model):
    """The second and the tenth are cut off."""
    from transformers import AutoTokenizer

    tokenizer, draw = AutoTokenizer.from_pretrained(model), random.Random(0)
    words = [id for id in range(WORDS) if id not in tokenizer.all_special_ids]
    return [
        draw.choices(words, k=LONGEST)
        if at in (1, 9)
        else [*draw.choices(words, k=draw.randrange(LONGEST)), tokenizer.eos_token_id]
        for at in range(len(REWARDS))
    ]


def ours(replies, settings, rewards=REWARDS, sampler=None):
    settings = PpoSettings(
        **{"kl_coef": BETA, "num_ppo_epochs": 2, "max_sampler_gap": 1} | from_python(settings)
    )
    trajectories = []
    for at, (ids, reward) in enumerate(zip(replies, rewards, strict=True)):
        sampled = logprobs(OLD if sampler is None else sampler, ids)
        reply = Reply("", Tokens((0,), tuple(ids), tuple(sampled.tolist())), cut_off=at in (1, 9))
        trajectories.append(Trajectory(at // 4, "m", [Turn(Call(()), reply)], reward))
    policy, reference = Policy(samples_exactly=sampler is None), Policy(REFERENCE)
    policy.logged = update(policy, reference, trajectories, settings, kl_coef=settings.kl_coef, seed=0)
    policy.scored_by_reference = reference.scored
    return policy


def theirs(model, folder, replies, settings, rewards=REWARDS, sampler=None):
    """TRL works out the advantages, the masks and the loss. Only generation and the model are replaced."""
    import trl
    from datasets import Dataset

    settings = {"scale_rewards": "none"} | settings
    options = {key: settings[key] for key in settings if key in trl.GRPOConfig.__dataclass_fields__}
    if rloo := settings["loss_type"] == "rloo":
        del options["loss_type"], options["scale_rewards"]
    else:
        options["use_bias_correction_kl"] = False
    arguments = (trl.RLOOConfig if rloo else trl.GRPOConfig)(
        str(folder),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        per_device_train_batch_size=len(replies),
        num_generations=4,
        num_iterations=2,
        max_completion_length=LONGEST,
        beta=settings.get("kl_coef", BETA),
        **options,
    )
    rows = [{"prompt": "what is"} for _ in replies]
    trainer = (trl.RLOOTrainer if rloo else trl.GRPOTrainer)(
        model, lambda **_: rewards, arguments, Dataset.from_list(rows)
    )

    def score(scored_model, input_ids, attention_mask, logits_to_keep, *_, **__):
        logits = REFERENCE if scored_model is trainer.ref_model else new if torch.is_grad_enabled() else OLD
        completions = input_ids[:, -logits_to_keep:]
        by_token = torch.stack([logprobs(logits, ids) for ids in completions])
        return by_token, entropies(logits)[:logits_to_keep].expand_as(by_token), None

    trainer._generate_single_turn = lambda *_, **__: replies if rloo else (replies, None, None)
    trainer._get_per_token_logps_and_entropies = score
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    inputs = trainer._generate_and_score_completions(rows)
    if sampler is not None:
        trainer.use_vllm = True
        completions = inputs["completion_ids"]
        inputs["sampling_per_token_logps"] = torch.stack([logprobs(sampler, ids) for ids in completions])
    mean_loss, gradients = 0, []
    for logits in (OLD, NEW):
        new = logits.clone().requires_grad_()
        loss = trainer._compute_loss(trainer.model, inputs)
        gradients += torch.autograd.grad(loss, new)
        mean_loss += loss.item() / 2
    return mean_loss, gradients, trainer._metrics["train"]


def assert_same_gradient(policy, expected):
    assert all(gradient.abs().max() > 1e-3 for gradient in expected)
    torch.testing.assert_close(policy.gradients, expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("grpo", {}),
        ("grpo", {"kl_coef": 0, "scale_rewards": "batch", "mask_truncated_completions": True}),
        ("dr_grpo", {}),
        ("dr_grpo", {"entropy_coef": 0.3}),
        ("dapo", {}),
        ("dapo", {"kl_coef": BETA, "max_resample_times": 0, "entropy_coef": 0.3}),
        ("rloo", {}),
        ("rloo", {"mask_truncated_completions": True, "epsilon_high": 0.28}),
    ],
)
def test_a_recipe_has_trls_loss_and_gradient(recipe, changes, model, replies, tmp_path):
    settings = RECIPES[recipe] | changes
    policy = ours(replies, settings)
    # TRL has no resampling, so it is given the groups that resampling keeps.
    kept = [at for at in range(12) if not (settings.get("max_resample_times") and at // 4 == 1)]
    loss, gradient, _ = theirs(
        model, tmp_path, [replies[at] for at in kept], settings, [REWARDS[at] for at in kept]
    )
    assert_same_gradient(policy, gradient)
    assert policy.logged["clip_fraction"] > 0
    # Elsewhere TRL's loss holds more: the KL, the entropy, or in RLOO a constant for each masked reply.
    if (recipe != "grpo" and not changes) or changes.get("kl_coef") == 0:
        assert policy.logged["policy_loss"] == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
def test_the_gap_to_the_sampler_is_corrected_as_trl_does(mode, model, replies, tmp_path):
    bounds = {"mode": mode, "clip_min": 0.5, "clip_max": 1.5}
    settings = RECIPES["grpo"] | {f"vllm_importance_sampling_{key}": value for key, value in bounds.items()}
    policy = ours(replies, settings, sampler=SAMPLER)
    _, gradient, logged = theirs(model, tmp_path, replies, settings, sampler=SAMPLER)
    assert_same_gradient(policy, gradient)
    gaps = [logged[f"sampling/sampling_logp_difference/{which}"][0] for which in ("max", "mean")]
    assert [policy.logged["sampler_gap"], policy.logged["sampler_gap_mean"]] == pytest.approx(gaps, rel=1e-5)
    assert 0 < policy.logged["sampler_clip_fraction"] < 1

    uncorrected = ours(replies, settings | {"vllm_importance_sampling_correction": False}, sampler=SAMPLER)
    assert_same_gradient(uncorrected, ours(replies, settings).gradients)


def test_a_rollout_without_an_advantage_is_scored_only_for_the_kl(replies):
    free, penalised = (ours(replies, ONE_STEP | {"kl_coef": beta}) for beta in (0, BETA))
    assert (free.scored, free.scored_by_reference) == ([replies[at] for at in (0, 1, 2, 3, 8, 10)], [])
    assert penalised.scored == penalised.scored_by_reference == replies
    idle = ours(replies, RECIPES["grpo"], rewards=[1.0] * 12)
    assert (idle.scored, idle.scored_by_reference, idle.logged) == ([], [], {"trajectories": 0})


def test_a_mini_batch_without_an_advantage_takes_no_step(replies):
    assert len(ours(replies, RECIPES["dr_grpo"] | {"num_mini_batches": 3}).gradients) == 2 * 2


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("ppo.advantage=gruop", "Did you mean 'group'.*file.py:function"),
        ("ppo.loss_type=mine.py", "For your own, write file.py:function"),
        ("ppo={recipe: rejection, scale_rewards: group}", "Set ppo.advantage=group"),
        ("ppo.beta=0.1", "set ppo.kl_coef"),
        ("ppo.num_generations=8", "set ppo.group_size"),
        ("ppo.loss_type=grpo", "Also set ppo.advantage=group"),
        ("ppo.vllm_importance_sampling_clip_min=2", "at most 1"),
    ],
)
def test_a_misplaced_setting_gets_its_cure(setting, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", [setting])


def test_only_later_mini_batches_need_a_pass_for_the_old_policy_and_each_holds_whole_groups(replies):
    assert ours(replies, ONE_STEP, sampler=SAMPLER).scored == replies
    groups = [replies[at : at + 4] for at in (0, 4, 8)]
    scored = ours(replies, ONE_STEP | {"num_mini_batches": 3}, sampler=SAMPLER).scored
    old, learnt = (
        [groups.index(part[at : at + 4]) for at in range(0, len(part), 4)]
        for part in (scored[:8], scored[8:])
    )
    assert sorted(learnt) == [0, 1, 2] and old == sorted(learnt[1:])


@pytest.mark.parametrize("sampler", [OLD + table(3, 2), OLD * torch.nan])
def test_a_broken_sampler_stops_the_update_before_its_first_step(sampler, replies, monkeypatch):
    monkeypatch.setattr(Policy, "step", None)
    with pytest.raises(UserError, match="The sampler of m does not match its learner"):
        ours(replies, ONE_STEP | {"max_sampler_gap": PpoSettings().max_sampler_gap}, sampler=sampler)


def test_rejection_sampling_is_sft_on_each_groups_best_rollouts_if_they_earned_anything(replies):
    rewards = [1.0, 0.0, 0.0, 0.25, *[0.0] * 4, *[1.0] * 4]
    policy = ours(replies, RECIPES["rejection"] | {"num_ppo_epochs": 1}, rewards)
    kept, logits = [replies[at] for at in (0, 8, 9, 10, 11)], OLD.clone().requires_grad_()
    assert policy.scored == kept
    likelihood = torch.cat([logprobs(logits, ids) for ids in kept]).mean()
    assert_same_gradient(policy, list(torch.autograd.grad(-likelihood, logits)))


def centred(rewards):
    return [reward - sum(rewards) / len(rewards) for reward in rewards]


def clipped(logprobs, old_logprobs, advantages):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def test_a_users_estimator_and_loss_take_the_place_of_the_built_in_ones(replies):
    built_in = ours(replies, {"advantage": "group", "leave_one_out": False, "scale_rewards": "none"})
    assert_same_gradient(ours(replies, {"advantage": centred, "loss_type": clipped}), built_in.gradients)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"advantage": lambda rewards: rewards[1:]}, "one finite number for each"),
        ({"advantage": lambda rewards: [1 / reward for reward in rewards]}, "failed on .*ZeroDivisionError"),
        ({"loss_type": lambda logprobs, *_: logprobs.sum()}, "one number for each token"),
    ],
)
def test_a_users_estimator_or_loss_that_is_wrong_is_named(own, message, replies):
    with pytest.raises(UserError, match=message):
        ours(replies, {"advantage": "group"} | own)


def test_a_recipe_replaces_a_presets_or_a_runs_settings_but_not_those_given_beside_it(tmp_path):
    dapo = load_config("tiny", ["ppo.epsilon_high=0.3", "ppo.recipe=dapo"])
    assert (dapo.ppo.kl_coef, dapo.ppo.epsilon_high, dapo.ppo.loss_type) == (0, 0.3, "dapo")
    assert load_config("tiny", ["ppo.recipe=grpo"]).ppo.kl_coef == load_config("tiny").ppo.kl_coef
    Run(tmp_path).save_config(dapo)
    for name, values in RECIPES.items():
        ppo = open_ensemble(run=tmp_path, overrides=[f"ppo.recipe={name}"]).config.ppo
        if name == "dapo":
            assert ppo == dapo.ppo
        else:
            assert values.items() <= ppo.model_dump().items() and ppo.epsilon_high is None
