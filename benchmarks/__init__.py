"""Benchmarks of tfbridge against its peers. Run `python -m benchmarks --help`."""
