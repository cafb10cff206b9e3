"""Example and SequenceExample payloads: parsing, inference and their errors."""
