from immo.core.episode import Problem
from immo.runtime import Role
from immo.societies.monologue import INSTRUCTIONS, monologue


async def caption_only(
    problem: Problem,
    reasoner: Role,
    observer: Role,
    *,
    letters: bool = False,
    instructions: str = INSTRUCTIONS,
    examples: bool = True,
) -> str:
    """Baseline: the Reasoner answers from the Observer's caption, and asks nothing.

    letters: answer with a choice's letter, in place of its text.
    instructions: the Reasoner's system prompt.
    examples: put worked examples in the prompt, which small untuned models need.
    """
    return await monologue(
        problem, reasoner, observer, turns=0, letters=letters, instructions=instructions, examples=examples
    )
