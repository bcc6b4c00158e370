"""The layouts of other projects, each as a small adapter to a plain table's fields."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from immo.config.data import DataSettings
from immo.data.benchmarks.sources import read_document
from immo.data.faults import BadRow
from immo.data.layouts.cells import embeds_image, listed
from immo.data.layouts.columns import Named
from immo.data.layouts.conversations import exchanges, has_reply, is_conversation
from immo.data.layouts.rows import RawRow, Source, cell_at
from immo.utils.errors import UserError
from immo.utils.files import Record
from immo.utils.terminal import say

_ROWS_TRIED = 100
_VERDICTS = {"true": True, "false": False, "1": True, "0": False}
_VQA_FILE = re.compile(r"(v2_)?(?:OpenEnded_)?mscoco_([\w-]+)_(?:questions|annotations)\.json")


class Layout(NamedTuple):
    """fits: whether a row's cells are in this layout.

    adapt: from a row's fields (`question`, `answer` and so on) and its cells, the fields of its problems.
    columns: its defaults for `data.columns`. uses: the columns that only `adapt` reads.
    link: for rows that refer to other rows.
    """

    name: str
    fits: Callable[[Record], object]
    adapt: Callable[[Record, Record], list[Record]] = exchanges
    columns: Named = {}  # noqa: RUF012
    uses: tuple[str, ...] = ()
    link: Callable[[Sequence[RawRow]], Sequence[RawRow]] = list


def _verl(fields: Record, cells: Record) -> list[Record]:
    key = fields.get("answer")
    is_wrapped = isinstance(key, dict) and key.keys() == {"target"}
    return exchanges(fields | {"answer": fields["answer"]["target"]} if is_wrapped else fields, cells)


def _verdict(cells: Record) -> bool | None:
    """A label says whether the reply was good, if the row has a reply."""
    if "completion" in cells or any(map(has_reply, cells.values())):
        return _VERDICTS.get(str(cells.get("label", cells.get("kto_tag"))).lower())
    return None


def _preference(fields: Record, cells: Record) -> list[Record]:
    """A reply that was judged bad is no key, and says nothing about the right one."""
    if fields.get("answer") is not None:
        return exchanges(fields, cells)
    if (is_good := _verdict(cells)) is None:
        raise BadRow("its label is not true or false (if that is the answer, set data.columns.answer=label)")
    reply = cells.get("completion")
    if is_conversation(reply):
        asked = fields["question"]
        asked = asked if is_conversation(asked) else [{"role": "user", "content": asked}]
        fields, reply = fields | {"question": [*asked, *listed(reply)]}, None
    return exchanges(fields | {"answer": reply}, cells)[-1:] if is_good else []


def _arc(fields: Record, _: Record) -> list[Record]:
    if isinstance(question := fields.get("question"), dict):
        return [fields | {"question": question.get("stem"), "choices": question.get("choices")}]
    return [fields]


def _hotpotqa(fields: Record, _: Record) -> list[Record]:
    context = fields.get("hint")
    if isinstance(context, dict):  # The Hub's copy has a list of titles and a list of paragraphs.
        context = list(zip(context["title"], context.get("sentences") or context["content"], strict=True))
    if isinstance(context, list):
        context = "\n".join(f"{title}: {' '.join(map(str.strip, text))}" for title, text in context)
    return [fields | {"hint": context}]


def _musique(fields: Record, cells: Record) -> list[Record]:
    if isinstance(hint := fields.get("hint"), list):
        hint = "\n".join(f"{paragraph['title']}: {paragraph['paragraph_text']}" for paragraph in hint)
    return [fields | {"hint": hint, "answer": [fields.get("answer"), *(cells.get("answer_aliases") or ())]}]


def _triviaqa(fields: Record, _: Record) -> list[Record]:
    key = fields.get("answer")
    return [fields | {"answer": [key["value"], *key["aliases"]]} if isinstance(key, dict) else fields]


def _shared_images(rows: Sequence[RawRow]) -> list[RawRow]:
    """A row may give, in place of its image, the index of the row that holds it."""
    records = [row.cells for row in rows if isinstance(row.cells, dict)]
    images = {
        str(cells.get("index")): cells["image"] for cells in records if embeds_image(cells.get("image"))
    }
    for cells in records:
        cells["image"] = images.get(str(cells.get("image")), cells.get("image"))
    return list(rows)


def _has(*names: str) -> Callable[[Record], bool]:
    return lambda cells: all(cell_at(cells, name) is not None for name in names)


TABLE = Layout("table", bool)
# The first that fits is taken. VQA's pair of files and MMLU's missing header are settled as a file is opened.
LAYOUTS = (
    Layout("verl", _has("reward_model.ground_truth"), _verl, {"answer": "reward_model.ground_truth"}),
    Layout(
        "preferences", lambda c: _verdict(c) is not None, _preference, uses=("label", "kto_tag", "completion")
    ),
    Layout("conversations", lambda c: any(map(is_conversation, c.values())), uses=("tools", "system")),
    Layout("VLMEvalKit", lambda c: "index" in c and embeds_image(c.get("image")), link=_shared_images),
    Layout("ARC", lambda c: "answerKey" in c or cell_at(c, "question.stem"), _arc),
    Layout("HotpotQA", _has("context", "supporting_facts"), _hotpotqa),
    Layout(
        "MuSiQue", _has("paragraphs", "answer_aliases"), _musique, {"hint": "paragraphs"}, ("answer_aliases",)
    ),
    Layout("SQuAD", _has("answers.text"), columns={"answer": "answers.text"}),
    Layout("TriviaQA", _has("answer.value", "answer.aliases"), _triviaqa),
)


def layout_of(rows: Sequence[RawRow], named: Named) -> Layout:
    """A user who names a preference file's label as the answer means it."""
    tried = [row.cells for row in rows[:_ROWS_TRIED] if isinstance(row.cells, dict)]
    fitting = (layout for layout in LAYOUTS if any(map(layout.fits, tried)))
    return next((layout for layout in fitting if named.get("answer") not in layout.uses), TABLE)


def vqa_source(path: Path, settings: DataSettings) -> Source | None:
    """VQA and OK-VQA keep the questions and the answers in two files. `path` may be either."""
    if not (match := _VQA_FILE.fullmatch(path.name)):
        return None
    version, part = match.groups("")
    questions = path.with_name(f"{version}OpenEnded_mscoco_{part}_questions.json")
    annotations = path.with_name(f"{version}mscoco_{part}_annotations.json")
    coco = part.replace("-dev", "")
    folder = f"{coco}/" if Path(settings.images or path.parent, coco).expanduser().is_dir() else ""
    if not annotations.exists():
        say(f"{annotations.name} is not beside {questions}, so its questions have no answers.")
    try:
        annotated = read_document(annotations, dict)["annotations"] if annotations.exists() else ()
        answers = {record["question_id"]: record["answers"] for record in annotated}
        rows = []
        for number, record in enumerate(read_document(questions, dict)["questions"], 1):
            id, image = record["question_id"], f"{folder}COCO_{coco}_{record['image_id']:0>12}.jpg"
            cells = {"id": id, "question": record["question"], "image": image, "answers": answers.get(id)}
            rows.append(RawRow(f"question {number}", cells))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not in VQA's official format ({error!r}). Download it again.") from error
    return Source(path, rows, "VQA")
