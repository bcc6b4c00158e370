"""Whatever stops a command, each rerun gets further and pays for nothing twice."""

import asyncio
import json
import time
from collections import Counter

import pytest

from immo.config.loading import validate
from immo.ensemble import Ensemble, Setup
from immo.evaluation import evaluate
from immo.evaluation.predictions import predict
from immo.runtime import Society
from immo.utils.errors import UserError
from tests.evaluation.helpers import COLOURS, colour_task
from tests.evaluation.test_judging import TASK, cast
from tests.fault_server import Response, fault_server, refuses, says
from tests.training.test_prep import GOOD, prep, task_file


@pytest.fixture
def server():
    with fault_server() as running:
        running.script(by_seed)
        yield running


@pytest.fixture
def task(tmp_path):
    return colour_task(tmp_path / "pictures", 4)


def by_seed(body):
    return says(COLOURS[body["seed"] % 3])


def served(server, settings=None, model="m", **endpoint):
    member = {"model": model, "endpoint": {"url": server.url, "retries": 0, **endpoint}}
    config = {"members": {"reasoner": member, "observer": member}, "eval": settings or {}}
    return Ensemble(Setup(validate(config)))


def rerun_until_done(server, run):
    """The result, and the number of runs."""
    for runs in range(1, 30):
        before = len(server.requests)
        try:
            return run(), runs
        except UserError as stop:
            assert "_budget" in str(stop) and len(server.requests) > before
    raise AssertionError("It never ends.")


def most_repeats(server):
    return max(Counter(json.dumps(request.body) for request in server.requests).values())


@pytest.mark.parametrize("budget", [{"call_budget": 3}, {"token_budget": 30, "concurrency": 2}])
def test_reruns_under_a_small_budget_add_up_to_the_unbroken_eval(server, task, tmp_path, budget):
    whole, folder = evaluate(served(server), task, folder=tmp_path / "whole"), tmp_path / "eval"
    needed = len(server.requests)
    server.requests.clear()
    result, runs = rerun_until_done(server, lambda: evaluate(served(server, **budget), task, folder=folder))
    assert runs > 2 and len(server.requests) == needed == 4 * 6
    assert result == whole | {"folder": str(folder)}
    assert (folder / "transcripts.jsonl").read_bytes() == (tmp_path / "whole/transcripts.jsonl").read_bytes()
    assert not list(folder.glob("paid*"))


def test_requests_under_way_when_the_budget_ends_are_kept(server, task, tmp_path):
    server.script(lambda body: time.sleep(0.3) or by_seed(body), by_seed)
    with pytest.raises(UserError, match="token_budget"):
        evaluate(served(server, token_budget=1, concurrency=2), task, folder=tmp_path / "eval")
    assert len((tmp_path / "eval/paid.rank0.jsonl").read_text().splitlines()) == len(server.requests) == 2


def test_one_members_stop_loses_no_reply_of_another_that_works_beside_it(server, task, tmp_path):
    async def both(problem, reasoner, observer):
        said, _ = await asyncio.gather(reasoner(problem.question), observer(problem.question))
        return said

    def run():
        ensemble = served(server)
        ensemble.agents["observer"] = served(server, model="thrifty", call_budget=2)["observer"]
        return evaluate(ensemble, task, society=Society(both), folder=tmp_path / "eval")

    server.script(lambda body: time.sleep(0.5 * (body["model"] == "m")) or by_seed(body))
    assert (rerun_until_done(server, run)[1], len(server.requests)) == (2, 8)


def test_an_endpoint_that_dies_loses_no_reply(server, tmp_path):
    task = colour_task(tmp_path / "pictures", 12)
    server.script(*[by_seed] * 27, Response("", fault="drop"))
    with pytest.raises(UserError):
        evaluate(served(server, concurrency=1), task, folder=tmp_path / "eval")
    server.script(by_seed)
    server.requests.clear()
    assert not evaluate(served(server), task, folder=tmp_path / "eval")["incomplete"]
    assert len(server.requests) == 12 * 6 - 27


def test_a_failed_episode_goes_on_from_the_call_that_failed(server, task, tmp_path):
    server.script(*[by_seed] * 23, refuses(400), by_seed)
    assert evaluate(served(server, concurrency=1), task, folder=tmp_path / "eval")["incomplete"]
    assert not evaluate(served(server), task, folder=tmp_path / "eval")["incomplete"]
    assert len(server.requests) == 25


def test_no_reply_is_taken_for_another_models_or_another_samples(server, task, tmp_path):
    settings = {"samples": 2, "temperature": 1}
    first_call_only = {"call_budget": 1, "concurrency": 1}
    with pytest.raises(UserError):
        evaluate(served(server, settings, **first_call_only), task, folder=tmp_path / "eval")
    with pytest.raises(UserError):
        evaluate(served(server, settings, "other", **first_call_only), task, folder=tmp_path / "eval")
    assert server.requests[0].body | {"model": "other"} == server.requests[1].body
    evaluate(served(server, settings, "other"), task, folder=tmp_path / "eval")
    assert len(server.requests) == 1 + 2 * 4 * 6


def test_predict_pays_once(server, task, tmp_path):
    out = tmp_path / "answers.csv"
    rows, runs = rerun_until_done(server, lambda: predict(served(server, call_budget=3), task, out))
    assert runs > 2 and (len(rows), len(server.requests)) == (4, 4 * 6)


def test_a_judge_is_paid_once(server, tmp_path):
    server.script(says("yes"))
    result, runs = rerun_until_done(
        server, lambda: evaluate(cast(server, call_budget=1), TASK, folder=tmp_path / "eval")
    )
    assert runs == len(server.requests) == result["judge"]["accepted"] > 1


def test_prep_pays_once_also_for_the_attempts_that_it_rejects(server, tmp_path):
    task_file(tmp_path)
    server.script(lambda body: says(GOOD if body["temperature"] else "No."))
    teacher = f"members.teacher.endpoint={{url: '{server.url}', call_budget: 3}}"
    summary, runs = rerun_until_done(server, lambda: prep(tmp_path, {}, teacher))
    assert runs > 2 and (summary["dialogues"], len(server.requests), most_repeats(server)) == (8, 16, 1)
    assert not list(tmp_path.glob("run/paid*"))
