import asyncio
import json
import sys
import threading

import pytest
from PIL import Image

import immo
from immo import ImageRef, Problem, Tools, UserError, calculator, image_from, zoom
from immo.agents.scripted import ScriptedAgent
from immo.config.episode import ToolSettings
from immo.core.images import open_image
from immo.core.tool_calls import as_chat, as_plain
from immo.runs.transcripts import episode_from_json, episode_to_json
from immo.runtime import Job, Runtime, Society, Tool
from immo.societies.baselines import observer_alone
from immo.societies.monologue import monologue
from tests.scripting import play, shown


def repeat(word: str, times: int = 2) -> str:
    """Repeat a word."""
    return word * times


async def look_up(key: str) -> dict:
    """Find a record."""
    await asyncio.sleep(0)
    return {"cat": {"legs": 4}}[key]


async def solve(problem, reasoner, *, tools: Tools = ()):
    return await reasoner(problem.question, tools=tools, choices=problem.choices)


def run(replies, tools=(calculator, repeat, look_up), choices=(), script=None, **limits):
    agent = ScriptedAgent(replies)
    society = Society(solve, {"tools": tools})
    job = Job(society, Problem("Go.", choices), script=script, tool_limits=ToolSettings(**limits))
    [episode] = Runtime({"reasoner": agent}).run([job])
    return episode, agent


def result_of(call, **options):
    episode, _ = run([call, "done"], **options)
    assert episode.answer == "done"
    return episode.turns[1].text


def halves():
    picture = Image.new("RGB", (20, 10), "red")
    picture.paste("blue", (10, 0, 20, 10))
    return image_from(picture)


def test_a_call_and_its_result_are_turns():
    episode, agent = run(["First the sum.\ncalculator(3 + 4)\nResult: 99", "It is 7."])
    assert [(t.call.role, t.member, t.call.kind) for t in episode.turns] == [
        ("reasoner", "reasoner", "act"),
        ("reasoner/tool", "tool:calculator", "tool"),
        ("reasoner", "reasoner", "act"),
    ]
    system, *rest = as_plain(agent.calls[-1]).messages
    assert "repeat(word, times): Repeat a word." in system.text
    assert [message.text for message in rest] == ["Go.", "First the sum.\ncalculator(3 + 4)", "Result: 7"]
    assert episode.answer == "It is 7."


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ("calculator(1/3)", "1/3"),
        ('calculator("1 + 1")', "2"),
        ("calculator(expression=1 + 1)", "2"),
        ("`calculator(5)`", "5"),
        ('calculator({"expression": 5})', "5"),
        ("repeat(ab, 3)", "ababab"),
        ("repeat(times=1, word='a b')", "a b"),
        ('<tool_call>\n{"name": "repeat", "arguments": {"word": "x"}}\n</tool_call>', "xx"),
        ('{"name": "repeat", "parameters": {"word": "x", "times": "3"}}', "xxx"),
        ('{"arguments": {"word": "x"}, "name": "repeat"}', "xx"),
        ('<tool_call>{"name": "repeat", "arguments": "{\\"word\\": \\"x\\"}"}</tool_call>', "xx"),
        (
            "<tool_call>\n<function=repeat>\n<parameter=word>\n07\n</parameter>\n</function>\n</tool_call>",
            "0707",
        ),
        ('<function=repeat>{"word": "x"}</function>', "xx"),
        ("look_up(cat)", '{"legs": 4}'),
    ],
)
def test_calls_are_read_as_models_write_them(call, result):
    assert result_of(call) == result


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("calculate(1)", "no tool calculate. Use calculator or"),
        ("calculator(1 +", "no closing bracket"),
        ("calculator(9**9**9)", "over 100 digits"),
        ("repeat(a, many)", "times: Input should be a valid integer"),
        ("repeat(a, 1, 2)", "Write repeat(word, times)"),
        ("repeat()", "word: Field required"),
        ("repeat(a, colour=red)", "colour: Extra inputs"),
        ("repeat(open('x', 'w').name, 1)", "cannot be read"),
        ('<tool_call>{"name": "repeat", "arguments": {"word": "x"}</tool_call>', "malformed"),
        ('<tool_call>{"name": "repeat", "arguments": "x"}</tool_call>', "malformed"),
        ('<tool_call>{"name": "repeat", "arguments": ["x"]}</tool_call>', "malformed"),
        ('<tool_call>{"name": "repeat"}</tool_call>', "word: Field required"),
        ("<tool_call>{'name': 'repeat'}</tool_call>", "cannot be read"),
        ("<function=repeat><parameter=word>x<parameter=times>2</parameter></function>", "cannot be read"),
        ('look_up({"key": "ca)', "cannot be read"),
        ('web-search({"key": "cat"})', "no tool web-search"),
        ("look_up(dog)", "KeyError: 'dog'"),
        (f"look_up({'x' * 5000})", "over 4000 characters"),
        (f"look_up({'x' * 3000})", "KeyError"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_call_comes_back_as_a_short_error(call, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = result_of(call)
    assert result.startswith("Error: ") and cause in result and len(result) < 210
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "call", ["repeat(...)", "repeat({1, 2})", "repeat(b'a')", r'repeat({"word": "\ud83d"})']
)
def test_arguments_that_json_lacks_never_reach_a_chat_template(call):
    episode, agent = run([call, "done"])
    assert "cannot be read" in episode.turns[1].text
    chat = as_chat(agent.calls[-1].messages, agent.calls[-1].tools)
    assert chat[1] == {"role": "assistant", "content": call}


@pytest.mark.parametrize("reply", ["f(x) = 2x", '{"name": "Ann", "age": 3}', '{"name": "Ann", "a'])
def test_a_reply_that_only_looks_like_a_call_is_the_reply(reply):
    assert run([reply])[0].answer == reply


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "repeat", "arguments": {"word": "x"}}',
        "<function=repeat>\n<parameter=word>\nx\n</parameter>\n</function>",
    ],
)
def test_a_call_that_is_cut_off_anywhere_is_an_error_and_never_the_answer(body):
    for end in range(len(body)):
        assert result_of(f"<tool_call>\n{body[:end]}").startswith("Error: ")


