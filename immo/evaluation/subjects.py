"""Which problems an eval poses, and to which models."""

from pathlib import Path

from immo.ensemble import Ensemble, Setup
from immo.ensemble.casting import members_of
from immo.runs.exports import Export, open_run_or_export
from immo.runtime import Society
from immo.tasks import Task, load_task
from immo.tasks.loading import built_in_name
from immo.utils.files import Record
from immo.utils.terminal import say


def task_for(ensemble: Ensemble, name: str, split: str | None, limit: int | None) -> Task:
    """A file that the members were trained on gives its held-out share. All seeds draw one sample."""
    data = ensemble.config.data
    files = [] if built_in_name(name) else held_out(ensemble.setup)
    hold_outs = [entry["hold_out"] for entry in files if entry["file"] == _file_name(name)]
    if any(hold_out != hold_outs[0] for hold_out in hold_outs):
        say(
            f"Warning: the members' runs differ in data.split_seed or its shares. Unless {name} has splits "
            "of its own, some member has trained on rows that are scored here.",
            "yellow",
        )
    # Any other seed or share would draw rows that were trained on.
    as_trained = data.model_copy(update=hold_outs[0]) if hold_outs else data
    return load_task(name, as_trained, split, limit=limit, seed=data.split_seed, trained=bool(hold_outs))


def announce(ensemble: Ensemble, society: Society, task: Task) -> None:
    size = len(task.examples)
    sample = f"{size} of {task.size}" if task.size > size else size
    say(f"{society.name} on {task.name} ({task.split}), {sample} problems")
    for name in members_of(ensemble.setup, society):
        member, weights, _ = ensemble.setup.resolve(name)
        trained = f", trained: {weights}" if weights else ", not trained here" if member.is_local else ""
        say(f"  {name}: {member.label}{trained}")
    if judge := ensemble.config.eval.judge:
        say(f"Open answers are also judged by {judge}: {ensemble.setup.resolve(judge)[0].label}")


def held_out(setup: Setup) -> list[Record]:
    """Each `file` that a member was trained on, with its `hold_out`. Files get moved, so they go by name."""
    others = (open_run_or_export(member.run) for member in setup.config.members.values() if member.run)
    found: list[Record] = []
    for source in (setup.run, setup.export, *others):
        if isinstance(source, Export):
            found += source.held_out
        elif source:
            config = source.config
            files = [task for task in (config.prep.task, config.ppo.task) if not built_in_name(task)]
            found += [{"file": _file_name(file), "hold_out": config.data.hold_out} for file in files]
    return found


def _file_name(task: str) -> str:
    return Path(task).expanduser().resolve().name
