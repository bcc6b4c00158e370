"""Societies of mind as plain async functions, whose members can be trained."""

from immo.api import Mind, load
from immo.episode import Episode, ImageRef, Message, Problem, Turn
from immo.errors import UserError
from immo.images import image_from
from immo.runtime import Role

__all__ = [
    "Episode",
    "ImageRef",
    "Message",
    "Mind",
    "Problem",
    "Role",
    "Turn",
    "UserError",
    "image_from",
    "load",
]
