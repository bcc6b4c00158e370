"""Frozen members that paint, sculpt, score or simulate."""

from collections.abc import Callable

from immo.agents.makers.base import Maker
from immo.agents.makers.clip import Clip
from immo.agents.makers.designer import Designer
from immo.agents.makers.painter import Painter
from immo.agents.makers.simulator import Simulator
from immo.config.members import MemberSettings

MAKERS: dict[str, Callable[[str, MemberSettings, int], Maker]] = {
    "painter": Painter,
    "designer": Designer,
    "clip": Clip,
    "simulator": Simulator,
}
