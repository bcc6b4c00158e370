"""VQA's and OK-VQA's official files, which keep the questions and the answers apart."""

import re
from collections.abc import Iterator
from pathlib import Path

from immo.config.data import DataSettings
from immo.tasks.benchmarks.sources import read_document
from immo.tasks.own.tables import Row
from immo.utils.errors import UserError
from immo.utils.terminal import say

_NAME = re.compile(r"(?P<version>v2_)?(?:OpenEnded_)?mscoco_(?P<part>[\w-]+)_(?:questions|annotations)\.json")


def is_vqa_file(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name))


def vqa_rows(path: Path, settings: DataSettings) -> Iterator[Row]:
    """`path` is either file of the pair."""
    [(version, part)] = _NAME.findall(path.name)
    questions = path.with_name(f"{version}OpenEnded_mscoco_{part}_questions.json")
    annotations = path.with_name(f"{version}mscoco_{part}_annotations.json")
    images = part.replace("-dev", "")
    folder = f"{images}/" if Path(settings.images or path.parent, images).expanduser().is_dir() else ""
    try:
        answers = {}
        if annotations.exists():
            answers = {
                record["question_id"]: record["answers"]
                for record in read_document(annotations, dict)["annotations"]
            }
        else:
            say(f"{annotations.name} is not beside {questions}, so its questions have no answers.")
        for number, record in enumerate(read_document(questions, dict)["questions"], 1):
            id, image = record["question_id"], f"{folder}COCO_{images}_{record['image_id']:0>12}.jpg"
            cells = (id, record["question"], image, answers.get(id))
            yield Row(f"question {number}", ("id", "question", "image", "answers"), cells)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not in VQA's official format ({error!r}). Download it again.") from error
