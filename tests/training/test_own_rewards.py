"""Rewards as people write them, through whole runs, and what a run shows of them."""

import json

import pytest
import torch
from datasets import Dataset

import immo
from immo.config.loading import load_config
from immo.config.training import PpoSettings
from immo.core.episode import Call, Reply, Tokens, Turn
from immo.runs.folder import Run
from immo.runs.samples import read_samples
from immo.training import pipeline
from immo.training.rl.estimators import Critic, GroupBaseline, TrainingRow
from immo.training.rl.monitoring import StallCheck
from immo.training.rl.rollouts import Trajectory
from immo.utils import own_code, plugins
from immo.utils.errors import UserError
from tests.fault_server import fault_server, says
from tests.training.runs import last_checkpoint, request, same

ROWS = [{"question": f"Name the {n}", "wanted": "red", "points": 2} for n in range(40)]
BRIEF = {"start": "base", "epochs": 1, "epoch_size": 16, "batch_size": 8, "validation_size": 4}


async def pair(problem, solver, critic):
    assert "points" not in repr(problem)
    colour = await solver(problem.question, choices=["red", "blue"])
    await critic(colour, choices=["ball", "box"])
    return colour


def wanted(example, episode):
    return (episode.answer == example.columns["wanted"]) * example.columns["points"] - 5


def boxes(example, episode):
    return {turn: 1 for turn in episode.turns if turn.text == "box"}


def train(out, reward, rows=ROWS, society=pair, settings=None, **ppo):
    settings = {"ppo": BRIEF | ppo} | (settings or {})
    return immo.ppo(out, rows, config="tiny", society=society, reward=reward, settings=settings)


def steps(run):
    return [line for line in Run(run).metrics() if "reward" in line]


def test_named_rewards_of_columns_train_without_answers_and_eval_reports_them(tmp_path, cli):
    trained = train(
        tmp_path, {wanted: 1, boxes: 0.5}, Dataset.from_list(ROWS), epoch_size=32, advantage="group"
    )
    first, *_, last = steps(tmp_path)
    assert first["rewards/wanted"] < last["rewards/wanted"] and first["rewards/boxes"] < last["rewards/boxes"]
    assert first["role_rewards/solver"] == pytest.approx(first["rewards/wanted"])
    assert first["role_rewards/critic"] == pytest.approx(first["rewards/wanted"] + first["rewards/boxes"] / 2)
    assert [line["val_reward"] for line in trained.metrics if "val_reward" in line][-1] == -2.5
    assert (trained.summary["best_reward"], trained.summary["best_accuracy"]) == (-2.5, None)

    result = immo.evaluate(trained.mind, ROWS).summary
    assert (result["reward"], result["rewards"]) == (-2.5, {"wanted": -3, "boxes": 1})
    assert result["role_rewards"] == {"critic": -2.5, "solver": -3}
    other = immo.evaluate(trained.mind, [{"question": "Name the one", "answer": "red"}]).summary
    assert other["accuracy"] == 1 and "Unknown column 'wanted'" in other["rewards_error"]

    samples = read_samples(tmp_path)
    assert [(s["step"], s["rollout"]) for s in samples] == [(n + 1, r) for n in range(4) for r in range(4)]
    for sample in samples:
        colour, thing = sample["turns"]
        assert sample["rewards"] == {
            "wanted": -3 if colour["text"] == "red" else -5,
            "boxes": "reward" in thing,
        }
        assert thing.get("reward") == (0.5 if thing["text"] == "box" else None)
    assert cli("export", tmp_path).code == 0
    assert "wanted` + 0.5 x `" in (tmp_path / "export/reasoner/README.md").read_text()


def test_rewards_in_a_file_read_a_json_files_numbers(tmp_path, cli):
    (tmp_path / "rows.json").write_text(json.dumps([row | {"answer": "red", "at": [0.5]} for row in ROWS]))
    (tmp_path / "mine.py").write_text("def half(example, episode):\n    return example.columns['at'][0]\n")
    rewards = f"ppo.reward={{exact_match: 0, {tmp_path}/mine.py:half: 4}}"
    words = [
        "--config",
        "tiny",
        "--society",
        "blind",
        "--limit",
        2,
        "--set",
        rewards,
        "--out",
        tmp_path / "e",
    ]
    assert "Mean reward: 2. By name: exact_match" in cli("eval", "--task", tmp_path / "rows.json", *words).out


def test_a_built_in_reward_still_needs_answers_and_names_must_differ(tmp_path):
    with pytest.raises(UserError, match="has no answers"):
        train(tmp_path, [wanted, "exact_match"])
    with pytest.raises(UserError, match="Two rewards are named score"):
        load_config("tiny", ["ppo.reward=[a.py:score, b.py:score]"])


