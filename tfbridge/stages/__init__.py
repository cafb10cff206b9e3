"""One file for each stage: its arguments, and its effect on order, count, values and state."""
