from immo.core.episode import Problem
from immo.runtime import Role
from immo.societies.prompting import can_be_lettered, decide, state


async def observer_alone(problem: Problem, observer: Role, *, letters: bool = False) -> str:
    """Baseline: the Observer sees the picture and the whole problem, and answers by itself."""
    letters = letters and can_be_lettered(problem)
    prompt = state(problem, letters=letters) + ("\nAnswer with the letter." if letters else "")
    start = "Answer:" if letters else ""
    return await decide(observer, prompt, problem, letters=letters, image=problem.image, start=start)
