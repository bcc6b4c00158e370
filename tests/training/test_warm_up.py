"""SFT of a solver and a critic learns what it seems to, or says what it does not."""

import pytest

import immo
from immo.training.dialogues import read_dialogues
from tests.api.sums import MEMBER, ROWS, SETTINGS


async def revise(problem, solver, critic):
    work = await solver(problem.question)
    return await solver(await critic(work), kind="answer")


def warm(out, replies, **settings):
    settings = SETTINGS | {"prep.replies": replies, "sft.held_out": 0} | settings
    return immo.sft(out, ROWS, config="tiny", society=revise, settings=settings)


def test_unused_solutions_and_a_member_without_tokens_are_named(tmp_path, capsys):
    summary, said = warm(tmp_path, {}).summary, capsys.readouterr().err
    assert summary["tokens"] == {"solver": 16 * 2, "critic": 0}  # A digit and the end of the reply.
    assert "solver: learns from 32 tokens in 16 dialogues" in said
    assert "16 problem(s) have a worked solution, and no dialogue uses one" in said
    assert "Warning: critic has no tokens" in said


def test_a_worked_solution_is_a_roles_reply(tmp_path, capsys):
    summary = warm(tmp_path, {"solver": "solution", "critic": "answer"}).summary
    assert "Warning" not in capsys.readouterr().err
    assert summary["tokens"]["solver"] > 16 * 4 and summary["tokens"]["critic"] == 16 * 2
    for dialogue in read_dialogues(tmp_path / "dialogues.jsonl"):
        row = next(row for row in ROWS if row["question"] == dialogue.problem.question)
        taught = [line.text for line in dialogue.lines if line.learn]
        assert taught == [row["solution"], str(row["answer"]), str(row["answer"])]


def test_a_role_without_tokens_is_named_though_its_member_has_some(tmp_path, capsys):
    warm(tmp_path, {"solver": "solution"}, members={"solver": MEMBER}, cast={"critic": "solver"})
    assert "solver has no tokens to learn from as critic" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("replies", "cause"),
    [({"solvr": "solution"}, "Did you mean 'solver'"), ({"critic": "notes"}, "no row has text")],
)
def test_an_unknown_role_or_column_is_refused(tmp_path, replies, cause):
    with pytest.raises(immo.UserError, match=cause):
        warm(tmp_path / "run", replies)
    assert not (tmp_path / "run").exists()


def test_any_column_can_be_a_reply_and_an_empty_cell_gets_no_loss(tmp_path):
    rows = [row | {"review": "fine" if row["answer"] % 2 else None} for row in ROWS]
    settings = SETTINGS | {"prep.replies": {"critic": ["review"]}}
    immo.sft(tmp_path, rows, config="tiny", society=revise, settings=settings)
    for dialogue in read_dialogues(tmp_path / "dialogues.jsonl"):
        _, review, answer = dialogue.lines
        assert review.learn == (review.text == "fine") == bool(int(answer.text) % 2)
