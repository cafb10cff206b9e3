"""`pack`: documents into rows of one length."""

from tfbridge.stages.pack.planned import Pack

__all__ = ["Pack"]
