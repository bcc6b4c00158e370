"""Who spoke to whom. A society is plain code, so this is read off the prompts that it built."""

import re
from collections import Counter
from itertools import pairwise, takewhile

from immo.core.episode import Episode, Turn
from immo.societies.prompting import state


def listeners(episode: Episode) -> list[list[str]]:
    """For each turn, the other roles whose later prompts quote it."""
    problem = episode.problem
    statement = {line for letters in (False, True) for line in state(problem, letters=letters).splitlines()}
    heard_by: list[list[str]] = [[] for _ in episode.turns]
    for now, turn in enumerate(episode.turns):
        prompt, role = _latest_prompt(turn, statement), turn.call.role
        quoted: Counter[str] = Counter()
        # Where several said the same words, each quotation goes to the latest that has none yet.
        for then in reversed(range(now)):
            earlier = episode.turns[then]
            words = earlier.text.strip()
            if words and earlier.call.role != role and quoted[words] < _quotations(words, prompt):
                quoted[words] += 1
                if role not in heard_by[then]:
                    heard_by[then].append(role)
    return heard_by


def _latest_prompt(turn: Turn, statement: set[str]) -> str:
    """The prompt after the role's own last words, less the problem, whose choices a reply may equal."""
    messages = takewhile(lambda message: message.speaker in ("user", "tool"), reversed(turn.call.messages))
    return "\n".join(
        line for message in messages for line in message.text.splitlines() if line not in statement
    )


def _quotations(words: str, text: str) -> int:
    if words not in text:
        return 0
    return sum(
        not re.match(r"\w", before[-1:]) and not re.match(r"\w", after)
        for before, after in pairwise(text.split(words))
    )