@pytest.mark.parametrize("error", [ConnectionError("down"), TypeError("bug"), ImportError("gone")], ids=repr)
def test_a_broken_tool_fails_the_episode_and_blames_no_reply(error):
    def fetch() -> str:
        """Fails."""
        raise error

    episode, _ = run(["fetch()", "a guess"], tools=[fetch])
    assert f"The tool fetch raised {type(error).__name__}: {error} (test_tools.py" in episode.error
    assert episode.answer is None and not episode.failed_on_reply


def test_time_is_bounded_for_both_kinds_of_function():
    released = threading.Event()

    def block() -> str:
        """Never returns."""
        released.wait()

    async def wait() -> str:
        """Never returns."""
        await asyncio.Event().wait()

    async def hand_over() -> str:
        """Never returns."""
        await asyncio.to_thread(released.wait)

    async def block_the_loop() -> str:
        """Never returns."""
        released.wait()

    try:
        for tool in (wait, hand_over, block_the_loop, block):
            episode, _ = run([f"{tool.__name__}()"], tools=[tool], timeout=0.05)
            assert "no result in 0.05 s" in episode.error and not episode.failed_on_reply
        assert result_of("calculator(1 + 1)") == "2"
    finally:
        released.set()


def test_an_async_tool_keeps_its_client_from_one_call_to_the_next():
    lock = asyncio.Lock()

    async def request():
        async with lock:
            await asyncio.sleep(0)

    async def fetch() -> str:
        """Two requests that contend for a lock, which binds it to the loop."""
        await asyncio.gather(request(), request())
        return "fetched"

    assert [result_of("fetch()", tools=[fetch]) for _ in range(2)] == ["fetched"] * 2


def test_a_tool_that_exits_or_is_cancelled_does_not_end_the_run():
    def leave() -> str:
        """Exits, as argparse does."""
        sys.exit(2)

    async def leave_later() -> str:
        """Exits."""
        sys.exit(2)

    async def give_up() -> str:
        """Awaits something that was cancelled."""
        raise asyncio.CancelledError

    for tool, cause in ((leave, "SystemExit"), (leave_later, "SystemExit"), (give_up, "CancelledError")):
        assert f"raised {cause}" in run([f"{tool.__name__}()"], tools=[tool])[0].error
    assert result_of("look_up(cat)") == '{"legs": 4}'


def test_output_and_calls_are_bounded():
    assert result_of("repeat(ab, 50)", max_characters=5) == "ababa [cut]"
    episode, _ = run(lambda call: "calculator(1)" if call.kind == "act" else "enough", max_calls=3)
    assert [turn.call.kind for turn in episode.turns] == ["act", "tool"] * 3 + ["say"]


def test_a_reply_among_tools_may_be_as_long_as_the_members_own_limit():
    _, agent = run(["Ready.", "a"], choices=("a", "b"))
    act, answer = agent.calls
    assert (act.token_limit(16, 16), act.token_limit(16, 4096), answer.token_limit(16, 16)) == (256, 4096, 16)


def test_roles_that_act_at_once_share_the_limit():
    async def crowd(problem, reasoner):
        return str(await asyncio.gather(*((reasoner / n)("Go.", tools=[calculator]) for n in range(5))))

    agent = ScriptedAgent(lambda call: "calculator(1)" if call.kind == "act" else "enough")
    episode = play(crowd, Problem("?"), {"reasoner": agent})
    assert sum(turn.call.kind == "tool" for turn in episode.turns) == ToolSettings().max_calls


