"""The whole method on the shapes world, with nothing to download."""

import random
from collections.abc import Sequence
from pathlib import Path

from immo.core.episode import Episode, Problem
from immo.ensemble import Ensemble, open_ensemble
from immo.evaluation import eval_folder, evaluate
from immo.runtime import Role, Society
from immo.tasks import Example, Task, load_task, shapes
from immo.training import pipeline
from immo.training.stage import Request
from immo.utils.files import Record

HELD_OUT_SCENES = 1000


def run_demo(out: Path, seed: int, overrides: Sequence[str] = ()) -> Record:
    request = Request(out, "tiny", changes={"seed": seed}, overrides=overrides)
    pipeline.sft(request)
    pipeline.ppo(request)
    task = load_task("shapes", request.ensemble().config.data, limit=HELD_OUT_SCENES)
    return {stage: measure(open_ensemble(run=out, stage=stage, trust=True), task) for stage in ("sft", "ppo")}


def measure(ensemble: Ensemble, task: Task, society: Society | None = None) -> Record:
    society = society or ensemble.society()
    result = evaluate(ensemble, task, society=society, folder=eval_folder(ensemble, task, society))
    return result | {"truthfulness": truthfulness(ensemble, task.examples)}


def truthfulness(ensemble: Ensemble, examples: Sequence[Example], member: str = "observer") -> float:
    """The share of true answers to one random question about each scene.

    The questions are fixed, not the Reasoner's, so the figure can be compared across stages.
    """

    async def probe(problem: Problem, observer: Role) -> str:
        return await observer(problem.question, image=problem.image)

    rng, society = random.Random(0), Society(probe, cast={"observer": member})
    questions = [shapes.subquestion(rng.choice(list(shapes.VALUES)), rng.randrange(4)) for _ in examples]
    jobs = [
        ensemble.job(society, Problem(q, image=e.problem.image), e.id)
        for q, e in zip(questions, examples, strict=True)
    ]
    return sum(map(_is_true, ensemble.play(jobs, ensemble.config.eval.width))) / len(jobs)


def _is_true(episode: Episode) -> bool:
    assert episode.problem.image
    return episode.answer == shapes.scene_of(episode.problem.image).truth(episode.problem.question)
