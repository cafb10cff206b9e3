"""Decides which record goes where, on integers alone: no files, no torch."""
