"""Pinned memory, and copying batches to a device ahead of the step."""
