"""The two ways in which training plays a society. Neither follows `eval.choose`, which is for scoring."""

from typing import Any

from immo.core.episode import Call, Problem, Reply
from immo.ensemble import Ensemble
from immo.runtime import Job, Script, Society


def sampled_job(
    ensemble: Ensemble,
    society: Society,
    problem: Problem,
    id: str,
    script: Script | None = None,
    **fields: Any,
) -> Job:
    """Members reply unless `script` does. A member that is a society is always played through."""
    nested = {name for name, member in ensemble.config.members.items() if member.society}

    def serve(call: Call) -> Reply | None:
        return script(call) if script and call.member not in nested else None

    return ensemble.job(society, problem, id, choose="constrained", script=serve, **fields)


def scripted_job(
    ensemble: Ensemble, society: Society, problem: Problem, id: str, script: Script, rollout: int = 0
) -> Job:
    """Under one seed whatever the run's, so that the society's `rng` lets any run replay a dialogue."""
    return sampled_job(ensemble, society, problem, id, script, rollout=rollout, seed=0)
