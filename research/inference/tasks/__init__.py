"""Benchmarks: tasks, what they ask of a model, and their results."""
