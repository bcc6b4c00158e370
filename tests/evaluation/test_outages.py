"""An outage is never a score."""

import resource
from contextlib import contextmanager

import pytest

from immo.core.episode import ImageRef
from immo.evaluation import evaluate
from immo.runs.transcripts import image_to_json
from immo.runtime import Society
from immo.utils.errors import UserError
from tests.evaluation.helpers import colour_task, number_of, paint, reason, scripted
from tests.fault_server import fault_server, refuses, says


@pytest.fixture
def server():
    with fault_server() as running:
        yield running


@pytest.fixture
def blind_eval(cli, server, tmp_path):
    def run(*options):
        member = f"members.reasoner={{model: m, endpoint: {{url: '{server.url}'}}}}"
        task = ("--task", "shapes", "--limit", 40, "--society", "blind", "--out", tmp_path / "eval")
        return cli("eval", "--config", "tiny", *task, "--set", member, *options)

    return run


def failing_on(numbers):
    return lambda call: 1 / 0 if number_of(call) in numbers else reason(call)


def test_thirty_refusals_in_a_row_stop_the_eval_until_they_end(blind_eval, server, tmp_path):
    server.script(*[says("A")] * 10, refuses(400, "something is amiss"))
    for _ in range(2):
        stopped = blind_eval("--json")
        assert (stopped.code, stopped.out) == (2, "")
        assert "something is amiss" in stopped.err
        assert not (tmp_path / "eval/result.json").exists()
    server.script(says("A"))
    server.requests.clear()
    assert blind_eval("--json").json["incomplete"] is False
    assert len(server.requests) == 30


def test_one_failure_makes_the_result_incomplete(blind_eval, server):
    server.script(refuses(400), *[says("A")] * 39, refuses(400))
    shown = blind_eval()
    assert shown.code == 0 and "1 (incomplete)" in shown.out and "result is incomplete" in shown.err
    assert blind_eval("--json").json["incomplete"] is True


@pytest.mark.parametrize("size", [3, 12])
def test_a_typo_that_fails_every_episode_stops_the_eval(cli, table, loads, tmp_path, size):
    lines = ["async def mine(problem, reasoner):", "    said = await reasoner('Hi')", "    return siad"]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    stopped = cli("eval", "--config", "tiny", "--task", table, "--limit", size, "--society", "mine.py:mine")
    assert (stopped.code, stopped.out) == (2, "")
    assert "NameError" in stopped.err and "siad" in stopped.err
    assert "mine.py" in stopped.err and "line 3" in stopped.err


def test_scattered_failures_stop_neither_the_eval_nor_its_rerun(tmp_path):
    task = colour_task(tmp_path / "pictures", 24)
    for _ in range(2):
        assert evaluate(scripted(failing_on(range(0, 24, 2))), task, folder=tmp_path / "eval")["failed"] == 12


def test_the_limit_is_a_setting(tmp_path):
    task, reasoner = colour_task(tmp_path, 6), failing_on({2, 3, 4})
    with pytest.raises(UserError, match="3 episodes in a row"):
        evaluate(scripted(reasoner, eval={"max_failures_in_a_row": 3}), task)
    assert evaluate(scripted(reasoner, eval={"max_failures_in_a_row": 4}), task)["failed"] == 3
    assert evaluate(scripted(failing_on(range(6)), eval={"max_failures_in_a_row": None}), task)["failed"] == 6


def test_validation_scores_unusable_replies_but_not_an_outage(tmp_path):
    async def counting(problem, reasoner):
        return str(int(await reasoner(problem.question)))

    task, society = colour_task(tmp_path, 12), Society(counting)
    assert evaluate(scripted(), task, society=society, validating=True)["accuracy"] == 0
    with pytest.raises(UserError, match="ZeroDivisionError"):
        evaluate(scripted(failing_on(range(12))), task, society=society, validating=True)


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("command", "file"), [("eval", "transcripts.jsonl"), ("prep", "dialogues.jsonl")], ids=["eval", "prep"]
)
def test_a_file_size_limit_is_a_plain_error_and_the_command_resumes(cli, loads, tmp_path, command, file):
    def run(out):
        society = ("--society", "blind") if command == "eval" else ()
        return cli(command, "--config", "tiny", "--task", "shapes", "--limit", 40, *society, "--out", out)

    with files_limited_to(10_000):
        stopped = run(tmp_path / "limited")
    assert stopped.code == 2 and file in stopped.err and "ulimit -f" in stopped.err
    assert run(tmp_path / "limited").code == run(tmp_path / "free").code == 0
    assert (tmp_path / "limited" / file).read_bytes() == (tmp_path / "free" / file).read_bytes()


def test_a_picture_that_cannot_be_copied_is_an_error_and_not_a_broken_record(tmp_path):
    picture = ImageRef("in memory", paint(tmp_path / "0.png", 0).read_bytes)
    with files_limited_to(10), pytest.raises(OSError, match="too large"):
        image_to_json(picture, tmp_path)
