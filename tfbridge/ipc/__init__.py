"""Moving batches and errors between processes."""
