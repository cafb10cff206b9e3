"""`windows`: an example for each step of each episode."""

from tfbridge.stages.windows.planned import Windows

__all__ = ["Windows"]