def test_choices_stay_constrained_after_tools():
    episode, agent = run(["calculator(2 > 1)", "It is larger.", "yes"], choices=("yes", "no"))
    assert [call.choices for call in agent.calls] == [(), (), ("yes", "no")] and episode.answer == "yes"


def test_a_replay_serves_results_from_the_record():
    ran = []

    def roll() -> int:
        """A new number each time."""
        ran.append(1)
        return len(ran)

    first, _ = run(["roll()", "done"], tools=[roll])
    record = {turn.call.key: turn.reply for turn in first.turns[:2]}
    again, agent = run(["other"], tools=[roll], script=lambda call: record.get(call.key))
    assert ran == [1] and again.turns[1].replayed and agent.calls[0].messages[-1].text == "1"


def test_zoom_hands_the_observer_a_crop_and_the_transcript_keeps_it(tmp_path):
    reasoner = ScriptedAgent(
        ["zoom(50, 0, 100, 100)", "Ready.", "Which colour?", "Ready.", "And all?", "blue"]
    )
    observer = ScriptedAgent(lambda call: str(sorted(open_image(call.images[0]).getcolors())))
    members = {"reasoner": reasoner, "observer": observer}
    episode = play(monologue, Problem("?", image=halves()), members, tools=["zoom"], examples=False)
    seen = [turn.text for turn in episode.turns if turn.call.kind == "observe"]
    assert seen == ["[(100, (0, 0, 255))]", "[(100, (0, 0, 255)), (100, (255, 0, 0))]"]
    assert not any(call.images for call in reasoner.calls)
    stored = episode_from_json(json.loads(json.dumps(episode_to_json(episode, tmp_path))), tmp_path)
    assert open_image(stored.turns[2].reply.image).size == (10, 10)
    assert stored.turns[1].call.tools == episode.turns[1].call.tools


def test_a_member_that_sees_is_shown_its_own_crop():
    observer = ScriptedAgent(["zoom(90, 0, 10, 100)", "zoom(0, 0, 25, 100)", "Ready.", "red"])
    episode = play(observer_alone, Problem("?", image=halves()), {"observer": observer}, tools=[zoom])
    assert [open_image(call.images[0]).width for call in observer.calls] == [20, 20, 5, 5]
    assert "left must be less than right" in episode.turns[1].text


def test_an_unreadable_picture_is_not_the_members_mistake():
    observer = ScriptedAgent(["zoom(0, 0, 50, 50)"])
    episode = play(
        observer_alone, Problem("?", image=ImageRef("gone.png")), {"observer": observer}, tools=[zoom]
    )
    assert "does not exist" in episode.error and not episode.failed_on_reply


def test_the_monologue_stays_append_only_with_a_calculator():
    reasoner = ScriptedAgent(["How many?", "calculator(2 * 3)", "Ready.", "6"])
    members = {"reasoner": reasoner, "observer": ScriptedAgent(lambda _: "Two.")}
    episode = play(monologue, Problem("?", image=halves()), members, tools=["calculator"], turns=1)
    prompts = [shown(as_plain(call)) for call in reasoner.calls]
    assert all(later.startswith(prompts[n]) for n, later in enumerate(prompts[1:])) and episode.answer == "6"


def test_functions_that_cannot_be_tools_are_refused():
    def silent(x: int): ...

    def untyped(x):
        """Doc."""

    def odd(x: threading.Event):
        """Doc."""

    for function, cause in ((silent, "docstring"), (untyped, "with a type"), (odd, "JSON types")):
        with pytest.raises(UserError, match=cause):
            Tool.of(function)
    with pytest.raises(UserError, match="Did you mean 'calculator'"):
        Society(monologue, {"tools": ["calculater"]})


def test_a_runs_own_tool_file_needs_trust_and_names_its_evals(tmp_path):
    from immo.config.loading import load_config
    from immo.runs.folder import Run

    file = tmp_path / "mine.py"
    file.write_text('def twice(x: int):\n    """Double it."""\n    return 2 * x\n')
    spec = f"{file}:twice"
    Run(tmp_path / "run").save_config(load_config("tiny", [f"societies.monologue.tools=['{spec}']"]))
    with pytest.raises(UserError, match="--trust"):
        immo.load(tmp_path / "run").playing("monologue")
    [tool] = immo.load(tmp_path / "run").playing("monologue", tools=[spec]).society.settings["tools"]
    before = repr(tool)
    file.write_text(file.read_text() + "# changed\n")
    assert tool.schema.name == "twice" and repr(tool) != before
