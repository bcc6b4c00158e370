from dataclasses import replace

from immo.agents.tools import Tools
from immo.core.episode import Problem
from immo.runtime import Role
from immo.societies.monologue import INSTRUCTIONS, monologue


async def blind(
    problem: Problem,
    reasoner: Role,
    *,
    letters: bool = False,
    instructions: str = INSTRUCTIONS,
    examples: bool = True,
    tools: Tools = (),
) -> str:
    """Baseline: the Reasoner answers with no word about the picture."""
    unseen = replace(problem, image=None)
    return await monologue(
        unseen, reasoner, reasoner, letters=letters, instructions=instructions, examples=examples, tools=tools
    )
