"""Rules, limits, approvals and audit in front of MCP servers that have none."""

from gatepost.guard.conditions import path_under
from gatepost.guard.file import create_guard
from gatepost.guard.upstream import Upstream

__all__ = ["Upstream", "create_guard", "path_under"]
