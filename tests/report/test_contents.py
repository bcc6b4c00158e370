import math
import shutil
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from immo.core.episode import Call, Episode, Message, Problem, Reply, Turn
from immo.report.browser import browser_data
from immo.report.curves import BOTTOM, LEFT, RIGHT, TOP, ppo_charts, sft_charts
from immo.report.listeners import listeners
from immo.report.scores import read_tables
from tests.evaluation.helpers import colour_task, scripted


def test_a_run_with_nothing_in_it_yet_has_a_report(cli, run, tmp_path):
    assert cli("report", run.path, "--json").json == {"report": str(run.path / "report.html")}
    assert "No finished eval yet" in (run.path / "report.html").read_text()
    assert "not a run folder" in cli("report", tmp_path).err
    assert "Cannot write" in cli("report", run.path, "--out", tmp_path).err


def test_rows_share_a_table_only_on_the_same_problems_and_say_how_they_differ(run, add_eval, tmp_path):
    task = colour_task(tmp_path / "pictures")
    for turns in (1, 3):
        add_eval(scripted(societies={"monologue": {"turns": turns}}), task)
    add_eval(scripted(), task)
    add_eval(scripted(society="blind"), task)
    add_eval(scripted(), replace(task, examples=task.examples[:2]))
    (add_eval(scripted(), task, "ppo") / "result.json").unlink()
    assert {table.title: [row.about for row in table.rows] for table in read_tables(run)} == {
        "colours (test), 6 problems": ["blind", "monologue, turns=1", "monologue, turns=3", "monologue"],
        "colours (test), 2 of 6 problems": ["monologue"],
    }


def test_a_picture_is_stored_once_whatever_its_path(run, add_eval, tmp_path):
    add_eval(scripted(), colour_task(tmp_path / "here"), "sft")
    add_eval(scripted(), colour_task(tmp_path / "there"), "ppo")
    assert len(browser_data(read_tables(run))["pictures"]) == 6
    shutil.rmtree(tmp_path / "here")
    assert sum(map(bool, browser_data(read_tables(run))["pictures"])) == 6


@given(st.lists(st.floats(width=32), min_size=1, max_size=8))
def test_any_losses_are_drawn_inside_the_frame(losses):
    charts = sft_charts([{"stage": "sft", "member": "a", "step": i, "loss": y} for i, y in enumerate(losses)])
    points = [point for chart in charts for point in chart.lines[0].points]
    assert len(points) == sum(map(math.isfinite, losses))
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in points)


def test_steps_repeated_after_a_resume_are_drawn_once():
    steps = [(0, 1, "a"), (0, 2, "a"), (1, 3, "b"), (0, 2, "a"), (1, 3, "b"), (1, 4, "b")]
    [chart] = ppo_charts(
        [{"stage": "ppo", "epoch": e, "step": s, "member": m, "reward": 1} for e, s, m in steps]
    )
    middle = (LEFT + RIGHT) / 2
    assert chart.bands == [("a", LEFT, middle), ("b", middle, RIGHT)]
    assert [len(line.points) for line in chart.lines] == [2, 2]


def test_only_a_quotation_counts_as_being_heard():
    def turn(role, prompt, text):
        return Turn(Call((Message("user", prompt),), role=role), Reply(text))

    turns = [
        turn("a", "Look.", "red"),
        turn("b", "Look.", "red"),
        turn("c", "Problem: Which?\nChoices: red | blue\nAre you bored?", "no"),
        turn("d", "They say: red | red", "fine"),
        turn("e", "One says: red", "fine"),
    ]
    episode = Episode("0", Problem("Which?", ("red", "blue")), turns=turns)
    assert listeners(episode) == [["d"], ["d", "e"], [], [], []]
