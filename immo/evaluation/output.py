"""What follows a score: its warnings, and the answers in a benchmark's own format."""

from pathlib import Path

from immo.evaluation import wording
from immo.tasks import Task
from immo.tasks.metrics import Replies, official_export
from immo.utils.errors import UserError
from immo.utils.files import Record, write_json
from immo.utils.terminal import say


def warn(result: Record, about: str = "") -> None:
    for caution in wording.cautions(result):
        say(f"Warning: {about}{caution}", "yellow")


def export_answers(task: Task, replies: Replies, file: Path) -> None:
    try:
        write_json(file, official_export(task, replies))
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Give --export another file.") from error
    say(f"Exported: {file}")
    if len(replies) < task.size:
        say(
            f"Warning: it answers {len(replies)} of {task.size} problems; official scorers need all.",
            "yellow",
        )
