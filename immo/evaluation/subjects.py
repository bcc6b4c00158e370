"""Which problems an eval poses, and to which models."""

from pathlib import Path

from immo.ensemble import Ensemble
from immo.runs.folder import Run
from immo.runtime import Society
from immo.tasks import Task, load_task
from immo.terminal import say


def task_for(ensemble: Ensemble, name: str, split: str | None, limit: int | None) -> Task:
    """A file that the members were trained on gives its held-out share. All seeds draw one sample."""
    data = ensemble.config.data
    trained = _file_name(name) in _trained_on(ensemble)
    return load_task(name, data, split, limit=limit, seed=data.split_seed, trained=trained)


def announce(ensemble: Ensemble, society: Society, task: Task) -> None:
    size = len(task.examples)
    sample = f"{size} of {task.size}" if task.size > size else size
    say(f"{society.name} on {task.name} ({task.split}), {sample} problems")
    for name in _members_of(ensemble, society, ()):
        member, weights, _ = ensemble.resolve(name)
        trained = f", trained: {weights}" if weights else ", not trained here" if member.is_local else ""
        say(f"  {name}: {member.label}{trained}")


def _trained_on(ensemble: Ensemble) -> set[str]:
    """By file name alone, so that moving the file or the run never lets training rows into an eval."""
    runs = [Run.open(member.run) for member in ensemble.config.members.values() if member.run]
    configs = [run.config for run in (ensemble.run, *runs) if run]
    return {_file_name(task) for config in configs for task in (config.prep.task, config.ppo.task)}


def _file_name(task: str) -> str:
    return Path(task).expanduser().resolve().name


def _members_of(ensemble: Ensemble, society: Society, within: tuple[str, ...]) -> list[str]:
    members, names = ensemble.config.members, []
    for role in society.roles:
        cast = [entry for path, entry in society.cast.items() if path.split("/")[0] == role]
        if role not in society.cast:
            cast.append(role if role in members else ("reasoner", "observer"))
        names += [name for entry in cast for name in ([entry] if isinstance(entry, str) else entry)]
    found = [name for name in names if name in members and name not in within]
    for name in tuple(found):
        if members[name].society and isinstance(inner := ensemble[name], Society):
            found += _members_of(ensemble, inner, (*within, name))
    return list(dict.fromkeys(found))