def two_turns(*rewards):
    """Two tokens a turn. The last reward is the episode's."""
    turns = [Turn(Call((), key), Reply("", Tokens((0,), (1, 1), (0.0, 0.0)))) for key in "ab"]
    row = TrainingRow.of(
        Trajectory(0, "m", turns, sum(rewards), 1, dict(zip("ab", rewards, strict=False))), False
    )
    row.reference_T = row.values_T = torch.zeros(4)
    return row


def test_a_turns_reward_counts_for_it_and_earlier_turns_only():
    group = [two_turns(1, 0, 5), two_turns(0, 0, 5)]
    GroupBaseline(PpoSettings(advantage="group", scale_rewards="none"), "m").assign(group, 0.0)
    assert [row.advantages_T.tolist() for row in group] == [[1, 1, 0, 0], [-1, -1, 0, 0]]
    row = two_turns(1, 2, 5)
    Critic(PpoSettings(), "m").assign([row], 0.0)
    assert row.returns_T.tolist() == [8, 8, 7, 7]


def constant(example, episode):
    return 0


def by_problem(example, episode):
    return len(example.problem.question)


@pytest.mark.parametrize(
    ("reward", "settings", "cause"),
    [
        (constant, {}, "every episode earned 0"),
        (by_problem, {"recipe": "grpo"}, "all rollouts of each problem earned the same"),
    ],
)
def test_a_run_that_made_no_update_says_why(reward, settings, cause, tmp_path, capsys):
    assert cause in train(tmp_path, reward, **settings).summary["no_update"]["reasoner"]
    said = capsys.readouterr().err
    assert f"PPO made no update to reasoner: {cause}" in said and "Raise ppo.epochs" not in said
    assert {step["equal_groups_rate"] for step in steps(tmp_path)} == {1 if settings else None}


def test_the_command_does_not_call_such_a_run_done(tmp_path, cli):
    (tmp_path / "mine.py").write_text("def none(example, episode):\n    return 0\n")
    ppo = json.dumps(BRIEF | {"reward": f"{tmp_path}/mine.py:none", "validation_size": 0})
    done = cli(
        "ppo", "--config", "tiny", "--society", "blind", "--out", tmp_path / "r", "--set", f"ppo={ppo}"
    )
    assert done.out.startswith("ppo made no update to reasoner")


def test_an_estimator_and_a_loss_of_the_users_train_from_python_and_from_a_file(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def reinforce(logprobs, old, advantages):\n    return -advantages * logprobs"
    )

    def above_worst(rewards):
        return [reward - min(rewards) for reward in rewards]

    own = {"advantage": above_worst, "loss_type": f"{tmp_path}/mine.py:reinforce", "epoch_size": 32}
    first, *_, last = steps(train(tmp_path / "run", wanted, **own).folder)
    assert last["reward"] > first["reward"]


def test_equal_groups_are_replaced_by_other_problems(tmp_path):
    def only_on_even(example, episode):
        return int(example.problem.question[-1]) % 2 == 0 and episode.answer == "red"

    plain, dapo = (
        steps(train(tmp_path / str(n), only_on_even, recipe="dapo", max_resample_times=n).folder)[0]
        for n in (0, 20)
    )
    assert 0 < plain["equal_groups_rate"] == dapo["equal_groups_rate"] and plain["reward"] == dapo["reward"]
    assert plain["trajectories"] < dapo["trajectories"] == 8 * 4 * 2
    assert dapo["resampled_groups"] > 0 and dapo["generated_tokens"] > plain["generated_tokens"]


def test_an_entropy_bonus_raises_the_entropy_of_free_and_restricted_replies(warmed, tmp_path):
    (tmp_path / "mine.py").write_text("def none(example, episode):\n    return 0\n")
    settings = [
        f"ppo.reward={tmp_path}/mine.py:none",
        "ppo.entropy_coef=1",
        "ppo.kl_coef=0",
        "ppo.epoch_size=24",
    ]
    pipeline.ppo(request(tmp_path / "r", *settings, "ppo.members=[reasoner]", "ppo.epochs=1", source=warmed))
    first, *_, last = steps(tmp_path / "r")
    assert last["entropy"] > first["entropy"] + 0.05


