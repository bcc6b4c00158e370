from dataclasses import replace

import pytest

from immo.agents.scripted import ScriptedAgent
from immo.core.episode import Problem
from immo.societies.role_play import role_play
from tests.scripting import play, shown

TASK = Problem("Build a {thing}.")


class Metered(ScriptedAgent):
    def respond(self, calls):
        return [replace(reply, prompt_tokens=7, reply_tokens=3) for reply in super().respond(calls)]


def act(orders=("<i1>", "<i2>", "TASK_DONE"), problem=TASK, specific="<specific>", **settings):
    members = {
        "specifier": Metered([specific]),
        "instructor": Metered(orders),
        "solver": Metered(f"<s{n}>" for n in range(1, 99)),
    }
    episode = play(role_play, problem, members, instructor_role="farmer", solver_role="smith", **settings)
    return episode, members


def test_they_take_turns_until_the_instructor_declares_the_task_done():
    episode, _ = act()
    assert [turn.text for turn in episode.turns] == [
        "<specific>",
        "<i1>",
        "<s1>",
        "<i2>",
        "<s2>",
        "TASK_DONE",
    ]
    assert (episode.answer, episode.notes) == ("<s2>", {"ended": "done"})


def test_the_specifier_sees_the_task_and_both_roles_and_both_see_its_wording():
    _, members = act()
    request = members["specifier"].calls[0].messages[-1].text
    assert all(part in request for part in ("Build a {thing}.", "farmer", "smith"))
    for name, part in (("instructor", "farmer"), ("solver", "smith")):
        system = members[name].calls[0].messages[0].text
        assert system.startswith(f"You are the {part}.")
        assert "<specific>" in system and "Build a {thing}." in system


def test_without_the_specifier_the_task_stands_as_given():
    _, members = act(specify=False)
    assert members["specifier"].calls == []
    assert "Build a {thing}." in shown(members["solver"].calls[0])


def test_each_hears_the_other_as_the_user_and_itself_as_the_assistant():
    _, members = act()
    heard = [(m.speaker, m.text) for m in members["solver"].calls[-1].messages[1:]]
    assert heard == [("user", "<i1>"), ("assistant", "<s1>"), ("user", "<i2>")]
    _, _, own, other = members["instructor"].calls[1].messages
    assert (own.speaker, other.speaker) == ("assistant", "user")
    assert "<i1>" in own.text and "<s1>" in other.text


@pytest.mark.parametrize(
    ("order", "done"),
    [
        ("TASK_DONE", True),
        ("**task_done**", True),
        ("Well made. <TASK_DONE>", True),
        ("TASK_DONE. Thank you.", True),
        ("Say TASK_DONE when you finish.", False),
        ("Add a flag called TASK_DONE", False),
    ],
)
def test_only_a_declaration_ends_the_play(order, done):
    episode, _ = act(["<i1>", order], max_messages=4)
    assert episode.notes["ended"] == ("done" if done else "message limit")


@pytest.mark.parametrize(("settings", "messages"), [({}, 50), ({"max_messages": 5}, 5)])
def test_the_message_limit_counts_both_roles(settings, messages):
    episode, _ = act(["More."] * 99, specify=False, **settings)
    assert (len(episode.turns), episode.notes["ended"]) == (messages, "message limit")


@pytest.mark.parametrize(("budget", "turns"), [(30, 3), (31, 4)])
def test_no_message_is_begun_once_the_token_budget_is_spent(budget, turns):
    episode, _ = act(["More."] * 99, token_budget=budget)
    assert (len(episode.turns), episode.answer, episode.notes["ended"]) == (turns, "<s1>", "token budget")


def test_code_is_shown_and_never_run(tmp_path):
    code = f"```python\nopen({str(tmp_path / 'ran')!r}, 'w')\n```"
    members = {"instructor": ScriptedAgent(["Run it.", "TASK_DONE"]), "solver": ScriptedAgent([code])}
    assert play(role_play, TASK, members, specify=False).answer == code
    assert not (tmp_path / "ran").exists()


def test_an_empty_task_is_refused():
    assert "has no task" in act(problem=Problem(" "))[0].error
