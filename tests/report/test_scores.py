"""Which rows the page compares, in one run and in many."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from immo.report import write_report
from tests.evaluation.helpers import MEMBERS, colour_task
from tests.report.runs import add_eval, add_metrics, new_run, right_on, texts


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return colour_task(tmp_path_factory.mktemp("pictures"), 10)


def turns(count):
    return {"societies": {"monologue": {"turns": count}}}


def changes(page):
    """Each row of the first table, with its change and what that is from."""
    rows = page.locator(".stages").first.locator("tbody tr").all()
    return [texts(row, "th, .change b, .against") for row in rows]


def test_like_is_compared_with_like_and_the_largest_eval_is_first(run, task, open_report):
    add_eval(run, right_on(1), replace(task, name="a few", examples=task.examples[:2]), "ppo")
    for stage, count, right in [("sft", 1, 1), ("sft", 3, 5), ("ppo", 1, 4), ("ppo", 3, 10)]:
        add_eval(run, right_on(right, **turns(count)), task, stage)
    page = open_report()
    assert texts(page, ".scores h2 small") == [
        "colours (test), 10 problems",
        "a few (test), 2 of 10 problems",
    ]
    assert changes(page) == [
        ["SFT monologue, turns=1"],
        ["PPO monologue, turns=1", "+30.0 points, within noise", "against SFT: monologue, turns=1"],
        ["SFT monologue, turns=3", "+40.0 points, within noise", "against SFT: monologue, turns=1"],
        ["PPO monologue, turns=3", "+50.0 points, within noise", "against SFT: monologue, turns=3"],
    ]
    # Five flips one way: the normal interval would exclude zero, where the exact test finds nothing.
    assert re.fullmatch(r"0.0 to \d+.\d, p = 0.06\d by McNemar's exact test", texts(page, ".test")[-1])
    assert texts(page, ".side h4") == ["SFT: monologue, turns=3✓ right", "PPO: monologue, turns=3✓ right"]


def test_rows_that_differ_in_stage_and_in_settings_are_not_compared(run, task, open_report):
    add_eval(run, right_on(1, **turns(1)), task, "sft")
    add_eval(run, right_on(9, **turns(3)), task, "ppo")
    assert changes(open_report()) == [["SFT monologue, turns=1"], ["PPO monologue, turns=3"]]


def test_the_runs_of_a_sweep_stand_side_by_side(cli, task, tmp_path, monkeypatch, open_report):
    warm, points = new_run(tmp_path / "warm"), []
    warm.update_stage("sft", finished=True, summary={"dialogues": 3})
    add_eval(warm, right_on(2), task, "sft")
    for rate, seed, right in [(0.1, 0, 3), (0.1, 1, 5), (0.5, 0, 10)]:
        config = {"seed": seed, "ppo": {"learning_rate": rate}}
        points.append(run := new_run(tmp_path / f"ppo-rate={rate}-seed={seed}-0a1b2c", **config))
        run.update_stage("sft", **warm.stage("sft"), source="where it was before it moved")
        run.update_stage("ppo", finished=True, summary={"best_epoch": seed})
        add_eval(run, right_on(right, **config), task, "ppo")
        add_metrics(run, [{"step": step, "reward": step * right / 100} for step in range(1, 9)])
    first, second, third = names = ["ppo-rate=0.1-seed=0", "ppo-rate=0.1-seed=1", "ppo-rate=0.5-seed=0"]

    monkeypatch.chdir(tmp_path)
    report = Path(cli("report", *(run.path for run in points), points[0].path.name, "--json").json["report"])
    assert report == Path("immo-report.html")
    page = open_report(report.absolute())
    assert texts(page, "#runs li")[1] == f"{second} seed=1, learning_rate=0.1"
    assert changes(page) == [
        [f"PPO monologue {first}"],
        [f"PPO monologue {second}", "+20.0 points, within noise", f"against PPO of {first}: monologue"],
        [f"PPO monologue {third}", "+70.0 points", f"against PPO of {first}: monologue"],
    ]
    assert [text for text in texts(page, ".remarks li") if "seeds" in text] == [
        "PPO: monologue, learning_rate=0.1. "
        "Over 2 seeds, mean 40.0%, standard deviation 14.1 points, from 30.0% to 50.0%."
    ]
    assert texts(page, ".legend small") == ["kept: step 4", "kept: step 8", "kept: step 4"]
    page.focus(".chart svg")
    assert texts(page, ".reading p") == [
        f"{n} (reasoner) {v}" for n, v in zip(names, (0.24, 0.4, 0.8), strict=True)
    ]
    strokes = page.locator(".chart polyline").evaluate_all("all => all.map(e => getComputedStyle(e).stroke)")
    assert len(set(strokes)) == 3

    page = open_report(write_report(*points, warm, out=tmp_path / "all.html"), width=400)
    assert [row[2:] for row in changes(page)] == [[], *[["against SFT of warm: monologue"]] * 3]
    assert page.evaluate("document.documentElement.scrollWidth") == 400

    wordy = {"members": MEMBERS | {"reasoner": MEMBERS["reasoner"] | {"max_new_tokens": 999}}}
    other = new_run(tmp_path / "wordy", **wordy)
    other.update_stage("sft", **points[0].stage("sft"))
    add_eval(other, right_on(9, **wordy), task, "ppo")
    assert "against SFT" not in write_report(other, warm, out=tmp_path / "all.html").read_text()
    warm.update_stage("sft", summary={"dialogues": 4})
    assert "against SFT" not in write_report(*points, warm, out=tmp_path / "all.html").read_text()


def test_runs_whose_folders_share_a_name_are_told_apart(task, tmp_path, open_report):
    runs = [new_run(tmp_path / parent / "run") for parent in ("monday", "friday")]
    for run, right in zip(runs, (0, 10), strict=True):
        add_eval(run, right_on(right), task, "sft")
    page = open_report(write_report(*runs, out=tmp_path / "both.html"))
    assert texts(page, ".side h4") == [
        "SFT of monday/run: monologue✗ wrong",
        "SFT of friday/run: monologue✓ right",
    ]
