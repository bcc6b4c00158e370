"""A robot in one of MiniWorld's houses, through Gymnasium.

Each request carries its whole route, so episodes can share one simulator and be replayed in any order.
"""

import contextlib
import math
import sys
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import Field, PositiveFloat

from immo.agents.makers.base import FolderSettings, Maker, read_settings
from immo.agents.makers.floor_plan import CELL, FloorPlan, Pose
from immo.config.members import MemberSettings
from immo.core.episode import Call
from immo.core.works import Move, Report, Route
from immo.utils.errors import UserError, import_extra, unknown

_ACTIONS: dict[Move, int] = {"left": 0, "right": 1, "forward": 2}


class SimulatorSettings(FolderSettings):
    step: Annotated[float, Field(gt=0, lt=0.8)] = 0.5
    """Metres per step. Only a step's end is checked, so one as long as the robot is wide can cross a wall."""
    turn: Annotated[float, Field(gt=0, le=180)] = 45
    """Degrees per turn."""
    sight: PositiveFloat = 3
    """Floor in view counts as explored up to this many metres away."""
    size: Annotated[int, Field(ge=16, le=2048)] = 256
    """The camera frame's width in pixels. Its height is three quarters of that."""


class Simulator(Maker):
    """Shows the end of a `Route`: the call's kind is `camera`, `map`, or `measure` for no picture."""

    def __init__(self, name: str, member: MemberSettings, seed: int) -> None:
        self.settings = read_settings(SimulatorSettings, name, member)
        self.env = _open(str(member.model), self.settings)
        self.world = self.env.unwrapped
        self._house: int | None = None
        # Keyed by house and moves. Rendering every step again would make a walk quadratic.
        self._poses: dict[tuple[int, tuple[Move, ...]], Pose] = {}

    def make(self, call: Call) -> Report:
        route = Route.read(call.messages[-1].text, "the simulator's caller")
        poses = self.walk(route)
        picture = None
        if call.kind == "camera":
            self._place(poses[-1])
            picture = self.settings.save_picture(Image.fromarray(self.world.render_obs(self.world.vis_fb)))
        elif call.kind == "map":
            picture = self.settings.save_picture(self.plan.draw(poses))
        blocked = len(poses) > 1 and poses[-1] == poses[-2]
        return Report(explored=float(self.plan.seen(poses).mean()), blocked=blocked, picture=picture)

    def walk(self, route: Route) -> list[Pose]:
        """The pose at the start and after each move."""
        if route.house != self._house:
            self.env.reset(seed=route.house)
            self._house, self._start, self.plan = route.house, self._pose(), self._floor_plan()
        poses = [self._start]
        for made, move in enumerate(route.moves, 1):
            key = (route.house, tuple(route.moves[:made]))
            if key not in self._poses:
                self._place(poses[-1])
                self.env.step(_ACTIONS[move])
                self._poses[key] = self._pose()
            poses.append(self._poses[key])
        return poses

    def _pose(self) -> Pose:
        agent = self.world.agent
        return Pose(float(agent.pos[0]), float(agent.pos[2]), float(agent.dir))

    def _place(self, pose: Pose) -> None:
        self.world.agent.pos, self.world.agent.dir = np.array([pose.x, 0, pose.z]), pose.heading

    def _floor_plan(self) -> FloorPlan:
        world = self.world
        xs = np.arange(world.min_x + CELL / 2, world.max_x, CELL)
        zs = np.arange(world.min_z + CELL / 2, world.max_z, CELL)
        points = np.stack(np.meshgrid(xs, [0.0], zs), axis=-1).reshape(-1, 3)
        inside = np.zeros(len(points), dtype=bool)
        for room in world.rooms:
            inside |= (((points[:, None] - room.outline) * room.edge_norms).sum(axis=-1) > 0).all(axis=1)
        field_of_view = 2 * math.atan(math.tan(math.radians(world.agent.cam_fov_y) / 2) * 4 / 3)
        return FloorPlan(
            points[inside][:, ::2], world.wall_segs[..., ::2], field_of_view, self.settings.sight
        )


def _open(name: str, settings: SimulatorSettings) -> Any:
    gymnasium = import_extra("gymnasium", "explore")
    try:
        # MiniWorld prints notices, and standard output is for results.
        with contextlib.redirect_stdout(sys.stderr):
            import_extra("miniworld", "explore")
            worlds = [world for world in gymnasium.registry if world.startswith("MiniWorld-")]
            if name not in worlds:
                raise UserError(unknown("world", name, worlds))
            # Every step renders an observation, so that one is tiny. The window's buffer is the camera.
            camera = {"window_width": settings.size, "window_height": settings.size * 3 // 4}
            env = gymnasium.make(name, obs_width=4, obs_height=3, **camera, disable_env_checker=True)
    except Exception as error:
        # pyglet's failures share no base class, and a missing GL library is an ImportError.
        if type(error).__module__.startswith("pyglet") or 'Library "GL' in str(error):
            raise UserError(
                "The simulator needs a display with OpenGL. On a server, install xvfb, libglu1-mesa and "
                "libgl1-mesa-dri, and put `xvfb-run -a` before the command."
            ) from error
        raise
    world = env.unwrapped
    world.params = world.params.no_random()
    world.params.set("forward_step", settings.step)
    world.params.set("turn_step", settings.turn)
    return env