def test_a_step_logs_its_spread_its_cut_off_replies_and_its_endpoints(tmp_path):
    async def rambles(problem, solver, critic):
        await solver(problem.question, max_tokens=1)
        await critic(problem.question)
        return await solver(problem.question, choices=["red", "blue"])

    with fault_server() as server:
        server.script(says("fine"))
        served = {"members.big": {"model": "big", "endpoint": {"url": server.url}}, "cast.critic": "big"}
        train(tmp_path, wanted, society=rambles, settings=served, epoch_size=8, validation_size=0)
    [step] = steps(tmp_path)
    assert [step[f"endpoint_{key}"] for key in ("calls", "prompt_tokens", "reply_tokens")] == [8, 80, 24]
    red = (step["reward"] + 5) / 2
    assert 0 < red < 1 and step["reward_std"] == pytest.approx(2 * (red * (1 - red)) ** 0.5)
    assert 0.25 < step["cut_off_rate"] <= 0.5


MENDED = """
import os, signal, threading
calls = []

def reward(example, episode):
    calls.append(example.id)
    if len(calls) == 14:
        {}
    return episode.answer == "red"
"""


@pytest.mark.parametrize(
    ("fault", "ending", "said"),
    [
        ("1 / 0", 2, "reward failed on problem"),
        ("return None", 2, "must give a finite number"),
        ("os.kill(os.getpid(), signal.SIGTERM); threading.Event().wait()", 143, "gave no result"),
    ],
)
def test_a_run_is_saved_when_its_reward_fails_and_goes_on_once_that_is_mended(
    fault, ending, said, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr(own_code, "_SECONDS_IN_A_HURRY", 0.1)

    def run(name, line):
        (tmp_path / "mine.py").write_text(MENDED.format(line))
        plugins._import.cache_clear()
        ppo = BRIEF | {"reward": f"{tmp_path}/mine.py:reward", "batch_size": 4, "validation_size": 0}
        words = ["--config", "tiny", "--society", "blind", "--set", f"ppo={json.dumps(ppo)}"]
        return cli("ppo", *words, "--out", tmp_path / name)

    failed = run("broken", fault)
    assert failed.code == ending and said in failed.err and "saved after step 3" in failed.err
    resumed = run("broken", "pass")
    assert resumed.code == 0 and "step-00000003" in resumed.err
    assert run("whole", "pass").code == 0
    assert read_samples(tmp_path / "broken") == read_samples(tmp_path / "whole")
    assert same(last_checkpoint(tmp_path / "broken"), last_checkpoint(tmp_path / "whole"))
    assert "began with other settings" in run("broken", "return 7").err


def test_problems_whose_rewards_differed_are_revisited_and_that_resumes_exactly(tmp_path):
    played = []

    def only_on_fours(example, episode):
        played.append(example.id)
        return int(example.problem.question.split()[-1]) % 4 == 0 and episode.answer == "red"

    def run(name, **changes):
        played.clear()
        ppo = {
            "advantage": "group",
            "epoch_size": 32,
            "epochs": 2,
            "validation_size": 0,
            "revisit_share": 0.5,
            "anneal": False,
        }
        train(tmp_path / name, only_on_fours, learning_rate=1e-6, **ppo | changes)
        assert all(len(set(played[at : at + 32])) == 8 for at in range(0, len(played), 32))
        return [step["equal_groups_rate"] for step in steps(tmp_path / name)]

    plain, revisiting = run("plain", revisit_share=0), run("whole")
    assert len(plain) == len(revisiting) == 8 and sum(revisiting) < sum(plain) - 1
    run("resumed", epochs=1)
    assert run("resumed") == revisiting
    assert same(last_checkpoint(tmp_path / "resumed"), last_checkpoint(tmp_path / "whole"))


def test_a_run_says_that_it_has_stalled_while_it_runs(tmp_path, capsys):
    train(tmp_path, wanted, advantage="group", batch_size=2, epoch_size=32, learning_rate=1e-2)
    said = capsys.readouterr().err
    assert said.count("reasoner has stalled") == 1 and said.index("stalled") < said.index("epoch 1, reasoner")


@pytest.mark.parametrize(
    ("reward", "equal", "entropy", "cure"),
    [
        (0.55, 0.94, 0.08, "entropy has collapsed to 0.08"),
        (0.02, 0.94, 1.2, "more dialogues"),
        (0.98, 0.94, 0.08, "harder problems"),
        (0.55, 0.6, 0.08, ""),
    ],
)
def test_a_stall_is_told_once_with_the_cure_for_its_cause(reward, equal, entropy, cure, capsys):
    check = StallCheck("reasoner", PpoSettings(advantage="group"))
    for step in range(20):
        check.add({"reward": reward, "equal_groups_rate": equal, "entropy": entropy}, step)
    said = capsys.readouterr().err
    assert said.count("has stalled") == bool(cure) and cure in said
