"""How a process is set up."""

from gatepost.settings.fields import Settings

__all__ = ["Settings"]
