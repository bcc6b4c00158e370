from pathlib import Path
from statistics import fmean, stdev

import pytest

from immo.evaluation.sweep import grid
from immo.runs.folder import Run
from immo.training.learner import Learner
from immo.training.stage import Request
from immo.training.sweep import train_points
from tests.training.runs import same, weights

BRIEF = ["ppo.epochs=1", "ppo.members=[reasoner]", "ppo.epoch_size=6", "ppo.validation_size=0"]


def test_a_sweep_trains_from_one_sft_resumes_and_is_compared(cli, warmed, tmp_path, monkeypatch):
    (tmp_path / "reward.py").write_text(
        "def long(example, episode):\n    return len(episode.turns[1].text)\n"
    )
    settings = [*BRIEF, f"ppo.reward={tmp_path}/reward.py:long"]
    command = ["sweep", "--run", warmed, "--task", "shapes", "--limit", 8, "--out", tmp_path / "sweep"]
    command += ["--over", "ppo.learning_rate=1e-4,1e-2", "--over", "seed=0,1"]
    command += [word for setting in settings for word in ("--set", setting)]
    rows = cli(*command, "--json").json
    runs = [Run(Path(row["run"])) for row in rows]
    assert [(run.config.ppo.learning_rate, run.config.seed) for run in runs] == [
        (rate, seed) for rate in (1e-4, 1e-2) for seed in (0, 1)
    ]
    assert all(same(weights(run.path / "sft"), weights(warmed / "sft")) for run in runs)
    assert not any(same(weights(runs[0].path / "ppo"), weights(run.path / "ppo")) for run in runs[1:])
    assert {row["stage"] for row in rows} == {"ppo"}
    scores = [row["accuracy"] for row in rows[2:]]
    assert (rows[3]["over_seeds"]["mean"], rows[3]["over_seeds"]["std"]) == (fmean(scores), stdev(scores))

    monkeypatch.setattr(Learner, "step", lambda *_: pytest.fail("It trained again."))
    again = cli(*command)
    assert again.err.count("already answered") == 4
    assert [line.split()[:2] for line in again.out.splitlines()[-2:]] == [["0.0001", "2"], ["0.01", "2"]]

    compared = cli("compare", *(run.path for run in runs), "--json").json
    assert [(r["folder"], r["versus_first"]) for r in compared] == [
        (r["folder"], r["versus_first"]) for r in rows
    ]
    assert len(cli("compare", *(run.path for run in runs)).out.splitlines()) == 5
    assert cli("compare", runs[0].path, rows[1]["folder"], "--json").json["n"] == 8
    assert "no finished eval" in cli("compare", runs[0].path, warmed).err


@pytest.mark.parametrize(
    ("axes", "last", "stages"),
    [
        (["ppo.gamma=0.9,1", "seed=0,1"], "ppo", {"prep": 1, "sft": 1, "ppo": 4}),
        (
            ["sft.epochs=1,2", "ppo.gamma=0.9,1", "eval.choose=free,likelihood"],
            "ppo",
            {"prep": 1, "sft": 2, "ppo": 4},
        ),
        (["seed=0,1"], "sft", {"prep": 1, "sft": 2}),
        (["ppo.start=base,sft"], "ppo", {"prep": 1, "sft": 1, "ppo": 2}),
    ],
)
def test_points_share_the_stages_that_they_agree_on(tmp_path, monkeypatch, axes, last, stages):
    ran = {}
    for stage in ("prep", "sft", "ppo"):
        monkeypatch.setattr(
            f"immo.training.pipeline.{stage}", lambda r, s=stage: ran.setdefault(s, []).append(r)
        )
    train_points(Request(tmp_path, "tiny"), grid(axes), last)
    assert {stage: len(requests) for stage, requests in ran.items()} == stages
    assert {request.source for request in ran["sft"]} == {ran["prep"][0].out}


@pytest.mark.parametrize(
    "flags",
    [
        ["--over", "ppo.gamma=1,2"],
        ["--over", "ppo.gamma=1", "--split", "tset"],
        ["--over", "ppo.gamma=1", "--train", "sft"],
    ],
)
def test_a_mistake_is_refused_before_anything_trains(cli, tmp_path, flags):
    assert cli("sweep", "--config", "tiny", "--task", "shapes", "--out", tmp_path / "sweep", *flags).code == 2
    assert not list(tmp_path.iterdir())
