"""Societies of mind as plain async functions, whose members can be trained."""

from immo.episode import Episode, ImageRef, Message, Problem, Turn
from immo.errors import UserError
from immo.runtime import Role

__all__ = ["Episode", "ImageRef", "Message", "Problem", "Role", "Turn", "UserError"]
