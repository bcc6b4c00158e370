"""Where a reply states its final answer. What that answer is worth is decided elsewhere."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from immo.core.thoughts import split_thought

MAX_REPLY_CHARACTERS = 100_000
"""A longer reply is unparsed."""

ANNOUNCEMENT = re.compile(
    r"(?<!wrong )(?<!incorrect )"
    r"\b(?:answer|(?:correct|right|best|final|my) (?:choice|option)|option letter)"
    r"(?:[*_\"]{0,3} ?[:=\uff1a]"
    r"|(?: (?:to|for) (?:the|this|your) \w+)? (?:is|(?:would|should|must|will) be)\b:?)"
    r"|^[#* ]{0,8}(?:final )?answer[* ]{0,3}$"
    r"|<answer>|\\(?:boxed|fbox)(?= ?\{)"
    # GSM8K's mark. Markdown's headings have the same, but text under them.
    r"|(?<!#)####(?= ?[-$]{0,2}[\d.,/]{1,40}$|[^\n#]{1,200}\Z)"
    # Chinese for "the answer is" and "so choose".
    r"|答案(?:[是为為选][:\uff1a]?| ?[:\uff1a])|(?:故|所以|因此|应)[,\uff0c]?选择?[:\uff1a]?",
    re.IGNORECASE | re.MULTILINE,
)
HEDGE = re.compile(
    r"\b(?:maybe|perhaps|possibly|alternatively|might|(?:could|may) (?:also )?be|can also be"
    r"|is also (?:possible|valid|correct|right))\b",
    re.IGNORECASE,
)
RETRACTION = re.compile(
    r"\W{0,3}(?:(?:wait|actually|sorry|oops|correction|on second thoughts?|I meant?)\b|no[,.!])",
    re.IGNORECASE,
)
CONCLUSION = re.compile(
    r"\W{0,3}(?:so|therefore|thus|hence|th(?:is|at) means|in (?:conclusion|total|all))\b", re.IGNORECASE
)

# A full stop after an initial or a title ends nothing.
_SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|vs)\.)(?<!\bMrs\.) +(?![-+*/=])|\n|(?<=\u3002)"
)
_SECOND_THOUGHT = re.compile(rf"\W{{0,3}}(?:or|not sure)\b|{RETRACTION.pattern}", re.IGNORECASE)
_ALTERNATIVE_BEFORE = re.compile(r"\b(?:or|not)\b[ $*\\(\[]{0,8}$|n't[ $*\\(\[]{1,8}$", re.IGNORECASE)
_ALTERNATIVE_AFTER = re.compile(r"[ $*\\)\],(]{0,8}(?:or\b|\?|is (?:not|wrong|incorrect))", re.IGNORECASE)
_REASON = re.compile(r",? \(?(?:because|since)\b|, (?:as(?! well)|which|not|so)\b", re.IGNORECASE)
_CALLED_WRONG = re.compile(
    r"(?:,? \(?which|[.,;]\s(?:but )?th(?:at|is)) is (?:wrong|incorrect|not (?:right|correct))\b",
    re.IGNORECASE,
)
_LEAD_IN = re.compile(r"\A[*_:]{0,4}\s*(?:\$\$\n|\\\[\n)?")
# All that stands between two marks of one statement, as in "Answer: The final answer is".
_FILLER = re.compile(r"(?:[\s*_:,$\\(\[]|\b(?:so|the|my|final|correct|right)\b){0,40}", re.IGNORECASE)
_NEARBY = 20


@dataclass(frozen=True, slots=True)
class Statement:
    """`text` is a sentence that holds an answer, or all that a box or tag holds, if it is `enclosed`.

    `rest` is what follows, up to the next statement.
    """

    text: str
    rest: str = ""
    announced: bool = False
    enclosed: bool = False

    @property
    def claim(self) -> str:
        """The text without the reason given for it."""
        return _REASON.split(self.text, maxsplit=1)[0] or self.text

    @property
    def second_thoughts(self) -> list[str]:
        """What follows the claim and doubts it or offers something else."""
        reason = self.text[len(self.claim) :]
        later = [each for each in sentences(self.rest) if _SECOND_THOUGHT.match(each) or HEDGE.search(each)]
        return [reason, *later] if HEDGE.search(reason) or ", or " in reason else later


def tidy(reply: str) -> str:
    """Without thoughts, empty lines or repeated spaces."""
    _, said = split_thought(reply)
    return "\n".join(" ".join(line.split()) for line in said.splitlines() if line.strip())


def sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def opening(text: str) -> Statement:
    """The first sentence."""
    first, *rest = _SENTENCE_END.split(text.lstrip(), maxsplit=1)
    return Statement(first.strip(), "".join(rest))


def called_wrong(reply: str) -> str | None:
    """The claim just before the last "which is wrong" or "That is wrong". The reply must be tidy."""
    *parts, _ = _CALLED_WRONG.split(reply)
    claims = sentences(parts[-1]) if parts else []
    # In "24, not 25, which is wrong" the words are about the reason.
    return claims[-1] if claims and not _REASON.search(claims[-1]) else None


def announced(reply: str) -> Iterator[Statement]:
    """What follows each "The answer is", and what each box or tag holds. The reply must be tidy."""
    for mark, following in pairwise([*ANNOUNCEMENT.finditer(reply), None]):
        assert mark
        text = reply[mark.end() : following.start() if following else None]
        if following and _FILLER.fullmatch(text):
            continue
        if mark[0].startswith(("\\", "<")):
            inside, rest = _braced(text) if mark[0][0] == "\\" else _tagged(text)
            before = _ALTERNATIVE_BEFORE.search(reply, max(mark.start() - _NEARBY, 0), mark.start())
            if before or _ALTERNATIVE_AFTER.match(rest):
                yield Statement("", announced=True, enclosed=True)
            else:
                yield Statement(inside.strip(), rest, announced=True, enclosed=True)
        elif text.strip():
            yield replace(opening(_LEAD_IN.sub("", text).replace("</answer>", "\n")), announced=True)


def _braced(text: str) -> tuple[str, str]:
    depth = 0
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return text[text.index("{") + 1 : brace.start()], text[brace.end() :]
    return "", ""


def _tagged(text: str) -> tuple[str, str]:
    inside, *rest = re.split("</answer>", text, maxsplit=1, flags=re.IGNORECASE)
    return inside, "".join(rest)
