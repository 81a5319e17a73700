"""Tasks: what they ask of a model, their results, and lm-evaluation-harness."""
