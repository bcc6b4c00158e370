from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from immo.cli import options
from immo.cli.output import episode_document, print_json, print_text, print_turn
from immo.core.episode import ImageRef, Problem
from immo.core.images import open_image
from immo.utils.errors import UserError


@options.with_models
def ask(
    models: options.Models,
    image: Annotated[Path, Argument(metavar="IMAGE")],
    question: Annotated[str, Argument(metavar="QUESTION")],
    choices: Annotated[
        list[str] | None, Option("--choice", metavar="TEXT", help="Once for each choice.")
    ] = None,
    society: options.SocietyOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Ask about one image, and watch the monologue unfold."""

    if not image.is_file():
        raise UserError(f"There is no image {image}. The order is: immo ask IMAGE QUESTION.")
    if not question.strip():
        raise UserError("The question is empty. The order is: immo ask IMAGE QUESTION.")
    picture = ImageRef(str(image))
    open_image(picture)
    ensemble = models.open({"society": society})
    problem = Problem(question, tuple(choices or ()), image=picture)
    job = ensemble.job(ensemble.society(), problem, on_turn=None if as_json else print_turn)
    [episode] = ensemble.play([job])
    if episode.error:
        raise UserError(f"The society failed: {episode.error}")
    if as_json:
        print_json(episode_document(episode))
    else:
        print_text(f"Answer: {episode.answer}", style="bold")
