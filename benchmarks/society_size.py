"""The runtime's overhead from 130 to 13,000 members: copies of artist-critic nested in one episode.

python benchmarks/society_size.py
"""

import asyncio
import time

from immo.agents.scripted import ScriptedAgent
from immo.core.episode import Problem
from immo.core.works import Painting
from immo.runtime import Job, Runtime, Society
from immo.societies.artist_critic import artist_critic

PAINTING = Painting(picture="fox.png").model_dump_json()


async def festival(problem, contests, *, copies):
    return len(await asyncio.gather(*((contests / n)(problem.question) for n in range(copies))))


def measure(copies):
    members = {
        "contests": Society(artist_critic),
        "reasoner": ScriptedAgent(lambda call: call.choices[0] if call.choices else "a fox in the snow"),
        "painter": ScriptedAgent(lambda _: PAINTING),
    }
    started = time.process_time()
    [episode] = Runtime(members).run([Job(Society(festival, {"copies": copies}), Problem("a fox"))])
    seconds = time.process_time() - started
    assert episode.error is None, episode.error
    turns = [turn for turn in episode.turns if turn.member != "contests"]
    return seconds, len({turn.call.role for turn in turns}), len(turns)


if __name__ == "__main__":
    print("members   calls   CPU s   µs a call")
    for copies in (1, 3, 10, 30, 100):
        seconds, members, calls = min(measure(copies) for _ in range(3))
        print(f"{members:7} {calls:7} {seconds:7.3f} {seconds / calls * 1e6:11.0f}")
