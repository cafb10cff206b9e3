"""One module per format: its Source, and the public Dataset class over it."""
