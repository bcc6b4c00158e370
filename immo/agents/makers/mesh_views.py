"""Pictures of a mesh, drawn without a GPU or a display. Up is +y and the front faces +z, as in glTF."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

# Where the camera stands, in degrees from the front toward +x, which is the object's own left.
SIDES = {"left": 90, "right": 270, "back": 180}
_ELEVATION = np.radians(20)
_OVERSAMPLING = 2


def render(
    vertices: NDArray[np.float64],
    faces: NDArray[np.int64],
    colours: NDArray[np.float64],
    side: str,
    size: int,
) -> Image.Image:
    """An orthographic view, lit from the camera. `colours` holds each vertex's RGB, from 0 to 1.

    Faces are painted from far to near, which is right for the small, even triangles of marching cubes.
    """
    angle = np.radians(SIDES[side])
    toward = np.array([np.sin(angle), np.tan(_ELEVATION), np.cos(angle)]) * np.cos(_ELEVATION)
    right = np.array([np.cos(angle), 0, -np.sin(angle)])
    centred = vertices - (vertices.min(axis=0) + vertices.max(axis=0)) / 2
    centred /= np.linalg.norm(centred, axis=1).max() or 1
    corners = (centred @ np.stack([right, -np.cross(toward, right), toward], axis=1))[faces]

    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    facing = np.abs(normals[:, 2]) / np.maximum(np.linalg.norm(normals, axis=1), 1e-12)
    shades = (colours[faces].mean(axis=1) * (0.4 + 0.55 * facing[:, None]) * 255).astype(int)

    canvas = size * _OVERSAMPLING
    outlines = ((corners[..., :2] * 0.95 + 1) * canvas / 2).reshape(-1, 6)
    order = np.argsort(corners[..., 2].mean(axis=1))
    picture = Image.new("RGB", (canvas, canvas), "white")
    pen = ImageDraw.Draw(picture)
    for outline, shade in zip(outlines[order].tolist(), shades[order].tolist(), strict=True):
        pen.polygon(outline, fill=tuple(shade))
    return picture.reduce(_OVERSAMPLING)
