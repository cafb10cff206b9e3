"""Runs a plan: threads, epochs, memory and devices. Never sees a Dataset."""
