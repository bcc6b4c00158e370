import asyncio
import json
from pathlib import Path

import pytest

from benchmarks import tabmwp
from examples.tabmwp import dialogues
from immo.config.data import DataSettings
from immo.core.episode import Call, Episode, ImageRef, Message, Problem, Reply, Turn
from immo.data import Example, load_task
from immo.runs.folder import Run
from immo.utils.errors import UserError
from tests.data import samples

WRITER = """
def write(example, turns=0):
    read = [("ask", "What?"), ("observe", example.caption)] if turns else [("caption", example.caption)]
    return [*read, ("act", "calculator(4761)"), ("answer", example.answer)]
"""
PRICES = "red pen | $2.50\nmap | $4\nbattery | $1,200"


def test_every_row_is_trained_and_scored_and_only_one_is_shown_the_tables_text(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    monkeypatch.setattr("immo.core.episode._STRUCTURED_TOKENS", 4)
    data, out = samples.tabmwp(tmp_path / "tabmwp"), tmp_path / "study"
    pictures = (data / "tables").rename(tmp_path / "pictures")
    (tmp_path / "writer.py").write_text(WRITER)
    settings = [
        *(
            f"members.{name}={{build: {{family: {family}, width: 16, layers: 1}}, max_new_tokens: 4}}"
            for name, family in (("reasoner", "llama"), ("observer", "smolvlm"))
        ),
        f"prep.teacher={tmp_path / 'writer.py'}:write",
        f"data.images={pictures}",
        "sft.held_out=0",
        "ppo.group_size=2",
    ]
    words = ["--data", str(data), "--out", str(out), "--split", "test"]
    problems = json.loads((data / "problems_test.json").read_text())
    right = [json.dumps({"id": id, "reply": problem["answer"]}) for id, problem in problems.items()]
    (tmp_path / "right.jsonl").write_text("\n".join(right))
    words += ["--replies", str(tmp_path / "right.jsonl")]
    tabmwp.main([*words, *(word for setting in settings for word in ("--set", setting))])
    table = capsys.readouterr().out
    assert all(f"| `{name}`: {row.label} | 3 |" in table for name, row in tabmwp.ROWS.items())
    assert "| `replies`: right.jsonl | 3 | 100.0% |" in table

    rows = {file.stem[:-2]: json.loads(file.read_text()) for file in out.glob("results/test/*.json")}
    assert (rows["sft"]["truthful"], rows["sft-text"]["truthful"]) == (0, 1)
    assert "truthful" not in rows["calculator"] and str(tmp_path) not in json.dumps(rows)
    assert [Run(out / f"{name}-0").stage("ppo")["members"] for name in ("few-ppo", "few-alone-ppo")] == [
        ["reasoner"],
        ["observer"],
    ]
    assert rows["few-ppo"]["settings"]["members.observer.run"] == "few-0"
    society, alone = (Run(out / f"few-{name}-ppo-0").config.ppo for name in ("asking", "alone"))
    assert alone.model_copy(update={"members": society.members}) == society
    assert rows["few-ppo"]["truthful"] == rows["few"]["truthful"] == 0

    text = dialogues.as_text(dialogues.rows_of(problems["1"]["table"]))
    shown = [file.parents[1] for file in out.glob("**/transcripts.jsonl") if text in file.read_text()]
    assert shown == [out / "evals"]


@pytest.mark.parametrize(
    ("question", "solution", "answer", "asked", "read"),
    [
        (
            "How much are 2 batteries and a map?",
            "$1,200 * 2 = $2,400. $2,400 + $4 = $2,404",
            "2404",
            "What are the rows for batteries; map?",
            "battery | $1,200; map | $4",
        ),
        (
            "How much less is a map than all else?",
            "$1,200 + $2.50 - $4 = $1,198.50",
            "1198.50",
            "What is in the table?",
            "red pen | $2.50; map | $4; battery | $1,200",
        ),
    ],
)
def test_the_reasoner_asks_for_rows_only_if_the_problem_names_all_that_it_needs(
    question, solution, answer, asked, read
):
    example = Example("0", Problem(question, image=ImageRef("unread")), answer, (solution,), caption=PRICES)
    assert dialogues.write(example, turns=1)[:2] == [("ask", asked), ("observe", read)]


@pytest.mark.parametrize(
    ("read", "result", "cause"),
    [
        ("map | $9", "9", "a misread number"),
        ("map | 4", None, "no call"),
        ("map | $4", "Error: no.", "a call that the calculator refused"),
        ("map | $4", "8", "the result miscopied"),
        ("map | $4", "6", "a call for the wrong sum"),
    ],
)
def test_a_wrong_answer_gets_its_first_cause(read, result, cause):
    example = Example("0", Problem("How much are 2 maps?"), "8", caption=PRICES)
    asked = (Message("user", "What are the rows for maps?"),)
    turns = [Turn(Call(asked, kind="observe"), Reply(read))]
    turns += [Turn(Call((), kind="tool"), Reply(result))] if result else []
    assert tabmwp.cause(example, Episode("0", example.problem, turns=turns, answer="1")) == cause


def study_with_answers(folder, rows):
    data, answers = samples.tabmwp(folder / "tabmwp"), folder / "more" / "answers.csv"
    samples.write(answers.parent / "1.png", samples.picture(9))
    answers.write_text(rows)
    return tabmwp.TabMWP(folder / "study", [f"data.path={data}"], answers=answers)


def test_the_tables_text_is_that_of_the_picture_though_tabmwp_has_one_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    study = study_with_answers(tmp_path, f'Question;Image;Answer;Table\nHow much?;1.png;4;"{PRICES}"\n')
    settings = json.loads(study.stand_in.partition("=")[2])["settings"]
    [example] = load_task(str(study.answers), DataSettings(), "all").examples
    asked = Problem("What are the rows for maps?", image=example.problem.image)
    assert asyncio.run(dialogues.table_text(asked, **settings)) == "map | $4"


def test_answers_without_their_tables_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    study = study_with_answers(tmp_path, "id,question,image,answer\n7,How much?,1.png,4\n")
    with pytest.raises(UserError, match=r"Problem 7 of .*answers.* needs .* `table`"):
        study.changes("few-ppo")


def test_readings_are_compared_by_their_numbers():
    assert dialogues.numbers_in("pen | $1,200.50; 9:05 A.M. | -$3; 4-6") == [
        "1200.50",
        "9:05",
        "-3",
        "4",
        "6",
    ]
