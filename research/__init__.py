"""Models, the training step and runs."""
