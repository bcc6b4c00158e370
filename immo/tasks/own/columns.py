"""Which column holds what."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from immo.config.data import Column, DataSettings
from immo.tasks.faults import BadRow

# Compared without case, spaces or punctuation. A name on an earlier line wins over one on a later line.
NAMES: dict[Column, tuple[str, ...]] = {
    "question": ("question", "questions questiontext query prompt q", "questionstem"),
    "image": (
        "decodedimage",
        "image",
        "images imagepath imagefile imagefilename imagename img imgpath imgfile imgname photo picture",
        "photopath photofile file filename filepath path imageurl",
    ),
    "choices": ("choices", "options answerchoices answeroptions candidates alternatives", "questionchoices"),
    "answer": (
        "answer",
        "correctanswer rightanswer correct correctchoice correctoption answerkey gold goldanswer groundtruth",
        "answerindex answeridx answerletter correctindex correctchoiceidx goldlabel gt ans",
        "label target answers",
        "rewardmodelgroundtruth",
    ),
    "hint": ("hint", "hints context passage"),
    "rationale": ("rationale", "rationales explanation reasoning reason solution"),
    "id": ("id", "questionid qid problemid pid uid uuid exampleid sampleid", "index"),
    "split": ("split", "subset set partition"),
    "group": ("group", "groupid"),
}
# Beside a question, these more often name a topic than an answer.
_PHOTO_LABELS = "class classname category"
# These name the question only in a file that has no other, and only if --question gives none.
_OTHER_QUESTIONS = ("conversations", "messages", "problem", "text")
_NUMBERED_IMAGE = re.compile(r"(?:image|img|photo|picture)(?:path|file)?(\d{1,4})")
_IMAGE_ID = re.compile(r"(?:image|img|photo|picture)ids?")
_CHOICE = re.compile(r"(?P<family>|choice|option|opt|answer|ans)(?P<place>[a-z]|\d{1,4})")


@dataclass(frozen=True, slots=True)
class Layout:
    """Positions in a row. `choice_columns` has None for a letter left out, so the rest keep their places."""

    columns: dict[Column, int]
    choice_columns: tuple[int | None, ...]
    image_columns: dict[int, int | None]
    """The image column, then those like MMMU's image_1 to image_7 in order, each with its number."""
    other_answer: int | None
    """A second column with a name for answers, such as `label` beside `answer`."""
    unread: tuple[int, ...]


def find_layout(header: Sequence[str], settings: DataSettings) -> Layout:
    keys = [_key(name) for name in header]
    columns: dict[Column, int] = {}
    choice_columns: list[int | None] = []
    images: dict[int, int | None] = {}
    for column, names in settings.columns.items():
        if isinstance(names, tuple) and column == "image":
            found = [_only(header, keys, {_key(name)}, column) for name in names]
            images = {at: number for number, at in enumerate(found, 1) if at is not None}
        elif isinstance(names, tuple):
            choice_columns = [_only(header, keys, {_key(name)}, column) for name in names]
        elif names and (position := _only(header, keys, {_key(names)}, column)) is not None:
            columns[column] = position
    keys = ["" if at in (*columns.values(), *choice_columns, *images) else key for at, key in enumerate(keys)]

    for column, ranks in NAMES.items():
        if column == "question" and not settings.question:
            ranks += _OTHER_QUESTIONS
        if column == "answer" and "question" not in columns:
            ranks += (_PHOTO_LABELS,)
        for rank in () if column in settings.columns else ranks:
            if (position := _only(header, keys, set(rank.split()), column)) is not None:
                columns[column], keys[position] = position, ""
                break
    if "choices" not in settings.columns:
        choice_columns = _choice_columns(header, keys)
        if choice_columns and "choices" in columns:
            raise BadRow(
                f"choices are both in {header[columns['choices']]!r} and in a column each; "
                "name the right one(s) with --set data.columns.choices=NAME"
            )
    if not choice_columns and "a" in keys and "answer" not in {*columns, *settings.columns}:  # Q and A
        columns["answer"] = keys.index("a")
    if "image" in columns:
        images[columns["image"]] = None
    if "image" not in settings.columns:
        numbered = [(int(m[1]), at) for at, key in enumerate(keys) if (m := _NUMBERED_IMAGE.fullmatch(key))]
        images |= {at: number for number, at in sorted(numbered)}
    answer_names = () if "answer" in settings.columns else " ".join(NAMES["answer"]).split()
    other_answer = next((keys.index(name) for name in answer_names if name in keys), None)
    used = {*columns.values(), *choice_columns, *images}
    unread = tuple(at for at, name in enumerate(header) if at not in used and name)
    return Layout(columns, tuple(choice_columns), images, other_answer, unread)


def is_image_id(name: str) -> bool:
    return bool(_IMAGE_ID.fullmatch(_key(name)))


def header_score(cells: Sequence[str], settings: DataSettings) -> int:
    """How many cells name a known column; 0 unless one names the question or the image."""
    keys = {_key(cell) for cell in cells if len(cell) < 200}
    known = {column: set(" ".join(ranks).split()) for column, ranks in NAMES.items()}
    for column in settings.columns:
        known[column] |= set(map(_key, settings.column_names(column)))
    if not keys & (known["question"] | known["image"]):
        return 0
    names_known = set(_PHOTO_LABELS.split()).union(*known.values())
    choices = {
        key for key in keys if _CHOICE.fullmatch(key) and (key[1:].strip(string.digits) or {"a", "b"} <= keys)
    }
    return len(keys & names_known | choices)


def has_column(header: Sequence[str], name: str) -> bool:
    return _key(name) in map(_key, header)


@lru_cache(maxsize=4096)
def _key(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold())) or name.strip()


def _only(header: Sequence[str], keys: Sequence[str], wanted: set[str], column: str) -> int | None:
    found = [position for position, key in enumerate(keys) if key in wanted]
    if len(found) > 1:
        raise BadRow(
            f"the columns {header[found[0]]!r} and {header[found[1]]!r} could both be the {column}; "
            f"rename one, or choose with --set data.columns.{column}=NAME"
        )
    return found[0] if found else None


def _choice_columns(header: Sequence[str], keys: Sequence[str]) -> list[int | None]:
    """A, B, C or option_1, option_2 and their like, in the order of their names."""
    families: dict[tuple[str, bool], dict[int, int | None]] = {}
    for key in keys:
        if match := _CHOICE.fullmatch(key):
            numbered = match["place"].isdigit()
            place = int(match["place"]) if numbered else string.ascii_lowercase.index(match["place"]) + 1
            family = families.setdefault((match["family"], numbered), {})
            family[place] = _only(header, keys, {key}, "choices")
    runs = []
    for (name, _), places in families.items():
        first = 0 if 0 in places else 1
        # A lone x or y is no choice, though option_x would be.
        last = max(place for place in places if name or place <= len(places) + 1 or place == min(places))
        if first in places and last > first:
            runs.append([places.get(place) for place in range(first, last + 1)])
    if len(runs) > 1:
        raise BadRow(
            "two sets of columns could be the choices; name them with --set data.columns.choices=[A,B]"
        )
    return runs[0] if runs else []
