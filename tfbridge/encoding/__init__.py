"""Turns values into the bytes of records."""
