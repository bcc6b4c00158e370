import json
from pathlib import Path

import pytest
import torch

from immo.config.training import PpoSettings
from immo.training.rl import estimators, losses

VECTORS = json.loads((Path(__file__).parent / "ppo_vectors.json").read_text())


def rows(lists):
    return [torch.tensor(row) for row in lists]


@pytest.mark.parametrize("case", VECTORS["cases"])
def test_ppo_reproduces_trl(case):
    settings, expected = case["settings"], case["expected"]
    given = {name: rows(value) for name, value in case["given"].items() if name != "scores"}
    rewards = [
        estimators.penalised_rewards(score, old, reference, settings["kl_coef"])
        for score, old, reference in zip(
            case["given"]["scores"], given["old_logprobs"], given["ref_logprobs"], strict=True
        )
    ]
    advantages = [
        estimators.generalised_advantages(reward, values, settings["gamma"], settings["lam"])
        for reward, values in zip(rewards, given["old_values"], strict=True)
    ]
    returns = [advantage + values for advantage, values in zip(advantages, given["old_values"], strict=True)]
    whitened = estimators.whitened(advantages)
    flat = {name: torch.cat(value) for name, value in given.items()}
    policy, clipped = losses.policy_loss(
        flat["new_logprobs"], flat["old_logprobs"], torch.cat(whitened), settings["cliprange"]
    )
    value = losses.value_loss(
        flat["new_values"], flat["old_values"], torch.cat(returns), settings["cliprange_value"]
    )

    for got, name in [(rewards, "rewards"), (returns, "returns"), (whitened, "whitened_advantages")]:
        torch.testing.assert_close(got, rows(expected[name]), atol=1e-5, rtol=0)
    assert policy.mean().item() == pytest.approx(expected["policy_loss"], abs=1e-6)
    assert settings["vf_coef"] * value.mean().item() == pytest.approx(
        expected["value_loss_times_vf_coef"], abs=1e-6
    )
    assert clipped.float().mean().item() == pytest.approx(expected["policy_clip_fraction"], abs=1e-6)


def test_the_adaptive_kl_coefficient_follows_trl():
    given = VECTORS["adaptive_kl"]
    coefficient = given["init_kl_coef"]
    for kl, expected in given["observed_kl_then_coef"]:
        coefficient = losses.adapted_kl_coef(
            coefficient, kl, given["target"], given["batch_size"], given["horizon"]
        )
        assert coefficient == pytest.approx(expected, abs=1e-9)


def test_a_group_advantage_is_the_lead_over_the_other_rollouts():
    assert estimators.group_advantages([1, 0, 0, 0]) == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3])
    assert estimators.group_advantages([0.999, 0.998]) == pytest.approx([0.001, -0.001])


@pytest.mark.parametrize(
    ("given", "lead"),
    [({}, 4), ({"scale_rewards": "none"}, 1), ({"loss_type": "dr_grpo"}, 1), ({"advantage": "branch"}, 1)],
)
def test_groups_are_scaled_by_their_mean_but_no_branch_and_no_published_loss(given, lead):
    estimator = estimators.estimator_for(PpoSettings(**{"advantage": "group"} | given), "reasoner")
    assert estimator.compare([1, 0, 0, 0], None)[0] == pytest.approx(lead)


@pytest.mark.parametrize(
    ("rewards", "advantages"),
    [
        ([1, 0, 0, 0], [3, -1, -1, -1]),
        ([1, 1, 1, 0], [1 / 3, 1 / 3, 1 / 3, -1]),
        ([1, -1], [1, -1]),
        ([-1, -3], [0.5, -0.5]),
        ([1.001, 0.999], [0.001, -0.001]),
        ([0, 0], [0, 0]),
    ],
)
def test_scaled_by_the_mean_a_rare_success_weighs_more_and_a_tiny_gap_stays_tiny(rewards, advantages):
    assert estimators.group_advantages(rewards, False, "mean") == pytest.approx(advantages)


def test_the_kl_loss_is_zero_at_the_reference_and_positive_on_both_sides():
    loss = losses.kl_loss(torch.tensor([-1.0, -2.0, -0.5]), torch.tensor([-1.0, -1.0, -1.0]))
    assert loss.tolist() == pytest.approx([0, 0.71828, 0.10653], abs=1e-5)


def test_one_very_unlikely_token_is_pulled_back_with_a_bounded_gradient():
    logprobs = torch.tensor([-1.0, -30.0, -200.0], requires_grad=True)
    loss = losses.kl_loss(logprobs, torch.zeros(3))
    loss.sum().backward()
    assert loss.isfinite().all() and loss[0] < loss[1] < loss[2]
    assert logprobs.grad.tolist() == pytest.approx([-1.718, -147.413, -147.413], abs=1e-2)


def test_a_very_unlikely_token_that_became_likely_does_not_overflow_the_ratio():
    logprobs = torch.zeros(2, requires_grad=True)
    loss, _ = losses.policy_loss(logprobs, torch.full((2,), -200.0), torch.tensor([1.0, -1.0]), 0.2)
    loss.sum().backward()
    assert loss.isfinite().all() and logprobs.grad.isfinite().all()
