"""Batches in memory: their allocation, their kinds of column, and moving their rows."""
