"""What painters, designers, scorers and simulators say: JSON, so that a turn records it like any reply."""

from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from immo.utils.errors import UserError

Move = Literal["forward", "left", "right"]


class Work(BaseModel):
    @classmethod
    def read(cls, reply: str, role: str) -> Self:
        try:
            return cls.model_validate_json(reply)
        except ValidationError as error:
            raise UserError(
                f"The member cast as {role} replied {reply[:60]!r}, which is no {cls.__name__.lower()}. "
                "Check that member's `kind`."
            ) from error


class Painting(Work):
    picture: str


class Sculpture(Work):
    mesh: str
    views: dict[str, str]


class Score(Work):
    score: float


class Route(Work):
    """The request to a simulator: which house, and every move made in it so far."""

    house: int
    moves: list[Move] = []


class Report(Work):
    """explored: the share of the floor seen. blocked: the last move ran into something."""

    explored: float
    blocked: bool
    picture: str | None = None
