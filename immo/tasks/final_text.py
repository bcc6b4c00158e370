"""The words or formula that a reply gives as its answer, and how texts are compared."""

import re
import unicodedata

from immo.tasks.statements import HEDGE, Statement, announced, opening, sentences

_EDGES = " \t\n.,;:!?*_`\"'\u201c\u201d\u2018\u2019\u3002"
# Signs, and marks inside numbers, carry meaning: -3 is not 3, nor 1.5 15, nor C++ C.
_PUNCTUATION = re.compile(r"[!?;\"*_`()\[\]{}\u201c\u201d\u3002]|[.,:](?!\d)|(?<=[^\W\d])-(?=[^\W\d])")
_ARTICLE = re.compile(r"^(?:a|an|the) ")
_MARKUP = re.compile(r"</?(?:b|strong)>|\\text(?:bf)?\{([^{}]*)\}", re.IGNORECASE)
_FORMULA = re.compile(r"\$\$?([^$]{1,1000})\$|\\[(\[](.{1,1000}?)\\[)\]]")
_PROSE = re.compile(r"(?<![\\a-z])(?:is|are|equals|be|get) ", re.IGNORECASE)
_DENIAL = re.compile(r"(?<!\\)\b(?:not|or|never)\b|n't\b|\?", re.IGNORECASE)
_WORD = re.compile(r"(?<![\\a-z])[a-z]{4}", re.IGNORECASE)
_COPULA = re.compile(r" (?:is|are|was|were) ", re.IGNORECASE)
_SUBJECT_WORDS = {"the", "a", "an", "of", "it", "its", "this", "that", "they", "these"}
_WORDS_OF_A_SENTENCE = 3
_WORDS_OF_AN_ITEM = 6
_MAX_SENTENCE = 2000


def normalise(text: str) -> str:
    """Without case, punctuation, extra spaces or a leading article."""
    text = unicodedata.normalize("NFKC", _MARKUP.sub(r"\1", text)).casefold()
    words = _PUNCTUATION.sub(" ", re.sub("['\u2018\u2019]", "", text)).split()
    return _ARTICLE.sub("", " ".join(words)) or text.strip()


def final_texts(reply: str) -> list[str]:
    """The answer, then the same with less of the words after it. Empty for a hedge. The reply must be tidy.

    Only the key can tell where the answer ends in "Paris, because" or "Yes. Minister".
    """
    statements = _statements(reply) or [opening(reply)]
    if len({normalise(_bare(statement.claim)) for statement in statements}) > 1:
        return []
    last = statements[-1]
    whole = _bare(last.text if last.enclosed else f"{last.text} {last.rest}")
    if not any(map(_offers_another, statements)):
        texts = [_bare(last.text), _bare(last.claim), whole]
    else:
        texts = [] if last.enclosed else [whole]
    return [text for text in dict.fromkeys(texts) if text]


def predicate(reply: str, question: str) -> str | None:
    """What follows "is" in a reply of one sentence whose subject uses only the question's words."""
    subject, *rest = _COPULA.split(reply, maxsplit=1)
    if not rest or len(sentences(reply)) > 1 or _DENIAL.search(reply) or HEDGE.search(reply):
        return None
    asked = set(normalise(question).split())
    return _bare(rest[0]) if set(normalise(subject).split()) <= asked | _SUBJECT_WORDS else None


def final_formulas(reply: str) -> list[str]:
    """Each formula that the reply gives as its answer; all must be right. The reply must be tidy."""
    statements = _statements(reply)
    if not statements:
        first, last = opening(reply), Statement((sentences(reply) or [""])[-1])
        opens_with_it = not _WORD.search(first.text) and not _lists(first)
        statements = [first if opens_with_it or _is_list(reply) else last]
    if any(map(_offers_another, statements)):
        return []
    return list(dict.fromkeys(map(_formula, statements)))


def _statements(reply: str) -> list[Statement]:
    """Beside a box, a long "The answer is found by" only leads up to it."""
    found = list(announced(reply))
    if any(statement.enclosed for statement in found):
        return [s for s in found if s.enclosed or (not _PROSE.search(s.text) and not _is_sentence(s.text))]
    return found


def _formula(statement: Statement) -> str:
    text = statement.claim
    if len(text) > _MAX_SENTENCE:
        return text
    spans = [span[1] or span[2] for span in _FORMULA.finditer(text)]
    around = _FORMULA.sub(" ", text)
    if not statement.enclosed and (HEDGE.search(around) or _DENIAL.search(around)):
        return text
    if len(spans) == 1 and not re.search(r"[\d=+]", around):
        return spans[0].strip(" .")
    return _PROSE.split(text)[-1].strip(" .,`").removeprefix("**").removesuffix("**").rstrip(".")


def _bare(text: str) -> str:
    text = " ".join(_MARKUP.sub(r"\1", text).split())
    return text.rstrip(_EDGES).lstrip(_EDGES.replace(".", "")) or text


def _offers_another(statement: Statement) -> bool:
    return bool(statement.second_thoughts) or _lists(statement)


def _lists(statement: Statement) -> bool:
    """Whether what comes next reads as another item, not as a sentence."""
    following = [each for each in sentences(statement.rest) if re.search(r"\w", each)][:1]
    return not statement.enclosed and not all(map(_is_sentence, following))


def _is_list(reply: str) -> bool:
    return not any(map(_is_sentence, sentences(reply)))


def _is_sentence(text: str) -> bool:
    words = len(re.findall(r"(?<!\\)\b[^\W\d]{2,}|\b[aAI] ", text))
    closed = text.rstrip("*").endswith((".", "!", "?"))
    if words and text.rstrip("*").endswith((":", "!")):  # A heading, or a greeting.
        return True
    return words > _WORDS_OF_AN_ITEM or (closed and words >= _WORDS_OF_A_SENTENCE)
