"""From a task's name to its examples."""

from immo.errors import UserError, unknown
from immo.tasks.example import Task
from immo.tasks.settings import DataSettings
from immo.tasks.splits import sample, split_name

SHAPES = ("shapes", "shapes-source")


def load_task(
    name: str,
    settings: DataSettings,
    split: str | None = None,
    *,
    limit: int | None = None,
    seed: int = 0,
    trained: bool = False,
) -> Task:
    if name not in SHAPES:
        raise UserError(unknown("task", name, SHAPES))
    from immo.tasks import shapes

    split = split_name(split or "test")
    examples = shapes.examples(name, split)
    return Task(name, split, sample(examples, limit, seed), len(examples))


def load_for_training(name: str, settings: DataSettings) -> tuple[Task, Task]:
    return load_task(name, settings, "train"), load_task(name, settings, "val")
