"""ScienceQA (Lu et al., NeurIPS 2022)."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from immo.config.data import DataSettings
from immo.core.episode import ImageRef, Problem, image_mark
from immo.data.benchmarks import sources
from immo.data.benchmarks.hub import hub_records
from immo.data.benchmarks.sources import Reading
from immo.data.example import Example
from immo.data.faults import Faults
from immo.utils.errors import UserError, unknown
from immo.utils.files import Record

SPLITS = ("train", "val", "test", "trainval", "minitrain", "minival", "minitest")
REPORTED = "test"
REPOSITORY = "derek-thomas/ScienceQA"

_SUBJECTS = {"natural science": "NAT", "social science": "SOC", "language science": "LAN"}
_BY_HAND = (
    "Get data/scienceqa and its images as https://github.com/lupantech/ScienceQA describes, so that FOLDER "
    "holds problems.json, pid_splits.json and images/SPLIT/ID/image.png. Or put the Parquet files of "
    f"{REPOSITORY} in FOLDER. Then add --data FOLDER."
)


def read(settings: DataSettings, split: str) -> Reading:
    if problems := sources.first_existing(sources.folders(settings, "scienceqa"), "problems.json"):
        images = sources.images_folder(settings) or problems.parent / "images"
        return _official(problems, images, split, settings.choice_images)
    if settings.choice_images:
        raise UserError(
            "Only ScienceQA's official folder has the choices' pictures. "
            "Give it as --data, or unset data.choice_images."
        )
    if split not in SPLITS[:3]:
        raise UserError(f"Only ScienceQA's official folder has the split {split}. {_BY_HAND}")
    if settings.path is None:
        rows, revision = hub_records(REPOSITORY, split, _BY_HAND, settings.revision)
        return replace(_in_hub_schema(rows, split, Path()), revision=revision)
    if records := sources.parquet_records(settings, "scienceqa", split):
        return _in_hub_schema(records, split, sources.images_folder(settings) or Path(settings.path))
    raise UserError(f"ScienceQA's {split} split is not in {settings.path}. {_BY_HAND}")


def _official(file: Path, images: Path, split: str, choice_images: bool) -> Reading:
    problems = sources.read_document(file, dict)
    if (listing := file.with_name("pid_splits.json")).exists():
        ids = sources.read_document(listing, dict)
    else:
        ids = {}
        for id, record in problems.items():
            ids.setdefault(record.get("split"), []).append(id)
    if split not in ids:
        raise UserError(f"{file.parent}: {unknown('split', split, map(str, ids))}")

    def example_of(record: Record) -> Example:
        id, record = record["id"], problems[record["id"]]
        if not (record["image"] or choice_images):
            return _example(id, record, None)
        folder = images / record["split"] / id
        example = _example(id, record, ImageRef(str(folder / record["image"])) if record["image"] else None)
        return (
            replace(example, problem=_with_choice_images(example.problem, folder))
            if choice_images
            else example
        )

    cure = (
        f"Unpack ScienceQA's images (https://github.com/lupantech/ScienceQA) as {images}/SPLIT/ID/image.png."
    )
    records = ((f"problem {id}", {"id": str(id)}) for id in ids[split])
    return Reading(Faults(str(file)), cure).convert(records, example_of)


def _with_choice_images(problem: Problem, folder: Path) -> Problem:
    """No record mentions these files, and their numbers do not follow the order of the choices."""
    files = (folder / f"choice_{index}.png" for index in range(len(problem.choices)))
    images = [*problem.images, *(ImageRef(str(file)) for file in files if file.is_file())]
    marks = " ".join(image_mark(n) for n in range(len(problem.images) + 1, len(images) + 1))
    lines = [problem.hint, marks and f"Pictures of the choices, in any order: {marks}"]
    return Problem(problem.question, problem.choices, "\n".join(filter(None, lines)), images=images)


def _in_hub_schema(records: Iterable[tuple[str, Record]], split: str, images: Path) -> Reading:
    find = sources.image_finder(images)
    numbered = ((where, record | {"id": f"{split}-{n}"}) for n, (where, record) in enumerate(records))
    reading = Reading(Faults(f"ScienceQA's {split} split"), _BY_HAND, has_ids=False)
    return reading.convert(numbered, lambda record: _example(record["id"], record, find(record["image"])))


def _example(id: str, record: Record, image: ImageRef | None) -> Example:
    choices, hint = tuple(record["choices"]), record["hint"] or ""
    context = ["TXT"] * bool(hint) + ["IMG"] * bool(image) or ["NO"]
    grades = "G1-6" if int(record["grade"].removeprefix("grade")) <= 6 else "G7-12"
    return Example(
        id,
        Problem(record["question"], choices, hint, image),
        sources.choice_at(choices, record["answer"]),
        rationales=(record["solution"],) if record.get("solution") else (),
        groups=(_SUBJECTS[record["subject"]], *context, grades),
        answer_index=record["answer"],
    )
