"""A module or package for each stage, and the base classes that they share."""
