"""Finds files and reads their bytes. Knows nothing of features."""
