"""The three stages, as the command line runs them. torch is imported only once the settings have passed."""

from immo.runs.files import Record
from immo.runs.folder import Run
from immo.training.prep import prepare
from immo.training.stage import Request, open_stage


def prep(request: Request) -> Record:
    with open_stage("prep", request) as stage:
        return prepare(stage)


def sft(request: Request) -> Record:
    """Prepares dialogues first, if there are none."""
    has_dialogues = request.source or Run(request.out).stage("prep").get("finished")
    if not has_dialogues and not request.ensemble().config.sft.dialogues:
        prep(request)
    with open_stage("sft", request) as stage:
        from immo.training.sft import fine_tune

        return fine_tune(stage)


def ppo(request: Request) -> Record:
    with open_stage("ppo", request) as stage:
        from immo.training.ppo import reinforce

        return reinforce(stage)
