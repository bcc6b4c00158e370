"""How much of a house's floor a camera has seen, and a map of it. Points are (x, z) in metres."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

CELL = 0.25
_PIXELS_PER_METRE = 32

Points = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Pose:
    """heading: radians from +x toward -z, which is anticlockwise on the map."""

    x: float
    z: float
    heading: float


@dataclass(frozen=True)
class FloorPlan:
    """cells: the centre of each floor cell, [n, 2]. walls: the ends of each wall, [m, 2, 2]."""

    cells: Points
    walls: Points
    field_of_view: float
    sight: float

    def seen(self, poses: Sequence[Pose]) -> NDArray[np.bool_]:
        """The cells that lay in the field of view, within sight and behind no wall, from any pose."""
        seen = np.zeros(len(self.cells), dtype=bool)
        for pose in set(poses):
            eye = np.array([pose.x, pose.z])
            rays = self.cells - eye
            distance = np.hypot(*rays.T)
            ahead = rays @ np.array([np.cos(pose.heading), -np.sin(pose.heading)])
            near = (distance <= self.sight) & (ahead >= distance * np.cos(self.field_of_view / 2))
            seen[near] |= ~_crosses(rays[near], self.walls - eye)
        return seen

    def draw(self, poses: Sequence[Pose]) -> Image.Image:
        """Seen floor in yellow, and the path in blue from a green dot to a red one."""
        low, high = self.cells.min(axis=0) - 1, self.cells.max(axis=0) + 1

        def pixels(points: Points) -> list[float]:
            return [float(value) for value in ((points - low) * _PIXELS_PER_METRE).ravel()]

        def around(point: Points, radius: float) -> list[float]:
            return pixels(np.array([point - radius, point + radius]))

        width, height = pixels(high)
        picture = Image.new("RGB", (round(width), round(height)), "white")
        pen = ImageDraw.Draw(picture)
        for cell, seen in zip(self.cells, self.seen(poses), strict=True):
            pen.rectangle(around(cell, CELL / 2), fill="khaki" if seen else "gainsboro")
        for wall in self.walls:
            pen.line(pixels(wall), fill="black", width=3)
        path = np.array([(pose.x, pose.z) for pose in poses])
        pen.line(pixels(path), fill="royalblue", width=3)
        pen.ellipse(around(path[0], 0.2), fill="green")
        pen.ellipse(around(path[-1], 0.13), fill="red")
        return picture


def _crosses(rays: Points, walls: Points) -> NDArray[np.bool_]:
    """Whether each ray from the origin meets a wall: each must have the other's ends on either side."""

    def cross(a: Points, b: Points) -> Points:
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]

    ray, start, end = rays[:, None], walls[None, :, 0], walls[None, :, 1]
    splits_wall = cross(ray, start) * cross(ray, end) <= 0
    splits_ray = cross(end - start, -start) * cross(end - start, ray - start) < 0
    return np.asarray((splits_wall & splits_ray).any(axis=1))
