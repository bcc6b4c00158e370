"""TabMWP (Lu et al., ICLR 2023). The table reaches a society only as a picture."""

from immo.config.data import DataSettings
from immo.core.episode import ImageRef, Problem
from immo.data.benchmarks import sources
from immo.data.benchmarks.sources import Reading
from immo.data.example import Example
from immo.data.faults import BadRow, Faults
from immo.utils.errors import UserError
from immo.utils.files import Record

SPLITS = ("train", "val", "test")
REPORTED = "test"

_DECIMALS = 3
_BY_HAND = (
    "Get data/tabmwp from https://github.com/lupantech/PromptPG, so that FOLDER holds problems_train.json, "
    "problems_dev.json, problems_test.json and tables/ID.png. Then add --data FOLDER."
)


def read(settings: DataSettings, split: str) -> Reading:
    if settings.path is None:
        raise UserError(f"TabMWP is not fetched from the Hub. {_BY_HAND}")
    name = f"problems_{'dev' if split == 'val' else split}.json"
    file = sources.first_existing(sources.folders(settings, "tabmwp"), name)
    if file is None:
        raise UserError(f"TabMWP's {name} is not in {settings.path}. {_BY_HAND}")
    problems = sources.read_document(file, dict)
    images = sources.images_folder(settings) or file.parent / "tables"

    def example_of(record: Record) -> Example:
        id = record["id"]
        return _example(id, problems[id], ImageRef(str(images / f"{id}.png")))

    cure = f"Put TabMWP's pictures (https://github.com/lupantech/PromptPG) in {images}, as ID.png."
    return Reading(Faults(str(file)), cure).convert(
        ((f"problem {id}", {"id": id}) for id in problems), example_of
    )


def _example(id: str, record: Record, image: ImageRef) -> Example:
    choices, answer = tuple(record["choices"] or ()), str(record["answer"])
    if choices and answer not in choices:
        raise BadRow(f"the answer {answer!r} is not one of the choices")
    hint = f"Unit: {record['unit']}" if record.get("unit") else ""
    return Example(
        id,
        Problem(record["question"], choices, hint, image),
        answer,
        rationales=(record["solution"],) if record.get("solution") else (),
        groups=(record["ques_type"], record["ans_type"], "G1-6" if int(record["grade"]) <= 6 else "G7-8"),
        caption=record.get("table"),
        decimals=_DECIMALS,
    )
