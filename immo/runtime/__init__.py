"""Runs societies, batches their calls and records every turn."""

from immo.runtime.role import Role
from immo.runtime.scheduler import Job, Runtime, Script
from immo.runtime.society import Cast, Society, SocietyFunction
from immo.runtime.tool import Tool, ToolLimits

__all__ = ["Cast", "Job", "Role", "Runtime", "Script", "Society", "SocietyFunction", "Tool", "ToolLimits"]
